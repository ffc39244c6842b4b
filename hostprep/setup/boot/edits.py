"""An edit to a configuration file. It can be reverted even after others have changed the file."""

import difflib
from dataclasses import dataclass

from ntbench.hostprep.host.facts import UnknownError
from ntbench.hostprep.host.view import Host
from ntbench.hostprep.setup.boot.arguments import ArgumentChange, Syntax, arguments_in, rewrite

MARK = "# Added by `ntbench setup`; `ntbench setup --undo` removes it."


@dataclass(frozen=True)
class Edit:
    path: str
    before: str | None  # None: there was no such file
    after: str
    syntax: Syntax | None = None  # of the kernel arguments that were changed; None: lines were appended
    change: ArgumentChange | None = None

    def diff(self) -> str:
        old, new = (self.before or "").splitlines(), self.after.splitlines()
        source = "/dev/null" if self.before is None else self.path
        return "\n".join(difflib.unified_diff(old, new, source, self.path, n=1, lineterm=""))

    def reverted(self, current: str | None) -> str | None:
        """The file's text without this edit. Later changes by others are kept."""
        if current is None or current == self.before:
            return current
        if current == self.after:
            return self.before
        if self.syntax and self.change:
            return self._arguments_reverted(current, self.syntax, self.change)
        return self._lines_reverted(current)

    def _arguments_reverted(self, current: str, syntax: Syntax, change: ArgumentChange) -> str:
        text = rewrite(current, syntax, change.inverse())
        # kernelstub rewrites its file in its own layout at each run.
        return self.before if self.before and text == rewrite(self.before, syntax, ArgumentChange()) else text

    def _lines_reverted(self, current: str) -> str | None:
        before = self.before or ""
        block = self.after[len(before) :].removeprefix("\n")
        text = current.replace(block, "", 1)
        if text.count(MARK) > before.count(MARK):
            raise UnknownError("the lines that ntbench added have been changed")
        return self.before if text == self.after.removesuffix(block) else text


def append_lines(host: Host, path: str, lines: str) -> Edit | None:
    """The edit that appends the lines, or None if the file has them already."""
    before, block = host.read(path), f"{MARK}\n{lines}"
    if block in (before or ""):
        return None
    separator = "\n" if before and not before.endswith("\n") else ""
    return Edit(path, before, f"{before or ''}{separator}{block}")


def change_arguments(path: str, before: str, syntax: Syntax, change: ArgumentChange) -> Edit | None:
    if not change:
        return None
    after = rewrite(before, syntax, change)
    if not {*change.add} <= {*arguments_in(after, syntax)}:
        raise UnknownError(f"{path} has no line of kernel arguments to add to")
    return Edit(path, before, after, syntax, change)
