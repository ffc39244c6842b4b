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


def run_program(root: Path, command: Sequence[str], lock: int | None = None) -> None:
    """The program inherits `lock`, so that the host stays locked if ntbench is killed while it runs."""
    folders = (*os.environ.get("PATH", "").split(":"), *_SYSTEM_PATH)
    search_path = ":".join(str(root / folder[1:]) for folder in folders if folder.startswith("/"))
    if not (program := shutil.which(command[0], path=search_path)):
        raise NtbenchError(f"{command[0]} is not installed.", "Install it and try again.")
    finished = subprocess.run(
        [program, *command[1:]], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        pass_fds=() if lock is None else (lock,),
    )  # fmt: skip
    if finished.returncode:
        said = printable("\n".join(finished.stdout.decode(errors="replace").splitlines()[-5:]))
        raise NtbenchError(f"`{shlex.join(command)}` failed with status {finished.returncode}.", said)


def settle_udev(root: Path) -> None:
    """Wait for udev, which opens drives, re-reads partition tables and sets owners in the background."""
    if (root / "run/udev/control").exists():
        with suppress(NtbenchError):  # an unrelated device may keep its queue busy
            run_program(root, ("udevadm", "settle", "--timeout=10"))
