"""`ntbench setup`: prepare the host for binding a drive, or take that back."""

from typing import TYPE_CHECKING, Annotated

import typer

from ntbench.common.errors import InputError
from ntbench.common.text import printable

if TYPE_CHECKING:
    from ntbench.hostprep.setup.plan import SetupPlan

_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


def _show(plan: "SetupPlan", next_step: str) -> None:
    for edit in plan.edits:
        for line in edit.diff().split("\n"):
            typer.secho(printable(line.expandtabs()), fg=_COLOURS.get(line[:1]))
        typer.echo()
    if plan.refresh:
        typer.echo(f"With these comes a run of: {' '.join(plan.refresh.command)}\n")
    for note in plan.notes:
        typer.echo(f"{printable(note)}\n")
    typer.echo(next_step if plan.edits else "No file needs a change.")


def _preview() -> None:
    from ntbench.hostprep.changes.user import plain_user
    from ntbench.hostprep.host.view import LiveHost
    from ntbench.hostprep.setup.plan import plan_setup

    _show(plan_setup(LiveHost(), plain_user()), "Nothing was changed. To do it: sudo ntbench setup --apply")


def _apply() -> None:
    from ntbench.hostprep.changes.user import plain_user
    from ntbench.hostprep.setup.transaction import apply_setup

    _show(plan := apply_setup(plain_user()), "Done. To take it back: sudo ntbench setup --undo")
    if plan.needs_reboot:
        typer.echo("New kernel arguments take effect at a reboot. After it, run: ntbench doctor")
    elif plan.edits:
        typer.echo("No reboot is needed. A new memlock limit takes effect at the next login.")


def _undo() -> None:
    from ntbench.hostprep.setup.transaction import undo_setup

    edits = undo_setup()
    for edit in edits:
        typer.echo(f"Took back the change to {edit.path}")
    typer.echo(
        "The running kernel keeps its arguments until a reboot." if edits else "There is nothing to undo."
    )


def command(
    apply: Annotated[bool, typer.Option("--apply", help="Make the changes. Needs root.")] = False,
    undo: Annotated[bool, typer.Option("--undo", help="Take every change back. Needs root.")] = False,
) -> None:
    """Show what the nvme source needs changed on this host: kernel arguments, modules, memlock, udev."""
    if apply and undo:
        raise InputError("--apply and --undo contradict each other.", "Give one of them.")
    if apply:
        _apply()
    elif undo:
        _undo()
    else:
        _preview()
