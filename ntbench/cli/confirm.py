"""The confirmation before a drive is taken. A serial number, unlike "y", is not typed out of habit."""

import sys
from typing import TYPE_CHECKING

import typer

from ntbench.common.errors import RefusedError

if TYPE_CHECKING:
    from ntbench.hostprep.drives.inventory import Drive


def describe_drive(drive: "Drive") -> str:
    rows = {
        "Drive": ", ".join(namespace.path for namespace in drive.namespaces),
        "PCI address": drive.address,
        "Model": drive.model,
        "Serial number": drive.serial,
        "Size": drive.capacity,
    }
    return "\n".join(f"  {name:<14} {value}" for name, value in rows.items())


def confirm_drive(drive: "Drive", consequence: str, yes: bool) -> None:
    """Show the drive and what will happen to it. Unless `yes`, go on only if the user names it."""
    typer.echo(f"{describe_drive(drive)}\n{consequence}", err=True)
    if yes:
        return
    what, expected = ("serial number", drive.serial) if drive.serial else ("PCI address", drive.address)
    typer.echo(f"Type its {what} to go on: ", nl=False, err=True)
    answer = sys.stdin.buffer.readline(1024).decode(errors="replace") if sys.stdin else ""
    if not (sys.stdin and sys.stdin.isatty() and answer):
        typer.echo(err=True)
    if not answer:
        raise RefusedError("No confirmation was typed. Nothing was changed.", "In a script, pass --yes.")
    if answer.strip().casefold() != expected.casefold():
        raise RefusedError(f"That is not the drive's {what}. Nothing was changed.", "Run the command again.")
