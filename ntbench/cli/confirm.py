"""The confirmations before a drive is taken, and before a large download."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from ntbench.common.errors import RefusedError
from ntbench.common.sizes import GIB, format_size
from ntbench.common.text import escaped

if TYPE_CHECKING:
    from ntbench.hostprep.drives.inventory import Drive

LARGE_DOWNLOAD_BYTES = 2 * GIB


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
    # A serial number, unlike "y", is not typed out of habit.
    typer.echo(f"{describe_drive(drive)}\n{consequence}", err=True)
    if yes:
        return
    what, expected = ("serial number", drive.serial) if drive.serial else ("PCI address", drive.address)
    typer.echo(f"Type its {what} to go on: ", nl=False, err=True)
    answer = _read_answer()
    if not answer:
        raise RefusedError("No confirmation was typed. Nothing was changed.", "In a script, pass --yes.")
    if answer.strip().casefold() != expected.casefold():
        raise RefusedError(f"That is not the drive's {what}. Nothing was changed.", "Run the command again.")


def confirm_download(title: str, size_bytes: int, folder: Path, yes: bool) -> None:
    what = escaped(f"{format_size(size_bytes)} of {title} into {folder}")
    if yes or size_bytes <= LARGE_DOWNLOAD_BYTES:
        typer.echo(f"Downloading {what}.", err=True)
        return
    if not sys.stdin.isatty():  # what is piped in is the user's text, not an answer
        raise RefusedError(f"This would download {what}.", "To agree to that, pass --yes.")
    typer.echo(f"Download {what}? [y/N] ", nl=False, err=True)
    if _read_answer().strip().lower() not in ("y", "yes"):
        raise RefusedError("Nothing was downloaded.")


def _read_answer() -> str:
    answer = sys.stdin.buffer.readline(1024).decode(errors="replace")
    if not (sys.stdin.isatty() and answer):
        typer.echo(err=True)
    return answer
