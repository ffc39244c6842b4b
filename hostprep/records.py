"""Stores frozen dataclasses as versioned JSON, and validates them on the way back."""

import dataclasses
import json
from functools import cache
from typing import Any, TypeVar

from ntbench.common.errors import InputError
from ntbench.common.text import not_text

T = TypeVar("T")
_FIELD_PROBLEMS = {"unexpected_keyword_argument": "has the unknown field", "missing": "lacks the field"}


@cache
def _adapter(shape: Any) -> Any:
    from pydantic import TypeAdapter  # slow to import, and `doctor` seldom needs it

    return TypeAdapter(list[shape], config={"extra": "forbid"})  # a bare dataclass takes no config


def validate(shape: Any, value: Any, where: str = "the document") -> Any:
    """Convert parsed JSON to the type `shape`, or raise ValueError. No value is coerced."""
    from pydantic import ValidationError

    adapter = _adapter(shape)
    try:
        # Only pydantic's JSON mode is strict and still builds dataclasses. But it rejects the surrogates
        # that stand for a file's non-UTF-8 bytes, so it checks a copy that has none.
        adapter.validate_json(json.dumps([value], ensure_ascii=False).encode(errors="replace"), strict=True)
    except ValidationError as error:
        first = min(error.errors(), key=lambda problem: problem["type"] != "unexpected_keyword_argument")
        path = [where, *(key[:60] for key in first["loc"] if key and isinstance(key, str))]
        if problem := _FIELD_PROBLEMS.get(first["type"]):
            raise ValueError(f"{'.'.join(path[:-1])} {problem} {path[-1]!r}") from error
        raise ValueError(f"{'.'.join(path)} has a value of the wrong kind") from error
    return adapter.validate_python([value])[0]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) != len(pairs):
        raise ValueError("a key stands twice")
    return fields


def _integer(digits: str) -> int:
    if abs(number := int(digits)) >= 2**64:
        raise ValueError("a number is out of range")
    return number


def parse(shape: type[T], content: str | bytes, *, version: int, what: str, fix: str) -> T:
    """Read a document that `dump` wrote. `what` names it in messages, such as "snapshot host.json"."""
    try:
        document = json.loads(content, object_pairs_hook=_without_repeats, parse_int=_integer)
        found = document.pop("format_version", None) if isinstance(document, dict) else None
        if type(found) is not int or found < 1:
            raise ValueError("it has no format_version")
        if found > version:
            raise InputError(
                f"The {what} has format version {found}, and this ntbench reads up to {version}.",
                "Use the newer ntbench that wrote it.",
            )
        record: T = validate(shape, document)
    except UnicodeDecodeError as error:
        raise not_text(what, error) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"The {what} cannot be used: {error}.", fix) from error
    return record


def dump(record: Any, *, version: int) -> str:
    return json.dumps({"format_version": version, **dataclasses.asdict(record)}, indent=1) + "\n"
