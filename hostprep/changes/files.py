"""Writes and removes system files, so that they survive a crash and stay readable to other users."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from ntbench.common.files import atomic_file, remove_leftovers, sync_folder


def write_file(path: Path, text: str, mode: int = 0o644) -> None:
    """Replace a file atomically. An existing file keeps its mode, owner and SELinux label."""
    umask = os.umask(0o022)  # new folders must be readable by all, whatever umask sudo passed on
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    finally:
        os.umask(umask)
    with atomic_file(path) as file:
        if path.exists():
            earlier = path.stat()
            with suppress(PermissionError):  # FAT has no owners
                os.fchown(file.fileno(), earlier.st_uid, earlier.st_gid)
                os.fchmod(file.fileno(), stat.S_IMODE(earlier.st_mode))
            with suppress(OSError):
                for name in os.listxattr(path):
                    os.setxattr(file.fileno(), name, os.getxattr(path, name))
        else:
            os.fchmod(file.fileno(), mode)
        file.write(text.encode(errors="surrogateescape"))


def remove_file(path: Path) -> None:
    remove_leftovers(path)
    if path.exists():
        path.unlink()
        sync_folder(path.parent)
