"""Reads and writes result.json. A file is either read exactly or refused with the cause."""

import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from ntbench.common.errors import InputError
from ntbench.common.files import write_atomically
from ntbench.common.sizes import MIB
from ntbench.common.text import read_text
from ntbench.reports.result import FORMAT_VERSION, Cell, Record, Result

RESULT_NAME = "result.json"
MAX_BYTES = 32 * MIB
MAX_VALUES = 1_000_000
MAX_KEYS = 256

_RESTORE = "Use the result.json that `ntbench compare` wrote, or run it again."
_DROPPED = "To stay within the size limit, the last cells have no timeline, telemetry or per-token times."


class _Layout(NamedTuple):
    """JSON text, and what `load_result` would count in it."""

    text: str
    values: int


class ResultFile:
    """Saves a result again and again as it grows. Only the cells that changed are laid out anew."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # By the cell's place, whether it is indented and whether it has its traces.
        self._layouts: dict[tuple[int, bool, bool], tuple[Cell, _Layout]] = {}

    def save(self, result: Result) -> None:
        """If `load_result` would find it too large, drop the traces of the last cells and add a note."""
        result = result.model_copy(update={"format_version": FORMAT_VERSION})
        traced = len(result.cells)
        while True:
            parts = self._parts(result, traced, indented=True)
            if _length(parts) >= MAX_BYTES:  # indented for people, unless that takes it over the limit
                parts = self._parts(result, traced, indented=False)
            if not traced or (_length(parts) < MAX_BYTES and sum(p.values for p in parts) <= MAX_VALUES):
                break
            traced = traced * 3 // 4
            notes = (*(note for note in result.notes if note != _DROPPED), _DROPPED)
            result = result.model_copy(update={"notes": notes})
        write_atomically(self._path, "".join(part.text for part in parts) + "\n")

    def _parts(self, result: Result, traced: int, indented: bool) -> list[_Layout]:
        """The first `traced` cells keep their traces."""
        opening, closing = ('\n  "cells": [', "\n  ]") if indented else (',"cells":[', "]")
        frame = _dumps(result.model_copy(update={"cells": ()}), indented)
        before, _, after = frame.partition(f"{opening}]")
        cells = (self._cell(place, cell, indented, place < traced) for place, cell in enumerate(result.cells))
        return [_counted(before + opening), *cells, _counted(closing + after)]

    def _cell(self, place: int, cell: Cell, indented: bool, traced: bool) -> _Layout:
        key = place, indented, traced
        if key not in self._layouts or self._layouts[key][0] is not cell:
            kept = (
                cell if traced else cell.model_copy(update={"timeline": (), "telemetry": None, "token_s": ()})
            )
            text = _dumps(kept, indented)
            if indented:
                text = f"\n{text}".replace("\n", "\n    ")
            self._layouts[key] = cell, _counted(f",{text}" if place else text)
        return self._layouts[key][1]


def save_result(result: Result, path: Path) -> None:
    ResultFile(path).save(result)


def _length(parts: list[_Layout]) -> int:
    return sum(len(part.text) for part in parts)


def _counted(text: str) -> _Layout:
    return _Layout(text, _count_values(text))


def _count_values(text: str) -> int:
    """An upper bound, taken before parsing spends any memory."""
    return sum(map(text.count, ",[{"))


def _dumps(record: Record, indented: bool) -> str:
    document = record.model_dump(mode="json")
    if indented:
        return json.dumps(document, allow_nan=False, indent=2)
    return json.dumps(document, allow_nan=False, separators=(",", ":"))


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
