"""Several results on one page. Ratios are against the first."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from ntbench.common.sizes import format_rate
from ntbench.reports.analysis.cells import compare_cells, decode, speed_of
from ntbench.reports.analysis.comparability import LabelledResult, cautions, obstacles
from ntbench.reports.analysis.labels import MEANINGS, labels_of
from ntbench.reports.analysis.study import measured
from ntbench.reports.charts.bars import Bar, draw_speeds
from ntbench.reports.charts.canvas import Chart
from ntbench.reports.charts.rows import MOST_ROWS, Row, left_out
from ntbench.reports.charts.theme import Fill
from ntbench.reports.document import Element, Item, Items, Paragraph, Section, Table, TableCell, joined
from ntbench.reports.result import Cell
from ntbench.reports.sections.system import ceilings, hardware
from ntbench.reports.wording import (
    LONG_NAME,
    available,
    counted,
    figure,
    listed,
    quoted,
    ratio_text,
    sentence,
    short,
    speed,
    times,
)

_LOOKS = (
    ("grey", None), ("blue", None), ("amber", "\\\\\\"), ("teal", "---"),
    ("navy", "///"), ("sky", None), ("rust", "xxx"), ("muted", "|||"),
)  # fmt: skip
MAX_RESULTS = len(_LOOKS)
_OUTCOMES = {
    "faster": "is faster",
    "slower": "is slower",
    "no difference": "ties",
    "too few samples": "has too few samples to judge",
}


def side_by_side(runs: Sequence[LabelledResult]) -> list[Section]:
    found = {label for run in runs for label in labels_of(run.result)}
    labels = [label for label in MEANINGS if label in found]
    return [
        Section("Verdict", list(_verdict(runs, labels)), labels),
        Section("Speed", list(_speeds(runs, labels)), labels),
        Section("Hardware", [_hardware(runs)], labels),
    ]


def _pairs(first: LabelledResult, other: LabelledResult) -> Iterator[tuple[Cell, Cell]]:
    for one in measured(first.result):
        if (two := other.cell(one.name)) and two.status == "ok":
            yield one, two


def _verdict(runs: Sequence[LabelledResult], labels: list[str]) -> Iterator[Element]:
    first, *others = runs
    for other in others:
        yield Paragraph(" ".join(_outcome(first, other)), "lead")
        yield Paragraph(_cause(first, other))
    notices = [notice for other in others for notice in _not_comparable(first, other)]
    for label in labels:
        affected = (run.label for run in runs if label in labels_of(run.result))
        title = sentence(f"{label} in {listed(map(quoted, affected), MAX_RESULTS)}")
        notices.append(Item(title, MEANINGS[label], tone="caution"))
    if notices:
        yield Items("notices", notices)


def _outcome(first: LabelledResult, other: LabelledResult) -> Iterator[str]:
    pairs = [pair for pair in _pairs(first, other) if not obstacles(first, other, *pair)]
    fair = {one.name: compare_cells(one, two) for one, two in pairs}
    verdicts = Counter(comparison.verdict for comparison in fair.values())
    theirs, ours = quoted(first.label), quoted(other.label)
    if not fair:
        yield f"No cell of {ours} can be compared with one of {theirs}."
    elif list(verdicts) == ["no difference"]:
        one, two = pairs[0]
        speeds = f"{figure(speed_of(one))} and {speed(speed_of(two))}"
        yield f"{theirs} and {ours} tie: {speeds} in {quoted(one.name)}."
        if others := len(pairs) - 1:
            yield f"They also tie in {counted(others, 'other cell')}."
    else:
        tally = (f"{_OUTCOMES[key]} in {counted(count, 'cell')}" for key, count in sorted(verdicts.items()))
        yield f"Compared with {theirs}, {ours} {listed(tally)}."
    if ratios := {name: comparison.ratio for name, comparison in fair.items() if comparison.differs}:
        name = max(ratios, key=lambda name: max(ratios[name], 1 / ratios[name]))
        yield f"The widest gap is {times(ratios[name])}, in {quoted(name)}."


def _cause(first: LabelledResult, other: LabelledResult) -> str:
    theirs, ours = hardware(first.result), hardware(other.result)
    parts = listed(part if part.isupper() else part.lower() for part in ours if ours[part] != theirs[part])
    if not parts:
        return "Both runs report the same hardware. They ran at different times, which can explain a gap."
    if " and " in parts:
        return f"The {parts} differ, so any of them could explain a gap."
    return f"The hardware differs only in the {parts}."


def _not_comparable(first: LabelledResult, other: LabelledResult) -> Iterator[Item]:
    names: dict[str, list[str]] = defaultdict(list)
    for one, two in _pairs(first, other):
        if reasons := obstacles(first, other, one, two):
            names["; ".join(reasons)].append(one.name)
    for reason, affected in names.items():
        title = f"Not comparable in {quoted(other.label)}:"
        yield Item(title, f"{listed(map(quoted, affected))}. Cause: {reason}.", tone="caution")
    if warnings := list(cautions(first, other)):
        yield Item(f"Take care with {quoted(other.label)}.", " ".join(warnings), tone="caution")


def _ratio(first: LabelledResult, run: LabelledResult, cell: Cell) -> str:
    theirs = first.cell(cell.name)
    if run is first or theirs is None or theirs.status != "ok":
        return ""
    if obstacles(first, run, theirs, cell):
        return "not comparable"
    return ratio_text(compare_cells(theirs, cell))


def _speeds(runs: Sequence[LabelledResult], labels: list[str]) -> Iterator[Element]:
    names = list(dict.fromkeys(cell.name for run in runs for cell in measured(run.result)))
    if not names:
        yield Paragraph("No cell was measured.")
        return
    groups = [list(_bars(runs, name)) for name in names]
    shared = [group for group in groups if len(group) > 1]
    bars = [bar for group in shared or groups for bar in group]
    caption = f"Bars are medians, and each dot is one repeat. Ratios are against {quoted(runs[0].label)}."
    if 0 < len(shared) < len(groups):
        caption += " Cells that only one run measured are left out."
    caption += left_out(len(bars))
    yield Chart("side-by-side", "Decode speed", caption, labels, partial(draw_speeds, bars[:MOST_ROWS]))
    rows = [
        [TableCell(short(name, LONG_NAME)), *(_entry(runs[0], run, name) for run in runs)] for name in names
    ]
    yield Table(["Cell, in tok/s", *(short(run.label) for run in runs)], rows)


def _bars(runs: Sequence[LabelledResult], name: str) -> Iterator[Bar]:
    """Only the first bar of a cell's group has its name."""
    title = name
    for run, look in zip(runs, _LOOKS, strict=False):
        if (cell := run.cell(name)) and cell.status == "ok":
            detail = joined(short(run.label), labels=map(str.upper, labels_of(run.result, [cell])))
            row = Row(title, detail, speed(speed_of(cell)), _ratio(runs[0], run, cell), bold=True)
            yield Bar(row, Fill(short(run.label, 22), *look), speed_of(cell), samples=decode(cell).samples)
            title = ""


def _entry(first: LabelledResult, run: LabelledResult, name: str) -> TableCell:
    cell = run.cell(name)
    if cell is None or cell.status != "ok":
        return TableCell(cell.status.replace("_", " ") if cell else "not in this run")
    return TableCell(figure(speed_of(cell)), _ratio(first, run, cell), labels_of(run.result, [cell]))


def _hardware(runs: Sequence[LabelledResult]) -> Table:
    columns = [
        hardware(run.result)
        | {f"{name} bandwidth": available(rate, format_rate) for name, rate in ceilings(run.result).items()}
        for run in runs
    ]
    rows = [[part, *(column[part] for column in columns)] for part in columns[0]]
    return Table(["Part", *(short(run.label) for run in runs)], rows, numeric=False)
