"""`ntbench unbind`: give a bound drive back to the kernel."""

import typer

from ntbench.cli.bind import Device


def command(device: Device) -> None:
    """Give a bound drive back to the kernel, or repair a bind that was cut short. Needs root.

    The names that the drive had before it was bound still work here.
    """
    from ntbench.hostprep.bind.binding import unbind

    drive, was_bound = unbind(device)
    if was_bound:
        typer.echo(f"The kernel has {drive.address} again, as {drive.title}.")
    else:
        typer.echo(f"{drive.title} is not bound: the kernel has it. A binding ends at a reboot.")
