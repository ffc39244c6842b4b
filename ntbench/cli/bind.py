"""`ntbench bind`: hand a spare NVMe drive to VFIO."""

from typing import Annotated

import typer

from ntbench.cli.confirm import confirm_drive, describe_drive

Device = Annotated[
    str,
    typer.Argument(
        metavar="DEVICE", help="A namespace, a controller, a link in /dev/disk/by-id or a PCI address."
    ),
]
_CONSEQUENCE = "The kernel loses this drive until `ntbench unbind` or a reboot. Nothing is written to it."


def _show_plan(device: str) -> None:
    from ntbench.hostprep.bind.binding import plan_binding
    from ntbench.hostprep.drives.claim import BINDING, examine
    from ntbench.hostprep.drives.journal import path_of

    drive = examine(device, BINDING)
    binding = plan_binding(drive)
    steps = [
        "load vfio-pci and vfio_iommu_type1",
        f"write the journal {path_of(drive.address)}",
        f"set the driver_override of {drive.address} to vfio-pci",
        f"move it from {binding.earlier_driver} to vfio-pci, and check that VFIO can use it",
        "keep it from sleeping while it is bound",
    ]
    if binding.user_id is not None:
        steps.append(f"give /dev/vfio/{binding.iommu_group} to user {binding.user_id}")
    typer.echo(describe_drive(drive))
    typer.echo("The guards found nothing against it. Without --dry-run, bind would:")
    for number, step in enumerate(steps, 1):
        typer.echo(f"  {number}. {step}")
    typer.echo("Nothing was changed.")


def command(
    device: Device,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Run the guards and show the steps only.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask. The guards still apply.")] = False,
) -> None:
    """Hand a spare NVMe drive to VFIO, for the nvme source. Needs root.

    A boot drive, a drive in use and a drive with other data are refused, and no flag overrides that.
    """
    from ntbench.hostprep.bind.binding import bind

    if dry_run:
        _show_plan(device)
        return
    binding, is_new = bind(device, lambda drive: confirm_drive(drive, _CONSEQUENCE, yes))
    state = "is now bound" if is_new else "was already bound"
    typer.echo(f"{binding.address} ({binding.model}) {state} to vfio-pci.")
    typer.echo(f"To give it back: sudo ntbench unbind {binding.address}")
