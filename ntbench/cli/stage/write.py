"""The forms of `ntbench stage` that write to a drive, once the host's guards have passed."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import compress
from pathlib import Path

import typer

from ntbench.cli import terminal
from ntbench.cli.confirm import confirm_drive, describe_drive
from ntbench.common.errors import InputError, NtbenchError, RefusedError
from ntbench.common.sizes import format_size
from ntbench.engine import staging
from ntbench.engine.models import Model, open_model
from ntbench.engine.staging import BlockDevice, StagedModel
from ntbench.hostprep.drives.claim import REMOVING, STAGING, Claim, Purpose, claim
from ntbench.hostprep.drives.guards import not_isolated, refusals
from ntbench.hostprep.drives.inventory import Drive, NamespaceDevice, find_drive
from ntbench.hostprep.host.view import LiveHost

Target = tuple[Claim, NamespaceDevice]


def _namespace(drive: Drive, device: str) -> NamespaceDevice:
    path = os.path.realpath(device if "/" in device else f"/dev/{device}")
    named = [namespace for namespace in drive.namespaces if namespace.path == path] or drive.namespaces
    if len(named) > 1:
        raise InputError(
            f"{device} has {len(named)} namespaces. Nothing was changed.",
            f"Name one: {', '.join(namespace.path for namespace in named)}.",
        )
    return named[0]


def _check_serials(serials: Sequence[str], erase: Sequence[str]) -> None:
    for serial in erase:
        if not serial or serial not in serials:
            raise RefusedError(
                f"No drive that you named has the serial number {serial!r}. Nothing was changed.",
                "Check that it is the drive you mean: lsblk -d -o NAME,MODEL,SERIAL",
            )
        if serials.count(serial) > erase.count(serial):
            raise RefusedError(
                f"Several drives have the serial number {serial!r}. Nothing was changed.",
                "If each is to be erased, give --erase once for each.",
            )


@contextmanager
def _claim_all(
    devices: Sequence[str], purpose: Purpose, erase: Sequence[str] = (), *, writable: bool
) -> Iterator[list[Target]]:
    drives = [find_drive(LiveHost(), device) for device in devices]
    if len({drive.address for drive in drives}) < len(drives):
        raise InputError("A drive is named twice. Nothing was changed.", "Name each drive once.")
    _check_serials([drive.serial for drive in drives], erase)
    with ExitStack() as stack:
        claims = []
        for drive in drives:
            erase_serial = drive.serial if drive.serial in erase else None
            claiming = claim(drive.address, purpose, erase_serial=erase_serial, writable=writable)
            claims.append(stack.enter_context(claiming))
            if claims[-1].drive != drive:
                raise RefusedError(f"{drive.name} changed while it was being checked.", "Try again.")
        yield [(held, _namespace(held.drive, device)) for held, device in zip(claims, devices, strict=True)]


@contextmanager
def _devices(targets: Sequence[Target]) -> Iterator[list[BlockDevice]]:
    with ExitStack() as stack:
        yield [
            stack.enter_context(staging.direct_io(namespace.path, held.descriptors[namespace.name]))
            for held, namespace in targets
        ]


def _confirm(targets: Sequence[Target], consequences: Sequence[str], yes: bool) -> None:
    for (held, _), consequence in zip(targets, consequences, strict=True):
        confirm_drive(held.drive, consequence, yes)
    for held, _ in targets:
        held.recheck()


def _preview(targets: Sequence[Target], consequences: Sequence[str]) -> None:
    typer.echo("The guards found nothing against it. This is what would happen without --dry-run.")
    for (held, _), consequence in zip(targets, consequences, strict=True):
        typer.echo(f"{describe_drive(held.drive)}\n{consequence}")
    typer.echo("Nothing was changed.")


def _loss(held: Claim, device: BlockDevice) -> str:
    try:
        volume = staging.read_volume(device)
        ours = [f"the staged model {part.staging.title}" for part in volume.manifest.parts] if volume else []
    except NtbenchError:  # --erase is also the way out of a damaged layout
        ours = ["staged models that cannot be listed"]
    return "\n  ".join([f"ALL THAT {device.name} HOLDS WILL BE DESTROYED.", *held.foreign_data, *ours])


def _consequence(held: Claim, device: BlockDevice, model: Model, *, erased: bool) -> str:
    if erased:
        return _loss(held, device)
    if not (volume := staging.read_volume(device)):
        return f"No data was found on {device.name}, but it was only sampled. All of it is taken for models."
    again = any(part.staging.fingerprint == model.fingerprint for part in volume.manifest.parts)
    return f"The other models on {device.name} are kept." + again * " This model's earlier copy is replaced."


def stage(
    model_path: Path, device_names: Sequence[str], erase: Sequence[str], *, yes: bool, dry_run: bool
) -> None:
    model = open_model(model_path)
    writing = f"{model.name} {model.quantization} ({format_size(staging.staged_bytes(model))}) will be " + (
        f"striped over {len(device_names)} drives." if len(device_names) > 1 else "written to it."
    )
    with _claim_all(device_names, STAGING, erase, writable=not dry_run) as targets:
        erased = {namespace.path for held, namespace in targets if held.drive.serial in erase}
        with _devices(targets) as devices:
            # The guards have passed, so a drive that is neither erased nor staged is a blank one.
            fresh = [device.name in erased or not staging.read_volume(device) for device in devices]
            staging.check_room(model, devices, list(compress(devices, fresh)))
            consequences = [
                f"{_consequence(held, device, model, erased=device.name in erased)}\n{writing}"
                for (held, _), device in zip(targets, devices, strict=True)
            ]
        if dry_run:
            _preview(targets, consequences)
            return
        _confirm(targets, consequences, yes)
        for held, _ in targets:
            held.erase_signatures()
        with _devices(targets) as devices, terminal.progress_bars() as progress:
            staged = staging.stage_model(model, devices, list(compress(devices, fresh)), progress)
    _report(staged, [held.drive for held, _ in targets])


def _how_to_bind(drives: Sequence[Drive]) -> str:
    for drive in drives:
        if obstacles := refusals(drive, LiveHost(), (not_isolated,)):
            return f"--source nvme cannot use {drive.name}: {obstacles[0].seen}."
    return "For --source nvme: " + " && ".join(f"sudo ntbench bind {drive.address}" for drive in drives)


def _report(staged: StagedModel[BlockDevice], drives: Sequence[Drive]) -> None:
    title, shares_bytes = staged.staging.title, staged.staging.shares_bytes
    typer.echo(f"Staged {title}, and read all {format_size(staged.staging.stream_bytes)} back.")
    if len(staged.drives) > 1:
        for device, share_bytes in zip(staged.drives, shares_bytes, strict=True):
            typer.echo(f"  {device.name} has {share_bytes / sum(shares_bytes):.0%}, by its measured rate")
    typer.echo(f"--source staged reads it now. {_how_to_bind(drives)}")


def remove(wanted: str, device_names: Sequence[str], *, yes: bool, dry_run: bool) -> None:
    def confirm(title: str) -> bool:
        consequences = [f"{title} will be taken off this drive."] * len(targets)
        if dry_run:
            _preview(targets, consequences)
        else:
            _confirm(targets, consequences, yes)
        return not dry_run

    with _claim_all(device_names, REMOVING, writable=not dry_run) as targets, _devices(targets) as devices:
        title = staging.remove_named(devices, wanted, confirm)
    if not dry_run:
        typer.echo(f"Removed {title}.")
