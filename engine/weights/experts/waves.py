"""Brings a layer's chosen experts to the processor, one wave while it multiplies by the last.

This serves any number of tokens and a cache of any size, but the host waits for each layer's router.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ntbench.engine.backends.base import Backend, Indices
from ntbench.engine.backends.device import Device, Event
from ntbench.engine.models.ops import ExpertStacks
from ntbench.engine.weights.experts.cache import NONE
from ntbench.engine.weights.experts.pool import Pool
from ntbench.engine.weights.experts.reader import ExpertReader
from ntbench.engine.weights.timeline import Timeline


@dataclass
class _Wave:
    experts: Indices
    keys: Indices
    placements: NDArray[np.void]
    reads: int


class Waves:
    def __init__(
        self,
        backend: Backend[Any, Any, Any, Any],
        device: Device | None,
        reader: ExpertReader,
        timeline: Timeline,
    ) -> None:
        self._backend = backend
        self._device = device
        self._reader = reader
        self._timeline = timeline

    def add(self, x: Any, layer: ExpertStacks, pool: Pool) -> None:
        uses = self._backend.expert_uses()  # this waits, so no earlier layer is still using a slot
        tokens = int(uses.sum()) // layer.config.used
        wanted = np.flatnonzero(uses).astype(np.int32)
        # A wave may take any slot that the one before it does not hold: those of the one before that, too.
        uploaded: Event | None = None
        multiplied: deque[Event] = deque(maxlen=2)
        waiting: _Wave | None = None
        for first in range(0, len(wanted), pool.cache.wave):
            experts = wanted[first : first + pool.cache.wave]
            keys = experts + np.int32(pool.first_keys[layer])
            placements = pool.cache.place(keys, uses[experts], tokens)
            missing = np.flatnonzero(placements["reads"])
            if len(missing):
                if uploaded:
                    uploaded.wait()
                slots = placements["ram_slot"][missing]
                self._reader.start(pool, zip(keys[missing].tolist(), slots.tolist(), strict=True))
            if waiting:
                uploaded = self._multiply(x, pool, waiting, multiplied) or uploaded
            waiting = _Wave(experts, keys, placements, len(missing))
        assert waiting
        self._multiply(x, pool, waiting, multiplied)
        pool.cache.end_layer(pool.first_keys[layer], layer.config.count)

    def _multiply(self, x: Any, pool: Pool, wave: _Wave, multiplied: deque[Event]) -> Event | None:
        """Returns the end of the wave's uploads, if it has any."""
        device, uploaded = self._device, None
        self._timeline.pause_compute()
        self._reader.finish(wave.reads)
        if device and len(misses := wave.placements[wave.placements["ram_slot"] != NONE]):
            if len(multiplied) == multiplied.maxlen:
                device.wait_event("upload", multiplied[0])
            uploaded = self._upload(device, pool, misses)
            device.wait_event("compute", uploaded)
        self._timeline.resume_compute("experts")
        start, field = (pool.vram_address, "vram_slot") if device else (pool.ram_address, "ram_slot")
        slots = start + wave.placements[field].astype(np.int64) * pool.slot_bytes
        slices = slots[:, None] + pool.cache.offsets[wave.keys]
        self._backend.add_experts(x, wave.experts, slices.astype(np.uint64))
        if device:
            multiplied.append(device.record_event("compute"))
        return uploaded

    def _upload(self, device: Device, pool: Pool, misses: NDArray[np.void]) -> Event:
        began = self._timeline.stamp("upload") if self._timeline.recording else None
        size_bytes = pool.slot_bytes
        for vram_slot, ram_slot, spill_slot, _ in misses.tolist():
            target = pool.vram_address + vram_slot * size_bytes
            if spill_slot != NONE:
                device.download(pool.ram_address + spill_slot * size_bytes, target, size_bytes)
            device.upload(target, pool.ram_address + ram_slot * size_bytes, size_bytes)
        if began:
            self._timeline.add("upload", "experts", began, self._timeline.stamp("upload"))
        return device.record_event("upload")
