"""The part of the verdict that says what limits a machine, and what to buy."""

from collections.abc import Iterator

from ntbench.reports.analysis.cells import STAGE_NAMES, is_resident, reads_drive, speed_of
from ntbench.reports.analysis.labels import drive_labels
from ntbench.reports.analysis.projections import WORTH_BUYING, Projection, projections
from ntbench.reports.analysis.study import Study
from ntbench.reports.result import Cell, Result
from ntbench.reports.wording import figure, listed, percent, quoted, sentence, speed, times

# Below this share of the roofline, a pass spends most of its time on something else.
_NEAR_THE_LIMIT = 0.5
_CLOSE_BEHIND = 0.8
# A budget under this share of the machine's memory simulates a smaller machine.
_SMALL_BUDGET = 0.6
_SMALLEST_GAIN = percent(WORTH_BUYING - 1)


def bottleneck(study: Study) -> Iterator[str]:
    cell = study.best_plain
    if cell.roofline is None or cell.roofline_fraction is None:
        return
    stage, share = STAGE_NAMES[cell.roofline.bottleneck], percent(cell.roofline_fraction)
    yield f"{quoted(cell.name)} reaches {share} of the speed that {stage} bandwidth allows."
    for other, seconds in cell.roofline.stage_s.items():
        if other != cell.roofline.bottleneck and seconds > _CLOSE_BEHIND * cell.roofline.pass_s:
            yield f"The next bottleneck, {STAGE_NAMES[other]} bandwidth, is close behind."
    if cell.roofline_fraction < _NEAR_THE_LIMIT:
        yield "Most of its time goes elsewhere: to arithmetic, or to stages that wait for each other."


def what_to_buy(result: Result, study: Study) -> Iterator[str]:
    cell = study.best_plain
    options = projections(study, cell)
    if not options:
        return
    if options[0].ratio >= WORTH_BUYING:
        yield from _ranking(study, cell, options)
    else:
        yield f"No single upgrade of drive, PCIe or memory is projected to gain {_SMALLEST_GAIN}."
    if is_resident(cell) and cell.settings.backend == "cuda":
        yield "The model fits, so only a faster GPU would help."
    yield from _caveats(result, cell)


def _ranking(study: Study, cell: Cell, options: list[Projection]) -> Iterator[str]:
    first, *others = options
    twin = study.resident_twin(cell)
    if twin and study.is_limit(twin):
        yield "This model fits, and needs nothing."
        yield f"For a larger model split the same way, buy {first.part}: a projected {times(first.ratio)}."
    else:
        yield (
            f"Buy {first.part} ({first.amount}): {quoted(cell.name)} is projected to go from "
            f"{figure(speed_of(cell))} to {speed(first.tokens_per_s)}."
        )
    if gains := [option for option in others if option.ratio >= WORTH_BUYING]:
        yield f"Next: {listed(f'{option.part} ({times(option.ratio)})' for option in gains)}."
    if idle := [option.part for option in others if option not in gains]:
        yield sentence(f"{listed(idle)} would gain less than {_SMALLEST_GAIN}")


def _caveats(result: Result, cell: Cell) -> Iterator[str]:
    host, settings = result.host, cell.settings
    memories = {
        "VRAM": (settings.vram_bytes, host.gpu.vram_bytes if host.gpu else None),
        "RAM": (settings.ram_bytes, host.ram_bytes),
    }
    spare = [name for name, (used, held) in memories.items() if used and held and used < _SMALL_BUDGET * held]
    if spare:
        yield f"That is for a machine with only the budgeted memory: this one has {listed(spare)} to spare."
    if settings.backend == "cpu" and (cell.roofline_fraction or 1) < _NEAR_THE_LIMIT:
        yield "The cell is far below its roofline, so more or faster CPU cores may help as much."
    if reads_drive(cell) and (labels := drive_labels(result, cell.drives)):
        yield f"This advice depends on the bandwidth of the {listed(labels)}."
