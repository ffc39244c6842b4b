"""One reader for each kind of value, for options and profiles alike.

Each takes the text as typed, and raises `InputError` if it is unusable.
"""

import difflib
import re
from collections.abc import Callable, Iterable
from typing import Any, get_args

from ntbench.common.errors import InputError
from ntbench.common.sizes import parse_size

Reader = Callable[[str], Any]

_LONGEST = 60  # characters of a number
_DECIMAL_COMMA = re.compile(r"(?<=[0-9]),(?=[0-9]*(?:\s*%)?$)")
_SECONDS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
_LONGEST_S = 30 * 86400


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def suggestion(word: str, known: Iterable[str], plural: str) -> str:
    choices = list(known)
    close = difflib.get_close_matches(word[:60], choices, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"The {plural} are: {', '.join(choices)}."


def is_nothing(text: str) -> bool:
    return text.strip().lower() in ("none", "null", "~", "no", "off", "false")


def _spelling(text: str) -> str:
    return re.sub(r"[-_\s]+", "-", text.strip().lower())


def choice(literal: object) -> Reader:
    """Reads one of a `Literal`'s values, in any letter case and with `-` or `_`."""
    options = {_spelling(option): option for option in get_args(literal)}

    def read(text: str) -> object:
        if _spelling(text) in options:
            return options[_spelling(text)]
        fix = suggestion(text.lower(), options.values(), "choices")
        raise InputError(f"{quoted(text)} is not one of its choices.", fix)

    return read


def whole_number(least: int | None = None, most: int | None = None) -> Callable[[str], int]:
    if most is None:
        bounds = "" if least is None else f" of {least} or more"
    else:
        bounds = f" up to {most}" if least is None else f" from {least} to {most}"

    def read(text: str) -> int:
        # 1.000 could be a thousand.
        match = re.fullmatch(rf"([-+]?\d(?:_?\d){{0,{_LONGEST}}})(?:\.0{{1,2}})?", text.strip())
        if match and (least is None or int(match[1]) >= least) and (most is None or int(match[1]) <= most):
            return int(match[1])
        raise InputError(f"{quoted(text)} is not a whole number{bounds}.", "Write digits only.")

    return read


def number(text: str) -> float:
    """As 0.25, 0,25, 25e-2 or 25%. The caller checks the range, which also rules out NaN."""
    digits = _DECIMAL_COMMA.sub(".", text.strip()) if len(text) <= _LONGEST else ""
    try:
        return round(float(digits[:-1]) / 100, 9) if digits.endswith("%") else float(digits)
    except ValueError:
        raise InputError(f"{quoted(text)} is not a number.", "Write it as 0.25 or 25%.") from None


def number_or_nothing(text: str) -> float:
    return 0.0 if is_nothing(text) else number(text)


def duration_s(text: str) -> float:
    match = re.fullmatch(r"([0-9]{1,9}(?:[.,][0-9]{0,17})?|\.[0-9]{1,17})\s*([a-z]*)", text.strip().lower())
    if match and not re.fullmatch(r"[1-9][0-9]*,[0-9]{3}", match[1]) and match[2] != "ms":
        unit = _SECONDS.get(match[2].removesuffix("s") or "s", 0)
        if 0 < (seconds := number(match[1]) * unit) <= _LONGEST_S:
            return seconds
    raise InputError(f"{quoted(text)} is not a time above 0 and up to 30 days.", "Write 90s, 10m or 1.5h.")


def budget(text: str) -> int | None:
    """None stands for what is free."""
    return None if text.strip().lower() in ("free", "auto", "null", "~") else parse_size(text[:_LONGEST])
