"""Runs every kind of pass on a back end that computes nothing, to learn which kernels a model needs."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from ntbench.engine.backends.base import Batch, Floats, WeightRows, Workload
from ntbench.engine.backends.device import DeviceBackend
from ntbench.engine.backends.mailbox import Mailbox
from ntbench.engine.gguf.tensor import Tensor
from ntbench.engine.models.model import Model
from ntbench.engine.models.ops import ExpertStacks, Launch, Ops, Sublayer
from ntbench.engine.models.transformer import Transformer


@dataclass(frozen=True)
class _Supply:
    """Stands in for the weights and the experts, and takes each path that some placement of them would."""

    backend: DeviceBackend[Any, Any, Any, Any]

    @contextmanager
    def one_pass(self, sublayers: tuple[Sublayer, ...], tokens: int) -> Iterator[bool]:
        yield False

    def matmul(self, operand: Any, tensors: Sequence[Tensor], out: Any, *, add: bool) -> None:
        weights = [WeightRows(0, tensor.format, tensor.rows, tensor.columns, 0) for tensor in tensors]
        self.backend.matmul(operand, weights, out, add)
        self.backend.download_operand(operand)  # for the CPU's share

    def run_pass(
        self, launch: Launch, layers: Sequence[ExpertStacks], tokens: int, may_replay: bool
    ) -> Floats:
        return self.backend.download(launch(False))

    def add(self, x: Any, layer: ExpertStacks) -> None:
        self.backend.add_served_experts(x, Mailbox(0, 0, 0, 0, 0))
        self.backend.add_resident_experts(x, (0, 0, 0))
        self.backend.expert_uses()
        self.backend.add_experts(x, np.zeros(1, np.int32), np.zeros((1, 3), np.uint64))


@dataclass(frozen=True)
class ModelRehearsal:
    model: Model
    sublayers: tuple[Sublayer, ...]
    workload: Workload

    def run(self, backend: DeviceBackend[Any, Any, Any, Any], launched: Sequence[Hashable]) -> None:
        model, workload, supply = self.model, self.workload, _Supply(backend)

        def rows_of(tensor: Tensor, rows: Sequence[int]) -> Floats:
            return np.zeros((len(rows), tensor.columns), np.float32)

        ops = Ops(backend, supply, model.vectors(self.sublayers), lambda _: np.zeros(0, np.float32), supply)
        transformer = Transformer(model, self.sublayers, workload, ops, rows_of)
        cache, width = transformer.new_cache(), transformer.embed([0]).shape[1]

        def launches(tokens: int, sublayers: Sequence[Sublayer]) -> list[frozenset[Hashable]]:
            """Each sublayer's, in one pass."""
            hidden, ends = np.broadcast_to(np.float32(0), (tokens, width)), [len(launched)]
            batch, outputs = Batch(np.arange(tokens, dtype=np.int32), 0), min(tokens, workload.batch)
            transformer.forward(
                hidden, batch, cache, outputs, sublayers, lambda *_: ends.append(len(launched))
            )
            return [frozenset(launched[start:end]) for start, end in pairwise(ends)]

        # Kernels are chosen by the power of two that a token count rounds up to.
        most = workload.most_tokens
        counts = [min(2**power, most) for power in range((most - 1).bit_length() + 1)]
        # Sublayers that launch the same for one token and for two are alike, so one of them is enough.
        kinds = zip(*(launches(tokens, self.sublayers) for tokens in counts[:2]), strict=True)
        distinct = sorted(dict(zip(kinds, self.sublayers, strict=True)).values())
        for tokens in counts[2:]:
            launches(tokens, distinct)
        transformer.move_cache_rows(cache, [1], 0)
        row = np.zeros((1, workload.hidden), np.float32)
        backend.shortlist(backend.begin(row, Batch(np.zeros(1, np.int32), 0)))
