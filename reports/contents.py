"""The order of a report's chapters and sections."""

import re
from collections.abc import Sequence

from ntbench.common.errors import InputError
from ntbench.common.sizes import format_size
from ntbench.reports.analysis.cells import model_title
from ntbench.reports.analysis.comparability import LabelledResult
from ntbench.reports.analysis.study import studies
from ntbench.reports.document import Chapter, Section, joined
from ntbench.reports.result import Result
from ntbench.reports.sections import activity, experts, limits, opening, quality, speed, steps, system, trials
from ntbench.reports.sections.side_by_side import MAX_RESULTS, side_by_side
from ntbench.reports.sections.subject import ReportData
from ntbench.reports.wording import counted, listed, plain, short

_TRADE_MARKS = re.compile(r"\((?:R|TM)\)| (?:\d+-Core )?Processor| CPU(?= @)")
_SECTIONS = {
    "Verdict": opening.opening,
    "Speed": speed.speeds,
    "Expert caches": experts.caches,
    "Waterfall": steps.steps,
    "Quality": quality.quality,
    "Bottlenecks": limits.bottlenecks,
    "Why not just use the CPU?": trials.offload,
    "NVMe-direct on trial": trials.drivers,
    "Projected upgrades": limits.upgrades,
    "Placement": limits.placements,
    "Timeline": activity.timelines,
    "Telemetry": activity.telemetry,
    "Test system": system.system,
    "Method": system.method,
}


def check_counts(results: int, labels: int) -> None:
    if not 0 < results <= MAX_RESULTS:
        raise InputError(
            f"A report holds 1 to {MAX_RESULTS} results, not {results}.", "Make several reports."
        )
    if labels and labels != results:
        raise InputError(
            f"Got {counted(labels, 'label')} for {counted(results, 'result')}.",
            "Give one --label for each result, in the same order, or none.",
        )


def labelled(results: Sequence[Result], labels: Sequence[str] = ()) -> list[LabelledResult]:
    """Without labels, results are named by the hardware that tells them apart: a path could name the user."""
    check_counts(len(results), len(labels))
    names = [plain(label) for label in labels] or _default_labels(results)
    if labels and (not all(names) or len(set(names)) < len(names)):
        raise InputError("A label is empty, or is given twice.", "Give each result a name of its own.")
    return [LabelledResult(name, result) for name, result in zip(names, results, strict=True)]


def _default_labels(results: Sequence[Result]) -> list[str]:
    if len(results) == 1:
        return [""]
    for describe in (_processor, _drives, _models):
        names = [plain(describe(result)) for result in results]
        if all(names) and len(set(names)) == len(names):
            return names
    return [f"Result {number}" for number in range(1, len(results) + 1)]


def _processor(result: Result) -> str:
    """The GPU is named only if it did the work."""
    gpu = result.host.gpu
    used = {cell.settings.backend for cell in result.cells if cell.status == "ok"}
    cpu = short(_TRADE_MARKS.sub("", result.host.cpu or "the CPU"))
    names = {"cuda": short(gpu.name) if gpu else "a GPU", "cpu": cpu}
    return listed(name for backend, name in names.items() if backend in used) or cpu


def _drives(result: Result) -> str:
    return listed((short(drive.name) for drive in result.host.drives), limit=3)


def _models(result: Result) -> str:
    models = [study.baseline.model for study in studies(result)] or [cell.model for cell in result.cells]
    return listed(map(model_title, models), limit=2)


def parts(runs: Sequence[LabelledResult]) -> list[Chapter]:
    if len(runs) == 1:
        return [_part(runs[0])]
    title = listed((short(run.label) for run in runs), MAX_RESULTS)
    subtitle = listed((_models(run.result) for run in runs), limit=3)
    return [Chapter("ntbench · side by side", title, subtitle, side_by_side(runs)), *map(_part, runs)]


def _part(run: LabelledResult) -> Chapter:
    result, subject = run.result, ReportData(run.result)
    sections = [
        Section(title, elements, subject.labels() if title != "Method" else ())
        for title, write in _SECTIONS.items()
        if (elements := list(write(subject)))
    ]
    kicker = joined("ntbench", f"{short(result.profile.name)} profile", short(result.started[:10]))
    work = f"{_models(result) or 'No model'} on {_processor(result)}"
    ram = f"{format_size(result.host.ram_bytes)} of RAM" if result.host.ram_bytes else ""
    if run.label:
        return Chapter(kicker, short(run.label, 120), joined(work, ram, _drives(result)), sections)
    return Chapter(kicker, work, joined(ram, _drives(result)), sections)
