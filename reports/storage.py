"""Reads and writes result.json. A file is either read exactly or refused with the cause."""

import json
import os
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ntbench.common.errors import InputError
from ntbench.common.files import write_atomically
from ntbench.common.sizes import MIB
from ntbench.common.text import read_text
from ntbench.reports.result import FORMAT_VERSION, Result

RESULT_NAME = "result.json"
MAX_BYTES = 32 * MIB
MAX_VALUES = 1_000_000
MAX_KEYS = 256

_RESTORE = "Use the result.json that `ntbench compare` wrote, or run it again."
_DROPPED = "To stay within the size limit, the last cells have no timeline, telemetry or per-token times."


def save_result(result: Result, path: Path) -> None:
    """If `load_result` would find it too large, drop the traces of the last cells and add a note."""
    document = result.model_dump(mode="json")
    text = _dumps(document)
    traced = len(document["cells"])
    while traced and (len(text) >= MAX_BYTES or _count_values(text) > MAX_VALUES):
        traced = traced * 3 // 4
        for cell in document["cells"][traced:]:
            cell.update(timeline=[], telemetry=None, token_s=[])
        document["notes"] = [*(note for note in result.notes if note != _DROPPED), _DROPPED]
        text = _dumps(document)
    write_atomically(path, text + "\n")


def _count_values(text: str) -> int:
    """An upper bound, taken before parsing spends any memory."""
    return sum(map(text.count, ",[{"))


def _dumps(document: object) -> str:
    """Indented for people, unless the indentation would take it over the size limit."""
    text = json.dumps(document, allow_nan=False, indent=2)
    return text if len(text) < MAX_BYTES else json.dumps(document, separators=(",", ":"))


def result_file(path: Path) -> Path:
    """A folder that `compare` wrote stands for the result in it."""
    return path / RESULT_NAME if os.path.isdir(path) else path  # noqa: PTH112 (Path.is_dir can raise)


def load_result(path: Path) -> Result:
    path = result_file(path)
    text = read_text(path, "result", MAX_BYTES)  # not bytes, since pydantic parses only UTF-8
    _check_version(_parse(text, path), path)
    try:
        return Result.model_validate_json(text, strict=True)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])
        problem = first["msg"].removeprefix("Value error, ")
        where = f" at {place[1:120]!r}" if place else ""
        raise InputError(f"The result {path} is damaged{where}: {problem}.", _RESTORE) from error


def _parse(text: str, path: Path) -> object:
    def refusal(problem: str) -> InputError:
        return InputError(f"The result {path} {problem}.", _RESTORE)

    def checked_record(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(pairs) > MAX_KEYS:
            raise refusal(f"is over the limit of {MAX_KEYS} keys in one place")
        record: dict[str, Any] = {}
        for key, value in pairs:
            if key in record:
                raise refusal(f"has the key {key[:80]!r} twice in one place")
            record[key] = value
        return record

    if not text.strip():
        raise refusal("is empty")
    if re.match(r"\s*<", text):
        raise InputError(f"{path} is a page, not a result.", f"Name the {RESULT_NAME} beside it.")
    if _count_values(text) > MAX_VALUES:
        raise refusal(f"is over the limit of {MAX_VALUES:,} values")
    try:
        return json.loads(text, object_pairs_hook=checked_record)
    except json.JSONDecodeError as error:
        cause = f"Line {error.lineno} of the result {path} is not JSON: {error.msg.removesuffix(' at')}."
        raise InputError(cause, _RESTORE) from error
    except (RecursionError, ValueError) as error:
        raise refusal("nests too deeply, or holds a number that is too long") from error


def _check_version(document: object, path: Path) -> None:
    version = document.get("format_version") if isinstance(document, dict) else None
    if isinstance(version, bool) or not isinstance(version, int | float) or version < 1:
        raise InputError(f"{path} is not an ntbench result: it has no valid format_version.", _RESTORE)
    if version > FORMAT_VERSION:
        raise InputError(
            f"The result {path} has format version {version}; this ntbench reads up to {FORMAT_VERSION}.",
            "Upgrade ntbench to read it.",
        )
