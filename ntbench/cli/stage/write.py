"""The forms of `ntbench stage` that write to a drive, once the host's guards have passed."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import compress
from pathlib import Path

import typer

from ntbench.cli import terminal
from ntbench.cli.confirm import confirm_drive
from ntbench.common.errors import InputError, RefusedError
from ntbench.common.sizes import format_size
from ntbench.engine import staging
from ntbench.engine.models import open_model
from ntbench.engine.staging import BlockDevice, StagedModel
from ntbench.hostprep.drives.claim import Claim, claim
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
def _claim_all(devices: Sequence[str], action: str, erase: Sequence[str] = ()) -> Iterator[list[Target]]:
    drives = [find_drive(LiveHost(), device) for device in devices]
    if len({drive.address for drive in drives}) < len(drives):
        raise InputError("A drive is named twice. Nothing was changed.", "Name each drive once.")
    _check_serials([drive.serial for drive in drives], erase)
    with ExitStack() as stack:
        claims = []
        for drive in drives:
            erase_serial = drive.serial if drive.serial in erase else None
            claiming = claim(drive.address, action=action, erase_serial=erase_serial, writable=True)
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


def _consequence(held: Claim, path: str, *, erased: bool, fresh: bool) -> str:
    if erased:
        return "\n  ".join([f"ALL THAT {path} HOLDS WILL BE DESTROYED.", *held.foreign_data])
    if fresh:
        return f"No data was found on {path}, but it was only sampled. All of it is taken for models."
    return f"The other models on {path} are kept."


def stage(model_path: Path, device_names: Sequence[str], erase: Sequence[str], *, yes: bool) -> None:
    model = open_model(model_path)
    with _claim_all(device_names, "staging to", erase) as targets:
        erased = {namespace.path for held, namespace in targets if held.drive.serial in erase}
        with _devices(targets) as devices:
            # The guards have passed, so a drive that is neither erased nor staged is a blank one.
            fresh = [device.name in erased or not staging.read_volume(device) for device in devices]
            staging.check_room(model, devices, list(compress(devices, fresh)))
        consequences = [
            _consequence(held, namespace.path, erased=namespace.path in erased, fresh=is_fresh)
            for (held, namespace), is_fresh in zip(targets, fresh, strict=True)
        ]
        _confirm(targets, consequences, yes)
        for held, _ in targets:
            held.erase_signatures()
        with _devices(targets) as devices, terminal.progress_bars() as progress:
            staged = staging.stage_model(model, devices, list(compress(devices, fresh)), progress)
    _report(staged, [held.drive.address for held, _ in targets])


def _report(staged: StagedModel[BlockDevice], addresses: Sequence[str]) -> None:
    title, shares_bytes = staged.staging.title, staged.staging.shares_bytes
    typer.echo(f"Staged {title}, and read all {format_size(staged.staging.stream_bytes)} back.")
    if len(staged.drives) > 1:
        for device, share_bytes in zip(staged.drives, shares_bytes, strict=True):
            typer.echo(f"  {device.name} has {share_bytes / sum(shares_bytes):.0%}, by its measured rate")
    binds = " && ".join(f"sudo ntbench bind {address}" for address in addresses)
    typer.echo(f"--source staged reads it now. For --source nvme: {binds}")


def remove(wanted: str, device_names: Sequence[str], *, yes: bool) -> None:
    def confirm(title: str) -> None:
        _confirm(targets, [f"{title} will be taken off this drive."] * len(targets), yes)

    with _claim_all(device_names, "removing from") as targets, _devices(targets) as devices:
        title = staging.remove_named(devices, wanted, confirm)
    typer.echo(f"Removed {title}.")
