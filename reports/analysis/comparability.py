"""Matches the cells of several results, and says where their figures cannot be compared."""

from collections.abc import Iterator
from dataclasses import dataclass

from ntbench.reports.analysis.cells import Difference, changes, is_cached, reads_drive, setting_in_words
from ntbench.reports.analysis.labels import CACHED, EMULATED, MISMATCH, labels_of
from ntbench.reports.result import Cell, Result
from ntbench.reports.wording import short

# These may differ, since they are the hardware being compared.
_HARDWARE = (Difference.DRIVE, Difference.THREADS)


@dataclass(frozen=True)
class LabelledResult:
    label: str
    result: Result

    def cell(self, name: str) -> Cell | None:
        return next((cell for cell in self.result.cells if cell.name == name), None)


def obstacles(first: LabelledResult, other: LabelledResult, one: Cell, two: Cell) -> list[str]:
    """What besides the hardware could explain a gap between these two cells."""
    found = [_difference(one, two, change) for change in changes(one, two) if change not in _HARDWARE]
    if reads_drive(one) != reads_drive(two) and one.source != two.source:
        found.append(_difference(one, two, Difference.SOURCE))
    if is_cached(one) or is_cached(two):
        found.append(CACHED)
    labels = labels_of(first.result, [one]) + labels_of(other.result, [two])
    return found + [label for label in (EMULATED, MISMATCH) if label in labels]


def _difference(one: Cell, two: Cell, change: Difference) -> str:
    first, second = (setting_in_words(cell, change) for cell in (one, two))
    if first == second:
        return "another model file" if change is Difference.MODEL else f"other settings for {change.value}"
    return f"{change.value} ({second}, not {first})"


def cautions(first: LabelledResult, other: LabelledResult) -> Iterator[str]:
    """What differs between two whole runs, besides the hardware."""
    one, two = first.result, other.result
    if one.ntbench_version != two.ntbench_version:
        versions = f"{short(two.ntbench_version)}, not {short(one.ntbench_version)}"
        yield f"It ran another version of ntbench ({versions})."
    if one.profile.name != two.profile.name:
        yield f"It ran another profile ({short(two.profile.name)}, not {short(one.profile.name)})."
    elif one.profile.text != two.profile.text:
        yield "Its profile has the same name but other contents."
    if (one.host.os, one.host.kernel) != (two.host.os, two.host.kernel):
        yield "It ran on another operating system or kernel, which matters most to mmap."
