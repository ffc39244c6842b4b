"""Readers for a profile's values. Each takes the text as typed, and raises `InputError` if it is unusable."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import get_args

from ntbench.common.errors import InputError
from ntbench.common.sizes import MAX_BUDGET_BYTES, MIB, parse_size
from ntbench.profiles.document import quoted, suggestion

Reader = Callable[[str], object]

_NOTHING = ("none", "null", "~", "no", "off", "false")
_DECIMAL = r"([0-9]{1,9}(?:[.,][0-9]{0,17})?|\.[0-9]{1,17})"
_SECONDS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
_LONGEST_S = 30 * 86400


def _spelling(text: str) -> str:
    return re.sub(r"[-_\s]+", "-", text.strip().lower())


def choice(literal: object) -> Reader:
    """Reads one of a `Literal`'s values, in any letter case and with `-` or `_`."""
    options = {_spelling(option): option for option in get_args(literal)}

    def read(text: str) -> object:
        if _spelling(text) in options:
            return options[_spelling(text)]
        fix = suggestion(text.lower(), options.values(), "choices")
        if "," in text:
            fix = "Put several values in brackets: [one, another]."
        raise InputError(f"{quoted(text)} is not one of its choices.", fix)

    return read


def whole_number(least: int, most: int) -> Reader:
    def read(text: str) -> int:
        match = re.fullmatch(r"\+?([0-9]{1,9})(?:\.0{1,2})?", text.strip())
        if not match or not least <= int(match[1]) <= most:
            raise InputError(
                f"{quoted(text)} is not a whole number from {least} to {most}.", "Write digits only."
            )
        return int(match[1])

    return read


def share(text: str) -> float:
    match = re.fullmatch(rf"{_DECIMAL}\s*(%?)", text.strip())
    value = float(match[1].replace(",", ".")) / (100 if match[2] else 1) if match else None
    if value is None or value > 1:
        raise InputError(f"{quoted(text)} is not a share from 0 to 1.", "Write it as 0.25 or 25%.")
    return round(value, 9)


def skip(text: str) -> float:
    value = 0.0 if text.strip().lower() in _NOTHING else share(text)
    if value == 1:
        raise InputError(f"{quoted(text)} would skip the whole model.", "Write it as 0.25 or 25%.")
    return value


def duration_s(text: str) -> float:
    match = re.fullmatch(rf"{_DECIMAL}\s*([a-z]*)", text.strip().lower())
    if match and not re.fullmatch(r"[1-9][0-9]*,[0-9]{3}", match[1]) and match[2] != "ms":
        unit = _SECONDS.get(match[2].removesuffix("s") or "s", 0)
        if 0 < (seconds := float(match[1].replace(",", ".")) * unit) <= _LONGEST_S:
            return seconds
    raise InputError(f"{quoted(text)} is not a time above 0 and up to 30 days.", "Write 90s, 10m or 1.5h.")


def budget(text: str) -> int | None:
    if text.strip().lower() in ("free", "auto", "null", "~"):
        return None
    size_bytes = parse_size(text[:60])
    if not MIB <= size_bytes <= MAX_BUDGET_BYTES:
        raise InputError(f"{quoted(text)} is not a budget from 1M to 1024T.", "Write a size such as 24G.")
    return size_bytes


def name(text: str) -> str:
    words = " ".join(text.split())
    if len(words) > 80 or not words.isprintable():
        raise InputError(f"{quoted(text)} is not a name.", "Use up to 80 printable characters.")
    return words


def prose(text: str) -> str:
    if re.search("[\ud800-\udfff]", text):
        raise InputError("an escape names a lone surrogate, not a character.", "Type the character itself.")
    return text


def path(text: str) -> Path:
    if not text.isprintable() or len(text) > 4000:
        raise InputError(f"{quoted(text)} is not a path.", "Name a GGUF file.")
    try:
        return Path(text.strip()).expanduser()
    except RuntimeError as error:
        raise InputError(f"{quoted(text)} names an unknown user's folder.", "Give the full path.") from error


def choice_or_path(literal: object) -> Reader:
    """A bare word is a choice, so that a misspelt one is not taken for a file."""
    read_choice = choice(literal)

    def read(text: str) -> object:
        if "/" in text or "." in text:
            return path(text)
        try:
            return read_choice(text)
        except InputError as error:
            raise InputError(error.cause, f"{error.fix} For a file of that name, begin with ./") from error

    return read


def optional(read: Reader) -> Reader:
    return lambda text: None if text.strip().lower() in _NOTHING else read(text)
