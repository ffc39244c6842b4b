"""GRUB's settings are shell scripts, so they are evaluated with `sh`."""

import os
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path

from ntbench.hostprep.host.facts import UnknownError

DEFAULTS = "/etc/default/grub"
DROP_INS = "/etc/default/grub.d"
_SHELL_TIMEOUT_S = 10


def generator(root: Path) -> Path | None:
    folders = ("/usr/sbin", "/usr/bin", "/sbin")
    candidates = (
        root / f"{folder[1:]}/{name}" for name in ("grub-mkconfig", "grub2-mkconfig") for folder in folders
    )
    return next((path for path in candidates if path.is_file()), None)


def reads_drop_ins(root: Path) -> bool:
    """Drop-ins come from a Debian patch, which only some other distributions carry."""
    script = generator(root)
    return script is not None and b"default/grub.d" in script.read_bytes()


def settings_files(root: Path) -> list[str]:
    """The files that grub-mkconfig reads, in its order."""
    drop_ins = (root / DROP_INS[1:]).glob("[!.]*.cfg") if reads_drop_ins(root) else ()
    return [DEFAULTS, *sorted(f"{DROP_INS}/{path.name}" for path in drop_ins if path.exists())]


def arguments(root: Path, planned: Mapping[str, str] | None = None) -> str:
    """The kernel arguments of the default entry. `planned` holds new texts, by path."""
    planned = planned or {}
    script = ["exec 3>&1 >/dev/null"]
    for path in sorted({*settings_files(root), *planned}):
        text = planned[path] if path in planned else os.fsdecode((root / path[1:]).read_bytes())
        script.append(f"eval {shlex.quote(text)}")
    script.append('printf "%s %s\\n" "$GRUB_CMDLINE_LINUX" "$GRUB_CMDLINE_LINUX_DEFAULT" >&3')
    try:
        shell = subprocess.run(
            ["/bin/sh", "-ec", "\n".join(script)],
            env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SHELL_TIMEOUT_S,
        )
    except (subprocess.TimeoutExpired, ValueError) as error:
        raise UnknownError(f"sh cannot run {DEFAULTS} and its drop-ins to their end") from error
    if shell.returncode or not shell.stdout:
        complaint = shell.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise UnknownError(f"sh cannot run {DEFAULTS} and its drop-ins: {complaint or 'they stop early'}")
    return os.fsdecode(shell.stdout).strip()
