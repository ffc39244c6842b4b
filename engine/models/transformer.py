"""The one forward pass. It serves decoding, prefill, scoring and tree verification on every back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from ntbench.engine.backends.base import Batch, Floats, Workload
from ntbench.engine.models.model import Model
from ntbench.engine.models.ops import ExpertStacks, Ops, RmsNorm, Sublayer

Observer = Callable[[Sublayer, Floats], None]
"""Called with each sublayer and the residual stream after it."""


@dataclass(frozen=True, eq=False)
class KvCache:
    layers: dict[Sublayer, Any]  # the back end's own caches


@dataclass(frozen=True)
class Transformer:
    """A loaded model. It holds nothing of any text: that is in the KV cache that the caller passes."""

    model: Model
    sublayers: tuple[Sublayer, ...]  # those that are loaded
    workload: Workload
    ops: Ops
    embed: Callable[[Sequence[int]], Floats]

    def new_cache(self) -> KvCache:
        configs = {sublayer: self.model.module(sublayer).cache_config for sublayer in self.sublayers}
        return KvCache({key: self.ops.backend.new_cache(config) for key, config in configs.items() if config})

    def move_cache_rows(self, cache: KvCache, rows: Sequence[int], to: int) -> None:
        self.ops.backend.move_cache_rows(list(cache.layers.values()), rows, to)

    def forward(
        self,
        hidden: Floats,
        batch: Batch,
        cache: KvCache,
        outputs: int = 1,
        sublayers: Sequence[Sublayer] | None = None,
        observe: Observer | None = None,
    ) -> Floats:
        """Run embedded tokens, and return the logits of the last `outputs`. `sublayers` runs only those."""
        if not 1 <= outputs <= min(len(hidden), self.workload.batch):
            raise ValueError(f"{len(hidden)} tokens cannot give {outputs} outputs")
        model, ops, backend = self.model, self.ops, self.ops.backend
        config = model.config
        to_run = self.sublayers if sublayers is None else tuple(sublayers)
        if (input_scale := config.embedding_scale / config.residual_scale) != 1:
            hidden = hidden * np.float32(input_scale)

        def operations(x: Any) -> Any:
            for sublayer in to_run:
                model.module(sublayer).forward(ops, x, cache.layers.get(sublayer))
                if observe:
                    observe(sublayer, backend.download(x))
            norm = RmsNorm(model.output_norm, config.stream_epsilon)
            return ops.linear(ops.rms_norm(x, norm, outputs), model.output)

        def launch(replay: bool) -> Any:
            x = backend.begin(hidden, batch)
            # A recorded pass has the cache's addresses built in.
            key = (cache, None if sublayers is None else to_run, outputs)
            return backend.replay(key, partial(operations, x)) if replay else operations(x)

        with ops.weights.one_pass(to_run, len(hidden)) as resident:
            may_replay = resident and not observe
            if ops.experts:
                layers = self._expert_layers if sublayers is None else model.expert_layers(to_run)
                logits = ops.experts.run_pass(launch, layers, len(hidden), may_replay)
            else:
                logits = backend.download(launch(may_replay))
        if config.logit_divisor != 1:
            logits /= np.float32(config.logit_divisor)
        return logits

    @cached_property
    def _expert_layers(self) -> tuple[ExpertStacks, ...]:
        return self.model.expert_layers(self.sublayers)
