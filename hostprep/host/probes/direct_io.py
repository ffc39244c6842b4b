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
    """An existing model, or else an unnamed temporary file, which leaves nothing behind."""
    for model in (place, *place.glob("*.gguf")):
        if model.is_file() and model.stat().st_size >= _TRIAL_BYTES and os.access(model, os.R_OK):
            yield model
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
        os.preadv(descriptor, [buffer], 0)  # a file system that caches now has these bytes
        before = _counted_bytes()
        os.preadv(descriptor, [buffer], 0)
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
