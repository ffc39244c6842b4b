"""Tries a real O_DIRECT read: some file systems accept the flag and then fail, or still cache."""

import errno
import mmap
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ntbench.common.files import cache_folder, opened
from ntbench.common.limits import read_live
from ntbench.common.sizes import KIB
from ntbench.hostprep.host.facts import DirectRead, UnknownError
from ntbench.hostprep.host.mounts import MOUNTINFO, MountTable

_TRIAL_BYTES = 64 * KIB


def _counted_bytes() -> int | None:
    match = re.search(r"(?m)^read_bytes: (\d+)", read_live("/proc/thread-self/io") or "")
    return int(match[1]) if match else None


@contextmanager
def _trial_file(place: Path) -> Iterator[Path]:
    """The largest model, or else an unnamed temporary file, which leaves nothing behind.

    The first file of a split model may hold nothing but the vocabulary.
    """
    models = [path for path in (place, *place.glob("*.gguf")) if path.is_file() and os.access(path, os.R_OK)]
    largest = max(models, key=lambda path: path.stat().st_size, default=None)
    if largest and largest.stat().st_size >= _TRIAL_BYTES:
        yield largest
        return
    with ExitStack() as stack:
        try:
            folder = place if place.is_dir() else place.parent
            descriptor = stack.enter_context(opened(folder, os.O_TMPFILE | os.O_RDWR))
            os.write(descriptor, os.urandom(_TRIAL_BYTES))
            os.fdatasync(descriptor)
        except OSError as error:
            raise UnknownError(
                f"no model is there, and no trial file can be made: {error.strerror}"
            ) from error
        yield Path(f"/proc/self/fd/{descriptor}")


def _read_reaches_drive(file: Path) -> bool | None:
    with opened(file, os.O_RDONLY | os.O_DIRECT) as descriptor, mmap.mmap(-1, _TRIAL_BYTES) as buffer:
        # Weights, from the middle. btrfs may compress the vocabulary at the start, and then caches it.
        offset = os.fstat(descriptor).st_size // 2 // _TRIAL_BYTES * _TRIAL_BYTES
        os.preadv(descriptor, [buffer], offset)  # a file system that caches now has these bytes
        before = _counted_bytes()
        os.preadv(descriptor, [buffer], offset)
        after = _counted_bytes()
    return None if before is None or after is None else after - before >= _TRIAL_BYTES


def try_read(models: Path | None) -> DirectRead:
    place = Path(os.path.realpath(models or cache_folder()))
    with suppress(PermissionError):
        place = next(path for path in (place, *place.parents) if path.exists())
    mount = MountTable(read_live(MOUNTINFO) or "").holding(str(place))
    file_system = mount.file_system if mount else "unknown"
    with _trial_file(place) as file:
        try:
            return DirectRead(file_system, reached_drive=_read_reaches_drive(file))
        except OSError as error:
            reason = "not supported" if error.errno == errno.EINVAL else str(error.strerror)
            return DirectRead(file_system, error=reason)
