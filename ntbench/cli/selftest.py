"""`ntbench selftest`: whether this machine computes, pins and reads correctly."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ntbench.cli import options
from ntbench.common.errors import InputError, MismatchError
from ntbench.common.files import cache_folder, write_atomically
from ntbench.common.text import printable
from ntbench.common.version import __version__

if TYPE_CHECKING:
    from ntbench.engine.selftest import Outcome

_FORMAT_VERSION = 1
_MOST_LISTED = 5
_TOTALS = {"pass": "passed", "fail": "failed", "warn": "warned", "skip": "skipped"}
_COLOURS = {"pass": "green", "warn": "yellow", "fail": "red"}


def command(
    model: Annotated[
        Path | None,
        typer.Argument(metavar="[MODEL]", help="Also check this model's attention, and read from its file."),
    ] = None,
    backend: options.Backend = None,
    only: Annotated[str, options.value("TEXT", "Run only the checks with this in their names.")] = "",
    verbose: Annotated[bool, typer.Option("--verbose", help="List every kernel check.")] = False,
    as_json: options.Json = False,
    save: Annotated[Path | None, options.value("FILE", "Also save the JSON, for a bug report.")] = None,
) -> None:
    """Check the kernels, pinning, direct reads and staged drives. It takes about a minute."""
    from ntbench.cli import terminal
    from ntbench.engine.models import open_model
    from ntbench.engine.selftest import run_selftest

    if save and (save.suffix.lower() != ".json" or save.is_dir()):
        raise InputError(f"Cannot save to {save}.", "Name a file that ends in .json.")
    opened = open_model(model) if model else None
    with terminal.progress_bars() as progress:
        outcomes = run_selftest(opened, backend, only, progress)
    document = _document(outcomes, opened.paths if opened else ()) if as_json or save else None
    if as_json:
        terminal.print_json(document)
    else:
        _show(outcomes, verbose)
    if save:
        write_atomically(save, json.dumps(document, indent=2) + "\n")
        terminal.note(
            printable(f"Saved {save}, without folders, serial numbers, or names of hosts and users.")
        )
    if failed := [outcome.name for outcome in outcomes if outcome.status == "fail"]:
        more = f"; and {len(failed) - _MOST_LISTED} more" if len(failed) > _MOST_LISTED else ""
        raise MismatchError(
            f"Failed: {'; '.join(failed[:_MOST_LISTED])}{more}.",
            f"For a bug report, attach {save or 'the file from `ntbench selftest --save selftest.json`'}.",
        )


def _show(outcomes: Sequence["Outcome"], verbose: bool) -> None:
    for suite, group in groupby(outcomes, lambda outcome: outcome.suite):
        typer.secho(suite, bold=True)
        listed = list(group)
        passed = sum(outcome.status == "pass" for outcome in listed)
        if not verbose and passed > _MOST_LISTED:
            _row("pass", f"{passed} of {len(listed)} checks")
            listed = [outcome for outcome in listed if outcome.status != "pass"]
        for outcome in listed:
            text = outcome.seen if outcome.name == suite else f"{outcome.name}: {outcome.seen}"
            _row(outcome.status, f"{text}\nFix: {outcome.fix}" if outcome.fix else text)
    counts = Counter[str](outcome.status for outcome in outcomes)
    typer.echo("\n" + ", ".join(f"{counts[status]} {word}" for status, word in _TOTALS.items()) + ".")


def _row(status: str, text: str) -> None:
    lines = printable(text).replace("\n", "\n" + " " * 8)
    typer.echo(f"  {typer.style(status, fg=_COLOURS.get(status))}  {lines}")


def _document(outcomes: Sequence["Outcome"], paths: Sequence[Path]) -> dict[str, Any]:
    from ntbench.bench.privacy import Scrubber
    from ntbench.bench.testbed import describe_host

    scrub = Scrubber([*paths, cache_folder()])
    checks = [
        asdict(outcome) | {"seen": scrub(outcome.seen), "fix": outcome.fix and scrub(outcome.fix)}
        for outcome in outcomes
    ]
    return {
        "format_version": _FORMAT_VERSION,
        "ntbench_version": __version__,
        "passed": all(outcome.status != "fail" for outcome in outcomes),
        "checks": checks,
        "host": describe_host(paths[0] if paths else cache_folder(), scrub).model_dump(mode="json"),
    }
