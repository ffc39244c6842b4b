"""`ntbench stage --list` and `--verify`, which only read the drives."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import typer
from rich.table import Column, Table

from ntbench.cli import terminal
from ntbench.common.sizes import format_size
from ntbench.engine.models import Model, open_model
from ntbench.engine.sources.inventory import survey_drives
from ntbench.engine.staging import BlockReader, Survey, verify_models
from ntbench.hostprep.drives.inventory import find_drive
from ntbench.hostprep.host.view import LiveHost


def list_or_verify(model_path: Path | None, device_names: Sequence[str], *, verify: bool) -> None:
    model = open_model(model_path) if model_path else None
    drives = [find_drive(LiveHost(), name) for name in device_names]
    devices = {drive.address: [Path(namespace.path) for namespace in drive.namespaces] for drive in drives}
    with survey_drives(devices) as survey:
        if verify:
            for staged in verify_models(survey, model, terminal.progress_bars):
                typer.echo(f"{staged.staging.title} on {staged.location} is whole.")
        else:
            _list(survey, model)
    survey.raise_problems()


def _list(survey: Survey[BlockReader], model: Model | None) -> None:
    headers = (Column("Size", justify="right"), Column("Fingerprint", no_wrap=True), "Staged", "Drives")
    table = Table("Model", "Type", *headers, box=None, pad_edge=False)
    for staged in survey.models(model):
        staging = staged.staging
        day = datetime.fromtimestamp(staging.time_ns / 1e9).date().isoformat()
        size = format_size(staging.stream_bytes)
        table.add_row(
            staging.name, staging.quantization, size, staging.fingerprint[:12], day, staged.location
        )
    if table.rows:
        terminal.console().print(table)
    elif not survey.problems:
        typer.echo("No staged model was found.")
    for volume in survey.volumes:
        typer.echo(f"{volume.drive.name} has {format_size(sum(map(len, volume.gaps())))} free.")
