"""Splits a speed-up into steps between measured cells. The steps' ratios multiply to the total."""

from dataclasses import dataclass
from itertools import pairwise

from ntbench.reports.analysis.cells import (
    Difference,
    changes,
    compare_cells,
    reads_drive,
    setting_in_words,
    speed_of,
)
from ntbench.reports.analysis.study import Study, fastest_of
from ntbench.reports.result import Cell
from ntbench.reports.stats import Comparison
from ntbench.reports.wording import listed

_Cost = tuple[int, ...]


@dataclass(frozen=True)
class WaterfallStep:
    before: Cell
    after: Cell
    changes: tuple[Difference, ...]
    comparison: Comparison

    @property
    def attributed(self) -> bool:
        return len(self.changes) == 1

    @property
    def cause(self) -> str:
        names = listed(change.value for change in self.changes)
        return names if self.attributed else f"{names} at once"

    @property
    def setting(self) -> str:
        return ", ".join(setting_in_words(self.after, change) for change in self.changes)


@dataclass(frozen=True)
class Waterfall:
    study: Study
    steps: tuple[WaterfallStep, ...]

    @property
    def cells(self) -> list[Cell]:
        return [self.steps[0].before, *(step.after for step in self.steps)]

    @property
    def total(self) -> Comparison:
        return compare_cells(self.steps[0].before, self.steps[-1].after)


def waterfalls(study: Study) -> list[Waterfall]:
    """To the fastest cell, the fastest with no skip, and the fastest with the same output, each once."""
    found: list[Waterfall] = []
    unskipped = fastest_of(cell for cell in study.contenders if not cell.skip) or study.best
    for target in (study.fastest, unskipped, study.best):
        shown = any(cell is target for earlier in found for cell in earlier.cells)
        if not shown and (fall := waterfall(study, target)):
            found.append(fall)
    return found


def waterfall(study: Study, target: Cell) -> Waterfall | None:
    if not changes(study.baseline, target):
        return None
    path = _through_advised_mmap(study, _cheapest_path(study, target))
    return Waterfall(study, tuple(_step(before, after) for before, after in pairwise(path)))


def side_steps(study: Study, shown: list[Cell]) -> list[WaterfallStep]:
    """For each cell in no waterfall, the single change that leads to it from nearer the baseline."""
    by_distance = sorted(study.cells, key=lambda cell: len(changes(study.baseline, cell)))
    steps = []
    for index, cell in enumerate(by_distance):
        if any(cell is other for other in shown):
            continue
        parents = [
            other
            for other in (*by_distance[:index], *shown)
            if len(changes(other, cell)) == 1 and (reads_drive(other) or not reads_drive(cell))
        ]
        if parents:
            steps.append(max((_step(parent, cell) for parent in parents), key=_directness))
    return steps


def _directness(step: WaterfallStep) -> tuple[int, float]:
    """Prefer the last `Difference`. Tiering starts from the fastest cell, to exclude an I/O path's gain."""
    [change] = step.changes
    return list(Difference).index(change), speed_of(step.before) if change is Difference.TIERS else 0


def _step(before: Cell, after: Cell) -> WaterfallStep:
    return WaterfallStep(before, after, tuple(changes(before, after)), compare_cells(before, after))


def _cheapest_path(study: Study, target: Cell) -> list[Cell]:
    """Dijkstra's search, among cells that differ from the baseline only in I/O or where the target does."""
    allowed = {Difference.SOURCE, Difference.DRIVE, *changes(study.baseline, target)}
    waiting = {cell.name: cell for cell in study.cells if allowed >= set(changes(study.baseline, cell))}
    reached: dict[str, tuple[_Cost, list[Cell]]] = {study.baseline.name: ((0, 0, 0, 0), [study.baseline])}
    while True:
        name = min(reached, key=lambda name: reached[name][0])
        cost, path = reached.pop(name)
        if waiting.pop(name) is target:
            return path
        for after in waiting.values():
            if step := _step_cost(study.baseline, path[-1], after):
                total = tuple(map(sum, zip(cost, step, strict=True)))
                if after.name not in reached or total < reached[after.name][0]:
                    reached[after.name] = total, [*path, after]


def _step_cost(baseline: Cell, before: Cell, after: Cell) -> _Cost | None:
    """Penalties, worst first: several changes at once, no I/O step, an extra step, steps out of order."""
    made = changes(before, after)
    # Leaving the drive and coming back by another path would count that path's gain as tiering.
    if not made or (reads_drive(after) and not reads_drive(before) and before is not baseline):
        return None
    passed_over = reads_drive(before) and not reads_drive(after) and before.source.startswith("mmap")
    lateness = sum(2 ** list(Difference).index(change) for change in changes(baseline, after))
    return len(made) if len(made) > 1 else 0, passed_over, 1, lateness


def _through_advised_mmap(study: Study, path: list[Cell]) -> list[Cell]:
    """Insert the mmap-advised cell, so that another I/O path is not credited with the gain of madvise."""
    for index, (before, after) in enumerate(pairwise(path), start=1):
        for cell in study.cells:
            between = changes(before, cell) == [Difference.SOURCE] == changes(cell, after)
            if before.source == "mmap" and cell.source == "mmap-advised" and between:
                return [*path[:index], cell, *path[index:]]
    return path
