"""Runs the host's administration programs."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ntbench.common.errors import NtbenchError
from ntbench.common.text import printable

_SYSTEM_PATH = ("/usr/local/sbin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")


def find_program(root: Path, name: str) -> str | None:
    folders = (*os.environ.get("PATH", "").split(":"), *_SYSTEM_PATH)
    return shutil.which(name, path=":".join(str(root / f[1:]) for f in folders if f.startswith("/")))


def run_program(root: Path, command: Sequence[str], lock: int | None = None) -> None:
    """Run one of the host's programs. With `lock`, that stays held if the program outlives us."""
    if not (program := find_program(root, command[0])):
        raise NtbenchError(f"{command[0]} is not installed.", "Install it and try again.")
    finished = subprocess.run(
        [program, *command[1:]], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        pass_fds=() if lock is None else (lock,),
    )  # fmt: skip
    if finished.returncode:
        said = printable("\n".join(finished.stdout.decode(errors="replace").splitlines()[-5:]))
        raise NtbenchError(f"`{shlex.join(command)}` failed with status {finished.returncode}.", said)


def settle_udev(root: Path) -> None:
    """udev opens drives, re-reads their tables and sets the owners of nodes, all in the background."""
    if (root / "run/udev/control").exists():
        with suppress(NtbenchError):  # an unrelated device may keep its queue busy
            run_program(root, ("udevadm", "settle", "--timeout=10"))
