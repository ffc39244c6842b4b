"""Keeps whatever identifies the machine's owner out of a result."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from ntbench.common.privacy import UUID, any_of, own_names, whole_words

_FOLDERS = re.compile(r"(?<![\w.:/%])(?:~[\w.-]*|\.{1,2})?/(?:[^\s/'\"]+/)+")
# Paths below these are the same on every machine, and doctor's advice needs them whole.
_SYSTEM = re.compile(r"/(?:boot|dev(?!/(?:disk|mapper|shm))|etc|proc|sys)/")
# Accounts and hosts with these names identify nobody, and the words have other uses in a result.
_ANONYMOUS = {
    "admin", "arch", "bench", "cuda", "debian", "default", "direct", "fedora", "guest", "host", "linux",
    "llama", "localhost", "model", "nobody", "ntbench", "nvidia", "nvme", "root", "test", "ubuntu", "user",
}  # fmt: skip


class Scrubber:
    """Removes folders, user and host names and UUIDs from a text. File names are kept."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        # A folder with spaces in its name can be recognised only by being known.
        folders = {Path.home(), Path.cwd()}
        for path in paths:
            folders |= {path.parent, path.absolute().parent, Path(os.path.realpath(path)).parent}
        known = any_of(str(folder) for folder in folders if folder.name)
        self._known = re.compile(rf"(?<![\w./-])(?:{known})/(?:[^\s/'\"]+/)*")
        self._names = whole_words(n for n in own_names() if len(n) > 2 and n.lower() not in _ANONYMOUS)

    def __call__(self, text: str) -> str:
        text = self._known.sub("", text)
        text = _FOLDERS.sub(lambda found: found[0] if _SYSTEM.match(found[0]) else "", text)
        return self._names.sub("(name)", re.sub(UUID, "(id)", text))
