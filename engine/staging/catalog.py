"""The models on a set of staged drives, and where a range of a GGUF file lies on them."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic

from ntbench.common.sizes import round_up
from ntbench.engine.backends.memory import PAGE_BYTES
from ntbench.engine.gguf.tensor import Extent
from ntbench.engine.staging.manifest import Part, Staging
from ntbench.engine.staging.striping import Run, Striping
from ntbench.engine.staging.volume import DriveT_co, Volume


@dataclass(frozen=True)
class StagedModel(Generic[DriveT_co]):
    """The parts of one staging that were found, in order, and the drive of each."""

    parts: tuple[Part, ...]
    drives: tuple[DriveT_co, ...]

    @property
    def staging(self) -> Staging:
        return self.parts[0].staging

    @property
    def complete(self) -> bool:
        return len(self.parts) == len(self.staging.shares_bytes)

    def striping(self) -> Striping:
        return Striping(self.staging.shares_bytes, [part.start for part in self.parts])


def staged_models(volumes: Iterable[Volume[DriveT_co]]) -> list[StagedModel[DriveT_co]]:
    """Newest first."""
    found: dict[Staging, dict[int, tuple[Part, DriveT_co]]] = {}
    for volume in volumes:
        for part in volume.manifest.parts:
            found.setdefault(part.staging, {})[part.index] = (part, volume.drive)
    models = []
    for staging in sorted(found, key=lambda staging: staging.time_ns, reverse=True):
        parts, drives = zip(*(found[staging][index] for index in sorted(found[staging])), strict=True)
        models.append(StagedModel(parts, drives))
    return models


class Locator:
    """Turns extents into page-aligned reads of the drives."""

    def __init__(self, staging: Staging, striping: Striping) -> None:
        self._striping = striping
        self._tensors = sorted(
            (tensor.shard, tensor.offset, tensor.size_bytes, position)
            for tensor, position in staging.positions()
        )
        self._starts = [tensor[:2] for tensor in self._tensors]

    def locate(self, extent: Extent) -> tuple[Sequence[Run], int]:
        """The runs that hold the extent, and how many bytes they hold before its first."""
        index = bisect_right(self._starts, (extent.shard, extent.offset)) - 1
        shard, offset, size_bytes, position = self._tensors[index]
        within = extent.offset - offset
        if shard != extent.shard or not 0 <= within <= size_bytes - extent.size_bytes:
            raise ValueError(f"{extent} is not inside one tensor")
        lead_bytes = within % PAGE_BYTES
        pages_bytes = round_up(lead_bytes + extent.size_bytes, PAGE_BYTES)
        return list(self._striping.runs(position + within - lead_bytes, pages_bytes)), lead_bytes
