"""Readers for a profile's values: those that options have too, with a profile's ranges, and its own."""

import re
from pathlib import Path

from ntbench.common import values
from ntbench.common.errors import InputError
from ntbench.common.sizes import MAX_BUDGET_BYTES, MIB
from ntbench.common.values import Reader, is_nothing, quoted


def choice(literal: object) -> Reader:
    read_one = values.choice(literal)

    def read(text: str) -> object:
        try:
            return read_one(text)
        except InputError as error:
            fix = "Put several values in brackets: [one, another]." if "," in text else error.fix
            raise InputError(error.cause, fix) from error

    return read


def share(text: str) -> float:
    if not 0 <= (value := values.number(text)) <= 1:
        raise InputError(f"{quoted(text)} is not a share from 0 to 1.", "Write it as 0.25 or 25%.")
    return abs(round(value, 9))


def skip(text: str) -> float:
    value = 0.0 if is_nothing(text) else share(text)
    if value == 1:
        raise InputError(f"{quoted(text)} would skip the whole model.", "Write it as 0.25 or 25%.")
    return value


def budget(text: str) -> int | None:
    size_bytes = values.budget(text)
    if size_bytes is not None and not MIB <= size_bytes <= MAX_BUDGET_BYTES:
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
    return lambda text: None if is_nothing(text) else read(text)
