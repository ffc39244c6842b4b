"""The check that no source and no placement changes a single token."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from ntbench.reports.result import Cell, TokenCheck

UNSTEADY = "Tokens changed between repeats"


def family(cell: Cell) -> Hashable:
    """Equal for cells that compute the same thing."""
    return cell.model.fingerprint, cell.settings.prompt_tokens, cell.skip, cell.settings.skip_method


def is_exact(cell: Cell) -> bool:
    """The CPU's share of an offload, and a tree's batch, round differently from a plain pass."""
    return cell.draft is None and cell.settings.offload == "stream"


def first_difference(ours: Sequence[int], theirs: Sequence[int]) -> int | None:
    """Counted from 1."""
    if ours == theirs:  # the usual case, asked of every cell after every repeat
        return None
    return next((place for place, (a, b) in enumerate(zip(ours, theirs, strict=False), 1) if a != b), None)


def check(cells: Sequence[Cell]) -> TokenCheck:
    families: dict[Hashable, list[Cell]] = defaultdict(list)
    for cell in cells:
        if cell.token_ids:
            families[family(cell)].append(cell)
    compared, ties = 0, []
    mismatches: dict[str, str] = {}  # one for each cell, so that a result has room for all
    for members in families.values():
        reference, *others = sorted(members, key=lambda cell: not is_exact(cell))
        compared += len(members) if others else 0
        for cell in others:
            if place := first_difference(cell.token_ids, reference.token_ids):
                found = f"“{cell.name}” differs from “{reference.name}” from token {place} on"
                if is_exact(cell):
                    mismatches[cell.name] = f"{found}."
                else:
                    ties.append(f"{found}; {'a tree' if cell.draft else 'the CPU'} rounds differently.")
    for cell in cells:
        if any(warning.startswith(UNSTEADY) for warning in cell.warnings):
            mismatches.setdefault(cell.name, f"“{cell.name}” gave other tokens from one repeat to the next.")
    return TokenCheck(compared=compared, mismatches=tuple(mismatches.values()), ties=tuple(ties))
