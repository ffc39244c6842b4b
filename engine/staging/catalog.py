"""The models on a set of staged drives, and where a range of a GGUF file lies on them."""

import os
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf
from pathlib import Path
from typing import Generic

from ntbench.common.errors import InputError
from ntbench.common.sizes import round_up
from ntbench.engine.backends.memory import PAGE_BYTES
from ntbench.engine.gguf.tensor import Extent
from ntbench.engine.models import open_model
from ntbench.engine.staging.manifest import StagedPart, Staging
from ntbench.engine.staging.striping import DriveRange, Striping
from ntbench.engine.staging.volume import ReaderT_co, StagedVolume

_SHORTEST_FINGERPRINT = 6


@dataclass(frozen=True)
class StagedModel(Generic[ReaderT_co]):
    """The parts of one staged copy that were found, in stripe order, and the drive that holds each."""

    parts: tuple[StagedPart, ...]
    drives: tuple[ReaderT_co, ...]

    @property
    def staging(self) -> Staging:
        return self.parts[0].staging

    @property
    def complete(self) -> bool:
        return len(self.parts) == len(self.staging.shares_bytes)

    @property
    def location(self) -> str:
        names = ", ".join(drive.name for drive in self.drives)
        count = f"{len(self.drives)} of {len(self.staging.shares_bytes)} drives"
        return names if self.complete else f"{names} (incomplete: {count})"

    @cached_property
    def striping(self) -> Striping:
        return Striping(self.staging.shares_bytes, [part.start for part in self.parts])

    @cached_property
    def _tensors(self) -> list[tuple[int, int, int, int]]:
        positions = self.staging.positions()
        return sorted((tensor.shard, tensor.offset, tensor.size_bytes, start) for tensor, start in positions)

    def locate(self, extent: Extent) -> tuple[list[DriveRange], int]:
        """The whole pages of the drives that hold the extent, and its offset in the first page."""
        index = bisect_right(self._tensors, (extent.shard, extent.offset, inf)) - 1
        shard, offset, size_bytes, position = self._tensors[index]
        within = extent.offset - offset
        if shard != extent.shard or not 0 <= within <= size_bytes - extent.size_bytes:
            raise ValueError(f"{extent} is not inside one tensor")
        lead_bytes = within % PAGE_BYTES
        pages_bytes = round_up(lead_bytes + extent.size_bytes, PAGE_BYTES)
        return list(self.striping.ranges(position + within - lead_bytes, pages_bytes)), lead_bytes


def staged_models(volumes: Iterable[StagedVolume[ReaderT_co]]) -> list[StagedModel[ReaderT_co]]:
    """Group the parts on these volumes into models, newest first."""
    found: dict[Staging, dict[int, tuple[StagedPart, ReaderT_co]]] = {}
    for volume in volumes:
        for part in volume.manifest.parts:
            found.setdefault(part.staging, {})[part.index] = (part, volume.drive)
    models = []
    for staging in sorted(found, key=lambda staging: staging.time_ns, reverse=True):
        parts, drives = zip(*(found[staging][index] for index in sorted(found[staging])), strict=True)
        models.append(StagedModel(parts, drives))
    return models


def choose_staging(stagings: Sequence[Staging], wanted: str) -> Staging:
    """The one model that `wanted` names: by its file, its name or the start of its fingerprint."""
    if os.path.exists(wanted):  # noqa: PTH110
        fingerprint = open_model(Path(wanted)).fingerprint
        matches = [staging for staging in stagings if staging.fingerprint == fingerprint]
    else:
        text = wanted.strip().casefold()
        matches = [
            staging
            for staging in stagings
            if text in (staging.name.casefold(), f"{staging.name} {staging.quantization}".casefold())
            or (len(text) >= _SHORTEST_FINGERPRINT and staging.fingerprint.startswith(text))
        ]
    if len({staging.fingerprint for staging in matches}) == 1:
        return matches[0]
    titles = "".join(f"\n  {staging.title}" for staging in matches or stagings)
    raise InputError(
        f"{wanted!r} names {'several' if matches else 'none'} of the models there. Nothing was changed.",
        f"Name one by its fingerprint:{titles}" if titles else "Nothing is staged there.",
    )
