"""What the commands print with. Results go to standard output, all else to standard error."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import rich.progress
from rich.console import Console
from rich.text import Text

from ntbench.common.progress import Progress
from ntbench.common.text import escaped

_PIPE_WIDTH = 160


class _EscapingConsole(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        """Every string comes through here, a table's cells too. None may drive the terminal."""
        return super().render_str(escaped(text), **options)


def console(*, stderr: bool = False) -> Console:
    """A console on which users' text stays text: style it with `rich.text.Text`, never with markup."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _PIPE_WIDTH
    return _EscapingConsole(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def note(message: str) -> None:
    console(stderr=True).print(message, soft_wrap=True)


def print_json(document: object) -> None:
    sys.stdout.write(json.dumps(document, indent=2, allow_nan=False) + "\n")
    sys.stdout.flush()


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """A bar for each unfinished task on a terminal; nothing in a pipe."""
    output = console(stderr=True)
    bars = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeRemainingColumn(),
        console=output,
        transient=True,
        refresh_per_second=4,
        disable=not output.is_terminal,
    )
    tasks: dict[str, rich.progress.TaskID] = {}

    def advance(task: str, done: float, total: float) -> None:
        if task not in tasks:
            tasks[task] = bars.add_task(escaped(task))
        bars.update(tasks[task], completed=done, total=total)
        if done >= total:
            bars.remove_task(tasks.pop(task))

    with bars:
        yield advance
