"""Where ntbench keeps its files, and how it writes them."""

import errno
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ntbench.common.errors import NtbenchError


def _xdg_folder(variable: str, default: str) -> Path:
    base = Path(os.environ.get(variable, ""))
    return (base if base.is_absolute() else Path.home() / default) / "ntbench"


def cache_folder() -> Path:
    """Holds what can be made again: fetched models, calibrations, compiled kernels."""
    return _xdg_folder("XDG_CACHE_HOME", ".cache")


@contextmanager
def opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def changed_error(name: object) -> NtbenchError:
    return NtbenchError(
        f"{name} changed or shrank while it was in use.", "Wait until nothing writes to it, then run again."
    )


def sync_folder(folder: Path) -> None:
    # Some network file systems cannot sync a folder.
    with opened(folder, os.O_RDONLY | os.O_DIRECTORY) as descriptor, suppress(OSError):
        os.fsync(descriptor)


def shortened(name: str, most_bytes: int) -> str:
    """A file system limits a name's bytes, not its characters."""
    return os.fsencode(name)[:most_bytes].decode(errors="ignore")


def _partial_prefix(target: Path) -> str:
    return f".{shortened(target.name, 100)}."


@contextmanager
def _file_to_be_named(path: Path) -> Iterator[BinaryIO]:
    """Where the file system can, the name is given only at the end, so a killed writer leaves nothing."""
    try:
        descriptor = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
    except OSError:
        with path.open("xb") as file:
            yield file
        return
    with os.fdopen(descriptor, "wb") as file:
        yield file
        # Only with a `src_dir_fd`, which an absolute path ignores, does Python follow the link.
        os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` only once it is whole and on the drive."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f"{_partial_prefix(target)}{secrets.token_hex(4)}.partial")
    try:
        if target.exists() and not target.is_file():
            raise NtbenchError(f"Cannot write {path}: it is not a regular file.", "Name a file.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with _file_to_be_named(partial) as file:
            if target.exists():
                os.fchmod(file.fileno(), stat.S_IMODE(target.stat().st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
        sync_folder(target.parent)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        fix = "Free some space or write elsewhere." if full else "Choose a place that you may write to."
        raise NtbenchError(f"Cannot write {path}: {error.strerror or error}.", fix) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_atomically(path: Path, content: bytes | str) -> None:
    with atomic_file(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def remove_leftovers(path: Path) -> None:
    """Remove what a killed `atomic_file` left beside the file."""
    target = Path(os.path.realpath(path))
    if target.parent.is_dir():
        for entry in target.parent.iterdir():
            if entry.name.startswith(_partial_prefix(target)) and entry.name.endswith(".partial"):
                entry.unlink()
