"""What this process may do and see, and which devices the others hold open."""

import os
import resource
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ntbench.hostprep.host.facts import Opener, Process, UnknownError

# The kernel gives its initial namespaces fixed inode numbers (proc_ns.h).
_FIRST_NAMESPACES = {"pid": 0xEFFFFFFC, "user": 0xEFFFFFFD}
_CONTAINER_MARKS = (".dockerenv", "run/.containerenv", "run/systemd/container")
_CAP_IPC_LOCK = 14


def _container(root: Path) -> str:
    for mark in _CONTAINER_MARKS:
        if (root / mark).exists():
            return f"/{mark} marks a container"
    for kind, inode in _FIRST_NAMESPACES.items():
        with suppress(FileNotFoundError):  # a kernel built without that kind
            if (root / "proc/self/ns" / kind).stat().st_ino != inode:
                return f"this process is in a {kind} namespace, as in a container"
    with suppress(PermissionError, FileNotFoundError):
        if not (root / "proc/1/root").samefile(root):
            return "this process is in a chroot"
    return ""


def _memlock_bytes(root: Path) -> int | None:
    with suppress(OSError):
        for line in (root / "proc/self/status").read_text(errors="replace").splitlines():
            if line.startswith("CapEff:") and int(line.split()[1], 16) >> _CAP_IPC_LOCK & 1:
                return None
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def describe(root: Path) -> Process:
    groups = (node.name for node in root.glob("dev/vfio/[0-9]*") if os.access(node, os.R_OK | os.W_OK))
    return Process(os.geteuid() == 0, _container(root), _memlock_bytes(root), tuple(sorted(groups)))


def _devices_of(process: Path) -> Iterator[str]:
    with os.scandir(process / "fd") as entries:
        for entry in entries:
            try:
                status = entry.stat()
            except OSError:
                # Closed meanwhile, or on a file system that denies root, like FUSE. Only /dev matters.
                with suppress(FileNotFoundError, ProcessLookupError):
                    if str(Path(entry.path).readlink()).startswith("/dev/"):
                        raise
                continue
            if stat.S_ISBLK(status.st_mode) or stat.S_ISCHR(status.st_mode):
                kind = "block" if stat.S_ISBLK(status.st_mode) else "char"
                yield f"{kind}/{os.major(status.st_rdev)}:{os.minor(status.st_rdev)}"


def openers(root: Path) -> tuple[Opener, ...]:
    if os.geteuid():
        raise UnknownError("only root sees which processes hold a drive open")
    found = []
    for process in (root / "proc").iterdir():
        if process.name.isdecimal() and int(process.name) != os.getpid():
            with suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
                for device in sorted(set(_devices_of(process))):
                    program = (process / "comm").read_text(errors="replace").strip()
                    found.append(Opener(int(process.name), program, device))
    return tuple(found)
