"""Where a model's experts came from."""

from operator import add, sub
from typing import NamedTuple


class ExpertCounts(NamedTuple):
    """Running totals. Take one from another with `since`."""

    # A token's use of an expert counts once, in the fastest tier that had it.
    vram_hits: int = 0
    ram_hits: int = 0
    drive_reads: int = 0
    on_cpu: int = 0  # of the VRAM misses, those that the CPU computed beside a GPU
    read_bytes: int = 0  # from the drive, for passes
    uploaded_bytes: int = 0
    spilled_bytes: int = 0  # copied from VRAM back to RAM
    wasted_bytes: int = 0  # of those read and uploaded, the padding to whole pages

    @property
    def asked(self) -> int:
        return self.vram_hits + self.ram_hits + self.drive_reads

    def shares(self) -> dict[str, float] | None:
        """The three tiers' shares of the experts that were asked for. None if there were none."""
        tiers = ("vram_hits", "ram_hits", "drive_reads")
        return {tier: getattr(self, tier) / self.asked for tier in tiers} if self.asked else None

    def plus(self, other: "ExpertCounts") -> "ExpertCounts":
        return ExpertCounts(*map(add, self, other))

    def since(self, earlier: "ExpertCounts") -> "ExpertCounts":
        return ExpertCounts(*map(sub, self, earlier))
