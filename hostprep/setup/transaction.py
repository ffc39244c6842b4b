"""Carries out a setup plan under a journal, and takes it back.

The journal holds each file's earlier text before that file is touched. `undo` goes by what it finds
in the files, so it also repairs an `apply` or an `undo` that was cut short.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from ntbench.common.errors import NtbenchError, RefusedError
from ntbench.common.files import opened, remove_leftovers
from ntbench.hostprep import records
from ntbench.hostprep.changes.files import remove_file, write_file
from ntbench.hostprep.changes.lock import host_lock
from ntbench.hostprep.changes.programs import run_program
from ntbench.hostprep.changes.user import User
from ntbench.hostprep.host.cmdline import split_arguments
from ntbench.hostprep.host.facts import UnknownError
from ntbench.hostprep.host.view import LiveHost
from ntbench.hostprep.setup.boot.arguments import arguments_in, blockers, rewrite
from ntbench.hostprep.setup.boot.edits import Edit
from ntbench.hostprep.setup.boot.loaders import Refresh
from ntbench.hostprep.setup.plan import SetupPlan, plan_setup

JOURNAL = "/var/lib/ntbench/setup.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Round:
    """One run of `--apply`."""

    edits: tuple[Edit, ...]
    new_folders: tuple[str, ...] = ()
    earlier_entries: tuple[str, ...] = ()  # boot loader entries; any others have inherited our arguments
    refresh: Refresh | None = None
    output_before: str | None = None  # the text of the file that `refresh` writes
    output_after: str | None = None
    boot_files: tuple[str, ...] = ()  # what /boot held, which shows whether the kernels have changed
    finished: bool = False


@dataclass(frozen=True)
class Journal:
    rounds: tuple[Round, ...] = ()


@contextmanager
def _explained() -> Iterator[None]:
    fix = "Remove that obstacle, and run the command again."
    try:
        yield
    except OSError as error:
        raise NtbenchError(f"Cannot change {error.filename}: {error.strerror}.", fix) from error
    except UnknownError as error:
        raise NtbenchError(f"Cannot go on: {error}.", fix) from error


class _Setup:
    def __init__(self, root: Path, lock: int) -> None:
        self._root = root
        self._lock = lock
        self.rounds: tuple[Round, ...] = ()
        if (text := self.read(JOURNAL)) is not None:
            fix = "It holds the earlier text of each file. Restore them by hand, then remove it."
            self.rounds = records.parse(
                Journal, text, version=FORMAT_VERSION, what=f"journal {JOURNAL}", fix=fix
            ).rounds

    def path(self, path: str) -> Path:
        return self._root / path.lstrip("/")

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
        if rounds:  # for root alone: GRUB's menu may hold a password's hash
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
            boot_files=self._boot_files(),
        )

    def _boot_files(self) -> tuple[str, ...]:
        return LiveHost(self._root).folder("/boot")

    def _run(self, refresh: Refresh) -> None:
        run_program(self._root, refresh.command, self._lock)
        # The journal must not call this done while a power cut could still empty the menu.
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

    def apply(self, plan: SetupPlan) -> None:
        earlier, current = self.rounds, self._begin(plan)
        self.save(*earlier, current)
        for edit in plan.edits:
            if self.read(edit.path) != edit.before:
                raise UnknownError(f"something else has just changed {edit.path}")
            self.put(edit.path, edit.after)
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
        """Take back all that can be, and return what cannot."""
        problems = []
        for edit in reversed(edits):
            try:
                self.put(edit.path, edit.reverted(self.read(edit.path)))
            except UnknownError as error:
                problems.append(f"{edit.path} was left as it is: {error}.")
        return problems

    def _earlier_menu_holds(self, last: Round, menu: str) -> bool:
        """Not once a kernel has come or gone: that menu might not boot."""
        if last.output_after is None:  # cut short, so the menu may be in any state
            return self._boot_files() == last.boot_files
        return self.read(menu) in (last.output_before, last.output_after)

    def _refresh_back(self, last: Round, refresh: Refresh) -> None:
        if refresh.output and self._earlier_menu_holds(last, refresh.output):
            self.put(refresh.output, last.output_before)
            remove_file(self.path(f"{refresh.output}.new"))  # left by a killed grub-mkconfig
        else:
            self._run(refresh)
            self._revert(last.edits)  # kernelstub has saved its settings in its own layout

    def undo_last(self) -> Round:
        *earlier, last = self.rounds
        if last.finished:  # so that an `apply` after a kill here does not trust the files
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


def _roll_back(setup: _Setup, failure: BaseException) -> None:
    cause = str(failure).strip() if isinstance(failure, NtbenchError) else "The setup was interrupted."
    try:
        with _explained():
            setup.undo_unfinished()
    except NtbenchError as error:
        fix = "Do not reboot before `sudo ntbench setup --undo` succeeds."
        raise NtbenchError(f"{cause}\nThe rollback failed too: {error.cause}", fix) from failure
    if isinstance(failure, NtbenchError):
        raise NtbenchError(cause, "All was rolled back.") from failure


def apply_setup(user: User | None, root: Path = Path("/")) -> SetupPlan:
    """Returns what was done."""
    if reason := LiveHost(root).process().container:
        raise RefusedError(
            f"Not changing anything: {reason}.", "Run `sudo ntbench setup --apply` on the host."
        )
    with host_lock(root) as lock, _explained():
        setup = _Setup(root, lock)
        setup.undo_unfinished()
        plan = plan_setup(LiveHost(root), user)
        try:
            with _explained():
                if plan.edits:
                    setup.apply(plan)
        except BaseException as failure:
            _roll_back(setup, failure)
            raise
        return plan


def undo_setup(root: Path = Path("/")) -> list[Edit]:
    """Returns what was taken back. It works in a chroot too, to rescue a host that will not boot."""
    with host_lock(root) as lock, _explained():
        setup, edits = _Setup(root, lock), list[Edit]()
        while setup.rounds:
            edits += setup.undo_last().edits
        setup.save()
        return edits
