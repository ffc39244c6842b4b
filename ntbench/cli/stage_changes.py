"""The forms of `ntbench stage` that write to a drive. They join the host's guards to the engine's writer."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import typer

from ntbench.cli import terminal
from ntbench.cli.confirm import confirm_drive
from ntbench.common.errors import InputError, RefusedError
from ntbench.common.sizes import format_size
from ntbench.engine.models.loader import open_model
from ntbench.engine.staging.block_device import BlockDevice, direct_io
from ntbench.engine.staging.catalog import StagedModel, staged_models
from ntbench.engine.staging.manifest import Staging
from ntbench.engine.staging.volume import read_volume
from ntbench.engine.staging.writer import check_room, remove_model, stage_model, staged_volume
from ntbench.hostprep.drives.claim import Claim, claim
from ntbench.hostprep.drives.inventory import Drive, NamespaceDevice, find_drive
from ntbench.hostprep.host.view import LiveHost

_SHORTEST_FINGERPRINT = 6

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
            stack.enter_context(direct_io(namespace.path, held.descriptors[namespace.name]))
            for held, namespace in targets
        ]


def _confirm(targets: Sequence[Target], consequences: Sequence[str], yes: bool) -> None:
    for (held, _), consequence in zip(targets, consequences, strict=True):
        confirm_drive(held.drive, consequence, yes)
    for held, _ in targets:
        held.recheck()


def _consequence(held: Claim, device: BlockDevice, *, erased: bool, fresh: bool) -> str:
    if erased:
        return "\n  ".join([f"ALL THAT {device.name} HOLDS WILL BE DESTROYED.", *held.foreign_data])
    if fresh:
        return f"No data was found on {device.name}, but it was only sampled. All of it is taken for models."
    return f"The other models on {device.name} are kept."


def stage(model_path: Path, device_names: Sequence[str], erase: Sequence[str], *, yes: bool) -> None:
    model = open_model(model_path)
    with _claim_all(device_names, "staging to", erase) as targets:
        erased = {namespace.path for held, namespace in targets if held.drive.serial in erase}
        with _devices(targets) as devices:
            # The guards have passed, so a drive that is neither erased nor staged is a blank one.
            fresh = {device.name for device in devices if device.name in erased or not read_volume(device)}
            check_room(model, devices, [device for device in devices if device.name in fresh])
        consequences = [
            _consequence(held, device, erased=device.name in erased, fresh=device.name in fresh)
            for (held, _), device in zip(targets, devices, strict=True)
        ]
        _confirm(targets, consequences, yes)
        for held, _ in targets:
            held.erase_signatures()
        with _devices(targets) as devices, terminal.progress_bars() as progress:
            staged = stage_model(
                model, devices, [device for device in devices if device.name in fresh], progress
            )
    _report(staged, [held.drive.address for held, _ in targets])


def _report(staged: StagedModel[BlockDevice], addresses: Sequence[str]) -> None:
    staging = staged.staging
    typer.echo(f"Staged {staging.title}, and read all {format_size(staging.stream_bytes)} back.")
    if len(staged.drives) > 1:
        for device, share_bytes in zip(staged.drives, staging.shares_bytes, strict=True):
            typer.echo(
                f"  {device.name} has {share_bytes / sum(staging.shares_bytes):.0%}, by its measured rate"
            )
    binds = " && ".join(f"sudo ntbench bind {address}" for address in addresses)
    typer.echo(f"--source staged reads it now. For --source nvme: {binds}")


def choose(stagings: Sequence[Staging], wanted: str) -> Staging:
    if os.path.exists(wanted):  # noqa: PTH110
        fingerprint = open_model(Path(wanted)).fingerprint
        matches = [staging for staging in stagings if staging.fingerprint == fingerprint]
    else:
        text = wanted.strip().casefold()
        matches = [
            staging
            for staging in stagings
            if text in (staging.name.casefold(), f"{staging.name} {staging.quantization}".casefold())
            or (len(text) >= _SHORTEST_FINGERPRINT and staging.fingerprint.startswith(text))
        ]
    if len({staging.fingerprint for staging in matches}) == 1:
        return matches[0]
    titles = "".join(f"\n  {staging.title}" for staging in matches or stagings)
    raise InputError(
        f"{wanted!r} names {'several' if matches else 'none'} of the models there. Nothing was changed.",
        f"Name one by its fingerprint:{titles}" if titles else "Nothing is staged there.",
    )


def remove(wanted: str, device_names: Sequence[str], *, yes: bool) -> None:
    with _claim_all(device_names, "removing from") as targets, _devices(targets) as devices:
        volumes = [staged_volume(device) for device in devices]
        staging = choose([staged.staging for staged in staged_models(volumes)], wanted)
        _confirm(targets, [f"{staging.title} will be taken off this drive."] * len(targets), yes)
        remove_model(volumes, staging.fingerprint)
    typer.echo(f"Removed {staging.title}.")
