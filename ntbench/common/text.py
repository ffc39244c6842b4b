"""Bounded reads of users' files, and text that is safe to print."""

import json
from pathlib import Path

from ntbench.common.errors import InputError
from ntbench.common.sizes import format_size


def read_bytes(path: Path, what: str, limit_bytes: int) -> bytes:
    """`what` names the file's role in messages, such as "profile"."""
    try:
        with path.open("rb") as file:
            content = file.read(limit_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}.", "Check the path.") from error
    if len(content) > limit_bytes:
        raise InputError(
            f"The {what} {path} is over the limit of {format_size(limit_bytes)}.",
            "Check that it is the right file, or shorten it.",
        )
    return content


def read_text(path: Path, what: str, limit_bytes: int) -> str:
    """A UTF-8, UTF-16 or UTF-32 file, with no byte order mark and with plain newlines."""
    content = read_bytes(path, what, limit_bytes)
    encoding: str = json.detect_encoding(content)
    if encoding in ("utf-8", "utf-16-le", "utf-16-be"):
        # With no mark, JSON's rule looks only at the first character, which in free text may be “ or ─.
        # charset-normalizer and chardet misread short texts. The zero bytes of ASCII show UTF-16's order.
        zeros = {"utf-16-be": content[::2].count(0), "utf-16-le": content[1::2].count(0)}
        encoding = max(zeros, key=zeros.__getitem__) if max(zeros.values()) > len(content) / 4 else "utf-8"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        raise not_text(f"{what} {path}", error) from error
    if "\0" in text:
        raise InputError(f"The {what} {path} is binary data, not text.", "Check that it is the right file.")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def not_text(what: str, error: UnicodeDecodeError) -> InputError:
    line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
    cause = f"Line {line} of the {what} is not {error.encoding.upper()} text."
    return InputError(cause, "Save the file as UTF-8.")


def printable(text: str, stand_in: str = "?", keep: str = "\n") -> str:
    """Replace the unprintable characters, except those in `keep`, so that none can control a terminal."""
    return "".join(letter if letter.isprintable() or letter in keep else stand_in for letter in text)


def escaped(text: str) -> str:
    """As `printable`, with each such character spelt out, so that a user can still tell the name."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
