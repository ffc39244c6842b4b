"""A snapshot holds the host's answer to each question that `doctor` asked, so that it can be asked again."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ntbench.common.errors import InputError
from ntbench.common.files import write_atomically
from ntbench.common.sizes import MIB
from ntbench.common.text import read_text
from ntbench.common.version import __version__
from ntbench.hostprep import records
from ntbench.hostprep.doctor.anonymity import Answers, anonymise, local_names
from ntbench.hostprep.host.facts import UnknownError
from ntbench.hostprep.host.view import QUESTIONS, Host, LiveHost

FORMAT_VERSION = 1
_LIMIT_BYTES = 32 * MIB
_FIX = "Make one with: ntbench doctor --save-snapshot FILE"


@dataclass(frozen=True)
class Snapshot:
    ntbench_version: str
    answers: dict[str, dict[str, Any]]  # by question, then by subject
    unknown: dict[str, dict[str, str]]  # why the host could not answer


class SnapshotHost(Host):
    def __init__(self, snapshot: Snapshot) -> None:
        self._unknown = snapshot.unknown
        self._answers = {
            (question, subject): records.build(shape, answer, f"answers.{question}")
            for question, shape in QUESTIONS.items()
            for subject, answer in snapshot.answers.get(question, {}).items()
        }

    def answer(self, question: str, subject: str = "") -> object:
        if (question, subject) in self._answers:
            return self._answers[question, subject]
        reason = self._unknown.get(question, {}).get(subject)
        raise UnknownError(reason or f"the snapshot does not hold {subject or question}")


def take_snapshot(host: LiveHost) -> Snapshot:
    """Of all that `host` has been asked so far."""
    answers: Answers = {}
    unknown: Answers = {}
    for (question, subject), answer in sorted(host.answers.items(), key=lambda item: item[0]):
        if isinstance(answer, UnknownError):
            unknown.setdefault(question, {})[subject] = str(answer)
        else:
            answers.setdefault(question, {})[subject] = json.loads(
                json.dumps(answer, default=dataclasses.asdict)
            )
    return Snapshot(__version__, *anonymise(answers, unknown, local_names()))


def save_snapshot(host: LiveHost, path: Path) -> None:
    write_atomically(path, records.dump(take_snapshot(host), version=FORMAT_VERSION))


def load_snapshot(path: Path) -> SnapshotHost:
    text = read_text(path, "snapshot", _LIMIT_BYTES)
    snapshot = records.parse(Snapshot, text, version=FORMAT_VERSION, what=f"snapshot {path}", fix=_FIX)
    try:
        return SnapshotHost(snapshot)
    except records.MalformedError as error:
        raise InputError(f"The snapshot {path} cannot be used: {error}.", _FIX) from error
