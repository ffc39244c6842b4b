"""Applies a setup plan under a journal, and undoes it.

The journal records each file's text before the file is changed. An undo acts on what it finds in the
files, so it also repairs an apply or an undo that was killed.
"""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath

from ntbench.common.errors import NtbenchError, RefusedError
from ntbench.common.files import opened, remove_leftovers
from ntbench.hostprep import records
from ntbench.hostprep.changes.files import remove_file, write_file
from ntbench.hostprep.changes.lock import host_lock
from ntbench.hostprep.changes.programs import run_program
from ntbench.hostprep.changes.rollback import explained, rollback_on_failure
from ntbench.hostprep.changes.user import User
from ntbench.hostprep.host.cmdline import split_arguments
from ntbench.hostprep.host.facts import UnknownError
from ntbench.hostprep.host.probes import grub
from ntbench.hostprep.host.view import LiveHost
from ntbench.hostprep.setup.boot.arguments import arguments_in, blockers, rewrite
from ntbench.hostprep.setup.boot.edits import Edit
from ntbench.hostprep.setup.boot.loaders import KERNEL_CMDLINE, Refresh
from ntbench.hostprep.setup.plan import SetupPlan, plan_setup

JOURNAL = "/var/lib/ntbench/setup.json"
FORMAT_VERSION = 1
_explained = partial(explained, "a file", "Remove that obstacle, and run the command again.", NtbenchError)


@dataclass(frozen=True)
class Round:
    """One run of `--apply`."""

    edits: tuple[Edit, ...]
    new_folders: tuple[str, ...] = ()
    earlier_entries: tuple[str, ...] = ()  # boot loader entries; later ones inherit our arguments
    refresh: Refresh | None = None
    output_before: str | None = None  # the text of the file that `refresh` writes
    output_after: str | None = None
    boot_files: tuple[str, ...] = ()  # the names in /boot, to tell later whether the kernels have changed
    finished: bool = False


@dataclass(frozen=True)
class Journal:
    rounds: tuple[Round, ...] = ()


class _Transaction:
    def __init__(self, root: Path, lock: int) -> None:
        self._root = root
        self._lock = lock
        self.path = LiveHost(root).path
        self.rounds: tuple[Round, ...] = ()
        if (text := self.read(JOURNAL)) is not None:
            fix = "It holds the earlier text of each file. Restore them by hand, then remove it."
            self.rounds = records.parse(
                Journal, text, version=FORMAT_VERSION, what=f"journal {JOURNAL}", fix=fix
            ).rounds

    def read(self, path: str | None) -> str | None:
        return LiveHost(self._root).read(path) if path else None

    def put(self, path: str, text: str | None) -> None:
        remove_leftovers(self.path(path))
        if text is None:
            remove_file(self.path(path))
        elif text != self.read(path):
            write_file(self.path(path), text)
        if self.read(path) != text:
            raise UnknownError(f"{path} does not read back as it was written")

    def save(self, *rounds: Round) -> None:
        remove_leftovers(self.path(JOURNAL))
        if rounds:  # readable only by root: GRUB's menu may hold a password hash
            write_file(self.path(JOURNAL), records.dump(Journal(rounds), version=FORMAT_VERSION), 0o600)
        else:
            remove_file(self.path(JOURNAL))
            with suppress(OSError):
                self.path(JOURNAL).parent.rmdir()
        self.rounds = rounds

    def _begin(self, plan: SetupPlan) -> Round:
        folders = {str(folder) for edit in plan.edits for folder in PurePosixPath(edit.path).parents}
        entries = {path for edit in plan.edits if edit.syntax == "entry" for path in self._siblings(edit)}
        return Round(
            plan.edits,
            new_folders=tuple(sorted(folder for folder in folders if not os.path.lexists(self.path(folder)))),
            earlier_entries=tuple(sorted(entries)),
            refresh=plan.refresh,
            output_before=self.read(plan.refresh.output if plan.refresh else None),
            boot_files=LiveHost(self._root).folder("/boot"),
        )

    def _run(self, refresh: Refresh) -> None:
        run_program(self._root, refresh.command, self._lock)
        # Sync before the round is marked as finished, or a power cut could leave an empty menu.
        if refresh.output:
            with opened(self.path(refresh.output), os.O_RDONLY) as descriptor:
                os.fsync(descriptor)
        else:
            os.sync()

    def _check_menu(self, menu: str) -> None:
        """A script in /etc/grub.d can put other arguments in the menu than the settings say."""
        rows = (line.split(maxsplit=1) for line in (self.read(menu) or "").splitlines())
        entries = [split_arguments(row[1]) for row in rows if len(row) == 2 and row[0].startswith("linux")]
        wanted = {a for a in split_arguments(LiveHost(self._root).grub_arguments()) if "iommu" in a}
        if not any(wanted <= {*arguments} and not blockers(arguments) for arguments in entries):
            raise NtbenchError(
                f"No entry of the new {menu} has the arguments.", "Look at the scripts in /etc/grub.d."
            )

    def _touch_cmdline(self, edits: tuple[Edit, ...]) -> None:
        """Fedora's next kernel update regenerates this file if it is older than GRUB's settings."""
        if any(edit.path == grub.DEFAULTS for edit in edits) and self.path(KERNEL_CMDLINE).exists():
            os.utime(self.path(KERNEL_CMDLINE))

    def apply(self, plan: SetupPlan) -> None:
        earlier, current = self.rounds, self._begin(plan)
        self.save(*earlier, current)
        for edit in plan.edits:
            if self.read(edit.path) != edit.before:
                raise UnknownError(f"something else has just changed {edit.path}")
            self.put(edit.path, edit.after)
        self._touch_cmdline(plan.edits)
        if plan.refresh:
            self._run(plan.refresh)
            if plan.refresh.output:
                self._check_menu(plan.refresh.output)
                current = replace(current, output_after=self.read(plan.refresh.output))
        self.save(*earlier, replace(current, finished=True))

    def _siblings(self, entry: Edit) -> list[str]:
        """The entries whose names begin with the same machine id or system name."""
        folder, _, name = entry.path.rpartition("/")
        prefix = name.partition("-")[0] + "-"
        names = LiveHost(self._root).folder(folder)
        return [
            f"{folder}/{other}" for other in names if other.startswith(prefix) and other.endswith(".conf")
        ]

    def _revert_later_entries(self, last: Round) -> None:
        for edit in last.edits:
            if edit.syntax == "entry" and edit.change:
                for path in sorted({*self._siblings(edit)} - {*last.earlier_entries}):
                    if {*edit.change.add} <= {*arguments_in(text := self.read(path) or "", "entry")}:
                        self.put(path, rewrite(text, "entry", edit.change.inverse()))

    def _revert(self, edits: tuple[Edit, ...]) -> list[str]:
        """Revert every edit that can be, and return a message for each of the others."""
        problems = []
        for edit in reversed(edits):
            try:
                self.put(edit.path, edit.reverted(self.read(edit.path)))
            except UnknownError as error:
                problems.append(f"{edit.path} was left as it is: {error}.")
        self._touch_cmdline(edits)
        return problems

    def _can_restore_menu(self, last: Round, menu: str) -> bool:
        """Whether the saved menu is safe to restore. After a kernel update it might not boot."""
        if last.output_after is None:  # interrupted, so the menu may be in any state
            return LiveHost(self._root).folder("/boot") == last.boot_files
        return self.read(menu) in (last.output_before, last.output_after)

    def _refresh_back(self, last: Round, refresh: Refresh) -> None:
        if refresh.output and self._can_restore_menu(last, refresh.output):
            self.put(refresh.output, last.output_before)
            remove_file(self.path(f"{refresh.output}.new"))  # left by a killed grub-mkconfig
        else:
            self._run(refresh)
            self._revert(last.edits)  # kernelstub has saved its settings in its own layout

    def undo_last(self) -> Round:
        *earlier, last = self.rounds
        if last.finished:  # if this undo is killed, the next apply completes it first
            self.save(*earlier, replace(last, finished=False))
        problems = self._revert(last.edits)
        self._revert_later_entries(last)
        if last.refresh:
            self._refresh_back(last, last.refresh)
        if problems:
            raise NtbenchError(
                "\n".join(problems),
                "Take out ntbench's comment there, and what you do not want of the lines below it. "
                "Then run `sudo ntbench setup --undo` again.",
            )
        for folder in reversed(last.new_folders):
            with suppress(OSError):  # others keep files there by now
                self.path(folder).rmdir()
        self.save(*earlier)
        return last

    def undo_unfinished(self) -> None:
        if self.rounds and not self.rounds[-1].finished:
            self.undo_last()

    def roll_back(self) -> str:
        with _explained():
            self.undo_unfinished()
        return "All was rolled back."


def apply_setup(user: User | None, root: Path = Path("/")) -> SetupPlan:
    """Return the plan that was applied."""
    if reason := LiveHost(root).process().container:
        raise RefusedError(
            f"Not changing anything: {reason}.", "Run `sudo ntbench setup --apply` on the host."
        )
    with host_lock(root) as lock, _explained():
        setup = _Transaction(root, lock)
        setup.undo_unfinished()
        plan = plan_setup(LiveHost(root), user)
        if plan.edits:
            fix = "Do not reboot before `sudo ntbench setup --undo` succeeds."
            with rollback_on_failure("setup", setup.roll_back, fix), _explained():
                setup.apply(plan)
        return plan


def undo_setup(root: Path = Path("/")) -> list[Edit]:
    """Return the edits that were undone. This also works in a chroot, to rescue a host that will not boot."""
    with host_lock(root) as lock, _explained():
        setup, edits = _Transaction(root, lock), list[Edit]()
        while setup.rounds:
            edits += setup.undo_last().edits
        setup.save()
        return edits
