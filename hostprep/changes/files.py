"""Writes and removes system files, so that they survive a crash and stay readable to other users."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from ntbench.common.files import atomic_file, remove_leftovers, sync_folder


def make_folder(path: Path) -> None:
    """Open to all, whatever the umask that sudo passed on."""
    if not path.is_dir():
        make_folder(path.parent)
        earlier = os.umask(0o022)
        try:
            path.mkdir()
        finally:
            os.umask(earlier)


def write_file(path: Path, text: str, mode: int = 0o644) -> None:
    """Replace a file atomically. One that exists keeps its mode, owner and SELinux label."""
    make_folder(path.parent)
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
