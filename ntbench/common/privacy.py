"""Finds what identifies a machine or its owner. Results and host snapshots are both scrubbed with it."""

import os
import pwd
import re
import socket
from collections.abc import Iterable
from contextlib import suppress

UUID = r"\b[0-9a-fA-F]{8}(?:[-_][0-9a-fA-F]{4}){3}[-_][0-9a-fA-F]{12}"


def own_names() -> set[str]:
    """The names of this host and of the user who runs ntbench."""
    host = socket.gethostname()
    names = {host, host.partition(".")[0], *(os.environ.get(key, "") for key in ("USER", "SUDO_USER"))}
    with suppress(KeyError):
        names.add(pwd.getpwuid(os.getuid()).pw_name)
    return names


def any_of(texts: Iterable[str]) -> str:
    """A pattern that matches the longest of the texts that fits."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def whole_words(words: Iterable[str], flags: int = 0) -> re.Pattern[str]:
    return re.compile(rf"(?<![A-Za-z0-9])(?:{any_of(words)})(?![A-Za-z0-9])", flags)
