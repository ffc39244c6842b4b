"""The slots for all the experts of one size, and the reads that fill them."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate

from ntbench.common.errors import NtbenchError
from ntbench.engine.backends.memory import HostBuffer
from ntbench.engine.gguf.tensor import Extent
from ntbench.engine.models.ops import ExpertStacks
from ntbench.engine.sources.base import Read, room_for
from ntbench.engine.weights.experts.cache import ExpertCache
from ntbench.engine.weights.experts.counts import ExpertCounts


@dataclass(frozen=True)
class PoolPlan:
    """A VRAM slot is a copy of a RAM slot, padding and all, so an upload is one aligned block."""

    layers: tuple[ExpertStacks, ...]  # their experts have equal slices
    vram_slots: int = 0
    ram_slots: int = 0

    @property
    def experts(self) -> int:
        return len(self.layers) * self.layers[0].config.count

    @property
    def slot_bytes(self) -> int:
        return sum(map(room_for, self.layers[0].config.slice_bytes))


class Pool:
    """Its RAM slots start at `ram_offset` in the buffer that the sources read into."""

    def __init__(self, plan: PoolPlan, vram_address: int, memory: HostBuffer, ram_offset: int) -> None:
        config = plan.layers[0].config
        self.plan = plan
        self.cache = ExpertCache(plan.experts, plan.vram_slots, plan.ram_slots, config.used)
        self.first_keys = {layer: index * config.count for index, layer in enumerate(plan.layers)}
        self.slot_bytes = plan.slot_bytes
        self.vram_address = vram_address
        self.ram_address = memory.address + ram_offset
        self._ram_offset = ram_offset
        self._count = config.count
        self._rooms = list(accumulate(map(room_for, config.slice_bytes[:-1]), initial=0))

    def start_reads(
        self, start_read: Callable[[Extent, int], Read], key: int, slot: int, started: list[Read]
    ) -> None:
        """Add a read for each of an expert's slices to `started`."""
        layer, expert = divmod(key, self._count)
        start = self._ram_offset + slot * self.slot_bytes
        for extent, room in zip(self.plan.layers[layer].extents(expert), self._rooms, strict=True):
            started.append(start_read(extent, start + room))

    def finish_reads(self, slot: int, reads: Iterable[Read]) -> list[int]:
        """Wait for an expert's slices, and return their offsets within the slot."""
        start = self._ram_offset + slot * self.slot_bytes
        return [read.wait() - start for read in reads]

    def counts(self) -> ExpertCounts:
        tally, size = self.cache.tally(), self.slot_bytes
        padding = size - self.plan.layers[0].expert_bytes
        moved = (tally.reads * size, tally.uploads * size, tally.spills * size)
        return ExpertCounts(*tally[:4], *moved, (tally.reads + tally.uploads) * padding)


def abandon(reads: Iterable[Read]) -> None:
    """Wait out reads that nobody wants, so that their slots can be used again."""
    for read in reads:
        with suppress(NtbenchError):
            read.wait()
