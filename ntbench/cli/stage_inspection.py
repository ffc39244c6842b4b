"""`ntbench stage --list` and `--verify`. They only read, through whichever driver has each drive."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from datetime import datetime
from pathlib import Path

import typer
from rich.table import Column, Table

from ntbench.cli import terminal
from ntbench.common.bound_drives import marked_addresses
from ntbench.common.errors import MismatchError, NtbenchError, UnavailableError
from ntbench.common.sizes import format_size
from ntbench.engine.models.loader import open_model
from ntbench.engine.models.model import Model
from ntbench.engine.sources.nvme.drives import BoundDrives
from ntbench.engine.sources.staged import staged_partitions
from ntbench.engine.staging.block_device import open_for_reading
from ntbench.engine.staging.catalog import StagedModel, staged_models
from ntbench.engine.staging.drive import Drive
from ntbench.engine.staging.search import Survey, check_fresh
from ntbench.engine.staging.verifier import damaged_spares, damaged_tensors
from ntbench.engine.staging.volume import read_volume
from ntbench.hostprep.drives.inventory import find_drive
from ntbench.hostprep.host.view import LiveHost

_MOST_NAMES = 5
_RESTAGE = "Stage the model again: sudo ntbench stage MODEL DEVICE"


def inspect(model_path: Path | None, device_names: Sequence[str], *, verify: bool) -> None:
    model = open_model(model_path) if model_path else None
    with ExitStack() as stack:
        survey = _survey(device_names, stack)
        models = staged_models(survey.volumes)
        if model:
            models = [staged for staged in models if staged.staging.fingerprint == model.fingerprint]
        if verify:
            _verify(survey, models, model)
        else:
            _list(survey, models)
    if problems := survey.problems:
        gravest = next((problem for problem in problems if isinstance(problem, MismatchError)), problems[0])
        fixes = dict.fromkeys(problem.fix for problem in problems)
        raise type(gravest)("\n".join(problem.cause for problem in problems), "\n".join(fixes))


def _survey(device_names: Sequence[str], stack: ExitStack) -> Survey[Drive]:
    paths, addresses = list(staged_partitions().values()), marked_addresses()
    survey: Survey[Drive] = Survey()
    if device_names:
        drives = dict.fromkeys(find_drive(LiveHost(), name) for name in device_names)
        paths = [Path(namespace.path) for drive in drives for namespace in drive.namespaces]
        addresses = [drive.address for drive in drives if drive.address in addresses]
        survey.problems += (
            UnavailableError(
                f"{drive.address} is neither with the kernel's driver nor bound by ntbench.",
                "Run `ntbench doctor`.",
            )
            for drive in drives
            if not drive.namespaces and drive.address not in addresses
        )
    for path in paths:
        with survey.noting_problems():
            if volume := read_volume(stack.enter_context(open_for_reading(path))):
                survey.volumes.append(volume)
    with survey.noting_problems():
        bound = stack.enter_context(closing(BoundDrives(addresses))).survey
        survey.volumes += bound.volumes
        survey.problems += bound.problems
    return survey


def _whereabouts(staged: StagedModel[Drive]) -> str:
    names = ", ".join(drive.name for drive in staged.drives)
    if staged.complete:
        return names
    return f"{names} (incomplete: {len(staged.drives)} of {len(staged.staging.shares_bytes)} drives)"


def _list(survey: Survey[Drive], models: Sequence[StagedModel[Drive]]) -> None:
    headers = (Column("Size", justify="right"), Column("Fingerprint", no_wrap=True), "Staged", "Drives")
    table = Table("Model", "Type", *headers, box=None, pad_edge=False)
    for staged in models:
        staging = staged.staging
        day = datetime.fromtimestamp(staging.time_ns / 1e9).date().isoformat()
        size = format_size(staging.stream_bytes)
        table.add_row(
            staging.name, staging.quantization, size, staging.fingerprint[:12], day, _whereabouts(staged)
        )
    if models:
        terminal.console().print(table)
    elif not survey.problems:
        typer.echo("No staged model was found.")
    for volume in survey.volumes:
        typer.echo(f"{volume.drive.name} has {format_size(sum(map(len, volume.gaps())))} free.")


def _verify(survey: Survey[Drive], models: Sequence[StagedModel[Drive]], model: Model | None) -> None:
    survey.problems += _damaged_spares(survey)
    if not models and not survey.problems:
        raise UnavailableError(
            f"No staged {f'copy of {model.name}' if model else 'model'} was found, so nothing was verified.",
            "See what is staged: sudo ntbench stage --list",
        )
    for staged in models:
        with survey.noting_problems():
            _verify_model(staged, model)
            typer.echo(f"{staged.staging.title} on {_whereabouts(staged)} is whole.")


def _damaged_spares(survey: Survey[Drive]) -> Iterator[NtbenchError]:
    for volume in survey.volumes:
        for spare in damaged_spares(volume):
            yield MismatchError(
                f"On {volume.drive.name}, {spare} is damaged.", "The next `stage` there mends it."
            )


def _verify_model(staged: StagedModel[Drive], model: Model | None) -> None:
    subject = f"{staged.staging.title} on {_whereabouts(staged)}"
    if not staged.complete:
        raise UnavailableError(f"{subject} cannot be verified.", "Name all of its drives, or none.")
    with terminal.progress_bars() as progress:
        if damaged := damaged_tensors(staged, progress):
            more = f" and {len(damaged) - _MOST_NAMES} more" if len(damaged) > _MOST_NAMES else ""
            raise MismatchError(
                f"{subject} is damaged in {', '.join(damaged[:_MOST_NAMES])}{more}.", _RESTAGE
            )
        if model:
            check_fresh(model, staged.staging, progress)
