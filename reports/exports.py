"""A report's figures for other tools: CSV, and each chart as SVG and PNG."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ntbench.common.files import write_atomically
from ntbench.reports.analysis.cells import compare_cells
from ntbench.reports.analysis.comparability import LabelledResult
from ntbench.reports.analysis.labels import labels_of, model_labels
from ntbench.reports.charts.render import exported
from ntbench.reports.contents import labelled, parts
from ntbench.reports.document import joined
from ntbench.reports.result import Cell, Peer, Result, median_of
from ntbench.reports.sections.subject import ReportData
from ntbench.reports.stats import interval, percentile
from ntbench.reports.wording import plain

COLUMNS = (
    "result", "cell", "status", "reason", "labels", "model", "quant", "backend", "threads", "source",
    "offload", "skip", "draft", "prompt_tokens", "decode_tokens_per_s", "decode_low", "decode_high",
    "decode_samples", "baseline", "ratio_to_baseline", "difference", "token_p50_s", "token_p99_s",
    "first_token_s", "prompt_tokens_per_s", "load_s", "tokens_per_pass", "bottleneck", "roofline_fraction",
    "vram_bytes", "ram_bytes", "cpu_bytes", "drive_bytes", "drive_bytes_per_token_planned",
    "drive_bytes_per_token_measured", "perplexity", "perplexity_se", "kl", "kl_se", "top1", "top1_se",
    "joules_per_token", "cpu_s_per_token", "peak_rss_bytes", "peak_vram_bytes", "warnings",
    "vram_hits", "ram_hits", "drive_reads", "read_bytes_per_token", "uploaded_bytes_per_token",
    "wasted_bytes_per_token", "cold_tokens_per_s",
)  # fmt: skip

# Where a spreadsheet would see a formula begin. In many countries it splits fields at semicolons.
_FORMULA = re.compile(r"(?:^|(?<=;))(?=[\s\"]*[-=+@＝＋－＠])")


def as_csv(results: Sequence[Result], labels: Sequence[str] = ()) -> str:
    """A row for each cell and peer. What was not measured is empty."""
    output = io.StringIO()
    writer = csv.DictWriter(output, COLUMNS, extrasaction="ignore")
    writer.writeheader()
    for run in labelled(results, labels):
        for row in _rows(run):
            writer.writerow({name: _as_text(value) for name, value in row.items()})
    text = output.getvalue()
    return text if text.isascii() else "\ufeff" + text  # without the mark, Excel assumes a local encoding


def _as_text(value: object) -> object:
    return _FORMULA.sub("'", plain(value)) if isinstance(value, str) else value


def _rows(run: LabelledResult) -> Iterator[dict[str, object]]:
    subject = ReportData(run.result)
    for cell in run.result.cells:
        settings = {"source": cell.source, "skip": cell.skip, "draft": cell.draft}
        settings |= cell.settings.model_dump(include={"backend", "threads", "offload", "prompt_tokens"})
        figures = _figures(subject, cell) if cell.status == "ok" else {}
        yield _common(run, cell, labels_of(run.result, [cell])) | settings | figures
    for peer in run.result.peers:
        yield _common(run, peer, ["peer", *model_labels(peer.model)])


def _common(run: LabelledResult, row: Cell | Peer, labels: list[str]) -> dict[str, object]:
    fields: dict[str, object] = {
        "result": run.label,
        "cell": row.name,
        "status": row.status,
        "reason": row.reason,
        "labels": "; ".join(labels),
        "model": row.model.name,
        "quant": row.model.quant,
        "warnings": " ".join(row.warnings),
    }
    if row.status == "ok" and (rate := row.decode_tokens_per_s):
        fields["decode_tokens_per_s"] = rate.median
        fields["decode_low"], fields["decode_high"] = interval(rate.samples) or (None, None)
        fields["decode_samples"] = " ".join(map(str, rate.samples))
        fields["prompt_tokens_per_s"] = median_of(row.prompt_tokens_per_s)
    return fields


def _figures(subject: ReportData, cell: Cell) -> dict[str, object]:
    """A plain number of the cell goes to the column of its name. The writer drops those that have none."""
    fields: dict[str, object] = {name: value for name, value in cell if isinstance(value, int | float)}
    fields |= {
        "token_p50_s": percentile(cell.token_s, 50),
        "token_p99_s": percentile(cell.token_s, 99),
        "first_token_s": median_of(cell.first_token_s),
        "load_s": median_of(cell.load_s),
        "bottleneck": cell.roofline and cell.roofline.bottleneck,
    }
    fields |= dict(cell.quality or ()) | dict(cell.experts or ())
    if caches := cell.expert_caches:
        fields |= {name: value for name, value in caches if name.endswith("_per_token")}
        fields["cold_tokens_per_s"] = caches.cold_start.tokens_per_s.median
    fields |= {f"{tier}_bytes": size for tier, size in cell.tier_bytes or ()}
    fields |= {f"drive_bytes_per_token_{kind}": size for kind, size in cell.drive_bytes_per_token or ()}
    if (study := subject.study_of.get(cell.name)) and cell is not study.baseline:
        ratio = compare_cells(study.baseline, cell)
        fields |= {
            "baseline": study.baseline.name,
            "ratio_to_baseline": ratio.ratio,
            "difference": ratio.verdict,
        }
    return fields


def write_charts(results: Sequence[Result], folder: Path, labels: Sequence[str] = ()) -> list[Path]:
    """With several results, each one's charts begin with its number."""
    written = []
    for number, part in enumerate(parts(labelled(results, labels))):
        for chart in part.charts():
            name = f"{number}-{chart.name}" if number else chart.name
            for suffix, content in exported(chart, joined(part.title, part.subtitle), part.kicker).items():
                written.append(folder / f"{name}.{suffix}")
                write_atomically(written[-1], content)
    return written
