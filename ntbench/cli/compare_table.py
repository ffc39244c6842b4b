"""What `ntbench compare` prints when it ends."""

import shlex
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from ntbench.bench.results.folder import REPORT_NAME
from ntbench.cli.terminal import console
from ntbench.reports import wording
from ntbench.reports.analysis.cells import compare_cells
from ntbench.reports.analysis.study import studies
from ntbench.reports.result import Cell, Measure, Result
from ntbench.reports.stats import interval
from ntbench.reports.storage import RESULT_NAME
from ntbench.reports.verdict import verdict

_COLUMNS = ("tok/s", "Interval", "Speed-up", "Of limit", "Read/plan", "KL")


def show(result: Result, folder: Path) -> None:
    output = console()
    output.print(_scores_table(result) if result.scores else _table(result))
    if not result.scores and any(cell.status == "ok" and cell.expert_caches for cell in result.cells):
        output.print(_experts_table(result))
    remarks = _score_remarks(result) if result.scores else _remarks(result)
    for paragraph in (remarks, verdict(result), _where(result, folder)):
        if text := "\n".join(map(wording.plain_lines, paragraph)):
            output.print(f"{text}\n", soft_wrap=True)


def _scores_table(result: Result) -> Table:
    """A row for each part of each score, the best product first."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column(Text(wording.plain(result.scores[0].workload)), overflow="fold")
    for column in ("Score", "Interval", "Part", "Speed"):
        table.add_column(column, justify="left" if column == "Part" else "right", overflow="fold")
    for score in sorted(result.scores, key=lambda score: (not score.valid, -(score.value or 0))):
        table.add_row(
            Text(wording.plain(score.label)),
            f"{score.value:,.0f}" if score.valid else "invalid",
            "–".join(f"{end:,.0f}" for end in score.interval) if score.valid and score.interval else "",
            "\n".join(part.name for part in score.parts),
            "\n".join(f"{wording.figure(part.measured.median)} {part.unit:5}" for part in score.parts),
        )
    return table


def _score_remarks(result: Result) -> Iterator[str]:
    """Each once, below the products that it applies to. The verdict gives a lone score's reason."""
    labels: dict[str, list[str]] = defaultdict(list)
    for score in result.scores:
        for remark in filter(None, (score.reason if result.scores[1:] else None, *score.warnings)):
            labels[remark].append(score.label)
    for named, remarks in groupby(labels, key=labels.__getitem__):
        yield "\n  ".join([wording.listed(named), *remarks])


def _table(result: Result) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("Test", overflow="fold")
    for column in _COLUMNS:
        table.add_column(column, justify="right", overflow="fold")
    baselines = {cell.name: study.baseline for study in studies(result) for cell in study.cells}
    for cell in result.cells:
        name = Text(wording.plain(cell.name) + (" *" if cell.status == "ok" and cell.warnings else ""))
        if cell.status == "ok" and cell.decode_tokens_per_s:
            table.add_row(name, *_speed(cell.decode_tokens_per_s), *_figures(cell, baselines.get(cell.name)))
        else:
            table.add_row(
                name, cell.status.replace("_", " "), style="red" if cell.status == "failed" else "dim"
            )
    for peer in result.peers:
        figures = _speed(peer.decode_tokens_per_s) if peer.decode_tokens_per_s else ("failed",)
        table.add_row(Text(wording.plain(f"{peer.name} {peer.model.quant}")), *figures)
    return table


def _experts_table(result: Result) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("Experts", overflow="fold")
    for column in ("VRAM hits", "RAM hits", "Drive reads", "Cold tok/s"):
        table.add_column(column, justify="right", overflow="fold")
    for cell in result.cells:
        if cell.status == "ok" and cell.experts and cell.expert_caches:
            shares = (f"{share:.1%}" if share else "" for _tier, share in cell.experts)
            cold = wording.figure(cell.expert_caches.cold_start.tokens_per_s.median)
            table.add_row(Text(wording.plain(cell.name)), *shares, cold)
    return table


def _speed(speed: Measure) -> tuple[str, ...]:
    return wording.figure(speed.median), "–".join(map(wording.figure, interval(speed.samples) or ()))


def _figures(cell: Cell, baseline: Cell | None) -> Iterator[str]:
    if baseline is None or baseline is cell:
        yield "baseline" if baseline else ""
    else:
        yield wording.ratio_text(compare_cells(baseline, cell), doubt="?", tie="no diff.")
    yield f"{cell.roofline_fraction:.0%} {cell.roofline.bottleneck}" if cell.roofline else ""
    read = cell.drive_bytes_per_token
    yield f"{read.measured / read.planned:.0%}" if read and read.planned and read.measured is not None else ""
    kl = cell.quality.kl if cell.quality else None
    yield f"{max(kl, 0):.2f}" if kl is not None else "n/a" if cell.skip else ""


def _remarks(result: Result) -> Iterator[str]:
    """Each reason and each kind of warning once, with the cells that it applies to."""
    remarks: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for cell in result.cells:
        if cell.reason:
            remarks[cell.reason].append((cell.name, cell.reason))
        for warning in cell.warnings:
            remarks[warning.partition(":")[0]].append((f"* {cell.name}", warning))
    for peer in result.peers:
        for remark in filter(None, (peer.reason, peer.budgets, *peer.warnings)):
            remarks[remark].append((peer.name, remark))
    for cells in remarks.values():
        first, text = cells[0]
        others = (
            f" (also {wording.listed(name.removeprefix('* ') for name, _ in cells[1:])})" if cells[1:] else ""
        )
        yield f"{first}{others}\n  {text}"
    check = result.token_check
    if check.compared and not check.mismatches:
        yield f"Tokens: {check.compared} tests were compared, and no source or placement changed any."
    yield from check.ties


def _where(result: Result, folder: Path) -> Iterator[str]:
    yield f"Report: {folder / REPORT_NAME}"
    yield f"Result: {folder / RESULT_NAME}"
    if not result.finished:
        yield f"The run is unfinished. To go on: ntbench compare --resume -o {shlex.quote(str(folder))}"
