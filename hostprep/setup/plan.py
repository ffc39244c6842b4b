"""What `ntbench setup` would change. Planning changes nothing."""

import re
from dataclasses import dataclass

from ntbench.common.errors import RefusedError
from ntbench.common.staged_drive import PARTITION_TYPE
from ntbench.hostprep.bind import vfio
from ntbench.hostprep.changes.user import User
from ntbench.hostprep.drives import journal
from ntbench.hostprep.host.cmdline import running_arguments
from ntbench.hostprep.host.facts import UnknownError
from ntbench.hostprep.host.view import LiveHost
from ntbench.hostprep.setup.boot.arguments import needed_change
from ntbench.hostprep.setup.boot.edits import Edit, append_lines
from ntbench.hostprep.setup.boot.loaders import BootPlan, Refresh, find_loader

MODULES_FILE = "/etc/modules-load.d/ntbench.conf"
LIMITS_FILE = "/etc/security/limits.d/90-ntbench.conf"
RULES_FILE = "/etc/udev/rules.d/70-ntbench.rules"
SETFACL = "/usr/bin/setfacl"


@dataclass(frozen=True)
class SetupPlan:
    edits: tuple[Edit, ...]
    refresh: Refresh | None
    notes: tuple[str, ...]  # what is left for the user to do
    needs_reboot: bool


def _limits(user: User) -> str:
    domain = user.name if re.fullmatch(r"\w[\w.@-]*", user.name) else f"{user.uid}:{user.uid}"
    return f"# Memory that a drive writes to by DMA counts as locked.\n{domain} - memlock unlimited\n"


def _rules(user: User) -> str:
    """They grant an ACL, because systemd 258 drops any rule whose OWNER is not a system user."""

    def grant(access: str) -> str:
        return f'ACTION!="remove", RUN+="{SETFACL} -m user:{user.uid}:{access} $devnode"\n'

    return (
        "# Only the groups that `ntbench bind` made, not those of virtual machines.\n"
        f'SUBSYSTEM=="vfio", TEST=="{journal.group_flag("%k")}", {grant("rw")}'
        "# The partition that `ntbench stage` made, for reading.\n"
        f'SUBSYSTEM=="block", ENV{{ID_PART_ENTRY_TYPE}}=="{PARTITION_TYPE}", {grant("r")}'
    )


def _boot_plan(host: LiveHost) -> tuple[BootPlan, list[str]]:
    loader = None
    try:
        loader = find_loader(host)
        return loader.plan(host), []
    except UnknownError as error:
        if not (change := needed_change(host, running_arguments(host))):
            return BootPlan(), []
        if loader is None or "Permission denied" in str(error):
            return BootPlan(), [f"The kernel arguments are left out, because {error}. Try it with sudo."]
        return BootPlan(), [
            f"Change the kernel arguments by hand, because {error}.\n{loader.instructions(change)}"
        ]


def plan_setup(host: LiveHost, user: User | None) -> SetupPlan:
    files = {MODULES_FILE: "".join(f"{module}\n" for module in vfio.MODULES)}
    try:
        boot, notes = _boot_plan(host)
        if user:
            files |= {LIMITS_FILE: _limits(user), RULES_FILE: _rules(user)}
            if not host.exists(SETFACL):
                notes.append(
                    f"Install the package acl: the udev rules need {SETFACL}. "
                    "Until then, --source staged needs sudo."
                )
        else:
            notes.append(
                "No user gets access to bound drives, since root itself ran this. Use sudo for that."
            )
        edits = (*boot.edits, *filter(None, (append_lines(host, *file) for file in files.items())))
        needs_reboot = bool(needed_change(host, running_arguments(host)))
    except UnknownError as error:
        raise RefusedError(
            f"Cannot plan the setup: {error}.", "Run it with sudo, on the host itself."
        ) from error
    return SetupPlan(edits, boot.refresh, tuple(notes), needs_reboot)
