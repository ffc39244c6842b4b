"""A snapshot records the host's answer to each question that `doctor` asked, for replay on any machine."""

import dataclasses
import json
from codecs import BOM_UTF8
from dataclasses import dataclass
from pathlib import Path
from types import GenericAlias

from ntbench.common.errors import InputError
from ntbench.common.files import write_atomically
from ntbench.common.sizes import MIB
from ntbench.common.text import read_bytes
from ntbench.common.version import __version__
from ntbench.hostprep import records
from ntbench.hostprep.doctor.anonymity import Answers, anonymise
from ntbench.hostprep.host.facts import UnknownError
from ntbench.hostprep.host.view import QUESTIONS, Host, LiveHost

FORMAT_VERSION = 1
_LIMIT_BYTES = 32 * MIB
_FIX = "Make one with: ntbench doctor --save-snapshot FILE"


@dataclass(frozen=True)
class Snapshot:
    ntbench_version: str
    answers: Answers
    unknown: dict[str, dict[str, str]]  # why the host could not answer


class SnapshotHost(Host):
    def __init__(self, snapshot: Snapshot) -> None:
        self._unknown = snapshot.unknown
        self._answers = {
            question: records.validate(GenericAlias(dict, (str, shape)), by_subject, f"answers.{question}")
            for question, shape in QUESTIONS.items()
            if (by_subject := snapshot.answers.get(question))
        }

    def answer(self, question: str, subject: str = "") -> object:
        if subject in self._answers.get(question, ()):
            return self._answers[question][subject]
        reason = self._unknown.get(question, {}).get(subject)
        raise UnknownError(reason or f"the snapshot does not hold {subject or question}")


def save_snapshot(host: LiveHost, path: Path) -> None:
    """Save every answer that `host` has given so far."""
    answers: Answers = {}
    unknown: Answers = {}
    for (question, subject), answer in sorted(host.answers.items(), key=lambda item: item[0]):
        if isinstance(answer, UnknownError):
            unknown.setdefault(question, {})[subject] = str(answer)
        else:
            answers.setdefault(question, {})[subject] = answer
    as_json = json.loads(json.dumps(answers, default=dataclasses.asdict))
    snapshot = Snapshot(__version__, *anonymise(as_json, unknown))
    write_atomically(path, records.dump(snapshot, version=FORMAT_VERSION))


def load_snapshot(path: Path) -> SnapshotHost:
    content = read_bytes(path, "snapshot", _LIMIT_BYTES).removeprefix(BOM_UTF8)  # editors can double it
    snapshot = records.parse(Snapshot, content, version=FORMAT_VERSION, what=f"snapshot {path}", fix=_FIX)
    try:
        return SnapshotHost(snapshot)
    except ValueError as error:
        raise InputError(f"The snapshot {path} cannot be used: {error}.", _FIX) from error
