"""Experts that all fit the processor's own memory."""

from collections.abc import Mapping, Sequence
from typing import Any

from ntbench.engine.backends.base import Backend, Floats
from ntbench.engine.models.ops import ExpertStacks, Launch
from ntbench.engine.weights.experts.counts import ExpertCounts


class ResidentExperts:
    def __init__(
        self,
        backend: Backend[Any, Any, Any, Any],
        addresses: Mapping[ExpertStacks, Sequence[int]],
        on_gpu: bool,
    ) -> None:
        self._backend = backend
        self._addresses = addresses
        self._on_gpu = on_gpu
        self._asked = 0

    def run_pass(
        self, launch: Launch, layers: Sequence[ExpertStacks], tokens: int, may_replay: bool
    ) -> Floats:
        self._asked += tokens * sum(layer.config.used for layer in layers)
        return self._backend.download(launch(may_replay and tokens == 1))

    def add(self, x: Any, layer: ExpertStacks) -> None:
        self._backend.add_resident_experts(x, self._addresses[layer])

    def counts(self) -> ExpertCounts:
        return ExpertCounts(vram_hits=self._asked) if self._on_gpu else ExpertCounts(ram_hits=self._asked)
