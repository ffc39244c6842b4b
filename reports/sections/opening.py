"""The verdict, with everything that a reader must know before trusting it."""

from collections.abc import Iterator

from ntbench.reports.analysis.cells import STAGE_NAMES, compare_cells, speed_of
from ntbench.reports.analysis.labels import MEANINGS, MISMATCH, warnings_by_kind
from ntbench.reports.analysis.projections import WORTH_BUYING, projections
from ntbench.reports.analysis.study import Study
from ntbench.reports.document import Element, Item, Items, Paragraph, Tile, Tiles
from ntbench.reports.result import Cell
from ntbench.reports.sections.subject import ReportData
from ntbench.reports.verdict import findings, headline
from ntbench.reports.wording import capital, counted, figure, percent, quoted, ratio_text, sentence, times


def opening(subject: ReportData) -> Iterator[Element]:
    result = subject.result
    if mismatches := result.token_check.mismatches:
        text = " ".join([MEANINGS[MISMATCH], *mismatches])
        yield Items("notices", [Item(sentence(MISMATCH), text, tone="alarm")])
    yield Paragraph(headline(result), "lead")
    if subject.main:
        yield Tiles(list(_tiles(subject.main)))
    if cautions := list(_cautions(subject)):
        yield Items("notices", cautions)
    if found := findings(result):
        yield Items("findings", [Item(title, text) for title, text in found.items()])


def _tiles(study: Study) -> Iterator[Tile]:
    best, plain = study.best, study.best_plain
    yield Tile("Tokens per second", figure(speed_of(best)), quoted(best.name))
    advised = study.advised
    if advised and advised is not best:
        plain_gain = f"plain mmap: {_gain(study.baseline, best)}"
        yield Tile("Against advised mmap", _gain(advised, best), plain_gain)
    elif best is not study.baseline:
        yield Tile("Against the baseline", _gain(study.baseline, best), study.baseline_name)
    if plain.roofline and plain.roofline_fraction is not None:
        limit = f"set by {STAGE_NAMES[plain.roofline.bottleneck]} bandwidth"
        detail = limit if plain is best else f"{limit}, without a draft"
        yield Tile("Share of the roofline", percent(plain.roofline_fraction), detail)
    options = projections(study, plain)
    if options and options[0].ratio >= WORTH_BUYING:
        part = capital(options[0].part.removeprefix("a "))
        yield Tile("Best upgrade", part, f"projected {times(options[0].ratio)}")


def _gain(before: Cell, after: Cell) -> str:
    return ratio_text(compare_cells(before, after), doubt="", tie="no different")


def _cautions(subject: ReportData) -> Iterator[Item]:
    result = subject.result
    for label in subject.labels():
        if label != MISMATCH:
            yield Item(sentence(label), MEANINGS[label], tone="caution")
    for warning in result.warnings:
        yield Item("Warning.", warning, tone="caution")
    troubles = {kind: len(found) for kind, found in warnings_by_kind(result).items()}
    if failed := sum(cell.status == "failed" for cell in result.cells):
        troubles = {"Failure": failed} | troubles
    if troubles:
        tally = " ".join(f"{kind} in {counted(count, 'cell')}." for kind, count in troubles.items())
        yield Item("Read with care.", f"{tally} The details are under Speed.", tone="caution")
    for note in result.notes:
        yield Item("Note.", note)
