"""The one forward pass. It serves decoding, prefill, scoring and tree verification on every back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from ntbench.engine.backends.base import AttentionConfig, Batch, Floats, Workload
from ntbench.engine.backends.device import DeviceBackend
from ntbench.engine.gguf.tensor import Tensor
from ntbench.engine.models.layers.base import Caches
from ntbench.engine.models.model import Model
from ntbench.engine.models.ops import ExpertStacks, Ops, RmsNorm, Spare, Sublayer

Observer = Callable[[Sublayer, Floats], None]
"""Called with each sublayer and the residual stream after it."""


@dataclass(frozen=True, eq=False)
class KvCache:
    layers: Caches  # the back end's own caches and states
    attended: list[Any]  # those of them that have rows


@dataclass(frozen=True)
class Transformer:
    """A loaded model. It holds nothing of any text: that is in the KV cache that the caller passes."""

    model: Model
    sublayers: tuple[Sublayer, ...]  # those that are loaded
    workload: Workload
    ops: Ops
    rows_of: Callable[[Tensor, Sequence[int]], Floats]  # of the embedding or the table

    def embed(self, tokens: Sequence[int], before: Sequence[int] = ()) -> Floats:
        """A row for each token: its residual stream, and then its rows of the model's table.

        `before` is the text up to the tokens, which only an n-gram table looks at.
        """
        config, table = self.model.config, self.model.table
        hidden = self.rows_of(self.model.embedding, tokens)
        if (scale := config.embedding_scale / config.residual_scale) != 1:
            hidden *= np.float32(scale)
        parts = [hidden] * (config.residual_width // config.hidden)
        if table:
            rows = table.ngrams.rows_of(tokens, before).ravel().tolist() if table.ngrams else tokens
            parts.append(self.rows_of(table.tensor, rows).reshape(len(tokens), -1) * np.float32(table.scale))
        return np.hstack(parts) if len(parts) > 1 else hidden

    def new_cache(self) -> KvCache:
        backend, layers, attended = self.ops.backend, {}, []
        for key, config in self.model.caches(self.sublayers, self.workload.quantized_kv).items():
            if isinstance(config, AttentionConfig):
                layers[key] = backend.new_cache(config)
                attended.append(layers[key])
            else:
                layers[key] = backend.new_state(config.state_bytes)
        return KvCache(layers, attended)

    def move_cache_rows(self, cache: KvCache, rows: Sequence[int], to: int) -> None:
        self.ops.backend.move_cache_rows(cache.attended, rows, to)

    def forward(
        self,
        hidden: Floats,
        batch: Batch,
        cache: KvCache,
        outputs: int = 1,
        sublayers: Sequence[Sublayer] | None = None,
        observe: Observer | None = None,
        shortlist: bool = False,
    ) -> Floats:
        """Run embedded tokens, and return the logits of the last `outputs`. `sublayers` runs only those.

        With `shortlist`, a GPU gives two short rows for each output: logits, and their tokens.
        They have the largest logit, and nearly all that come close to it.
        """
        if not 1 <= outputs <= min(len(hidden), self.workload.batch):
            raise ValueError(f"{len(hidden)} tokens cannot give {outputs} outputs")
        model, ops, backend = self.model, self.ops, self.ops.backend
        config = model.config
        to_run = self.sublayers if sublayers is None else tuple(sublayers)
        stream, looked_up = hidden[:, : config.residual_width], hidden[:, config.residual_width :]
        shorten = backend.shortlist if shortlist and isinstance(backend, DeviceBackend) else None

        def operations(x: Any) -> Any:
            for sublayer in to_run:
                model.module(sublayer).forward(ops, x, cache.layers)
                if observe:
                    observe(sublayer, backend.download(x))
            if config.streams:  # the last sublayer has mixed them
                operand = backend.operand(backend.spare(Spare.MIXED, config.hidden), outputs)
            else:
                operand = ops.rms_norm(x, RmsNorm(model.output_norm, config.stream_epsilon), outputs)
            logits = ops.linear(operand, model.output)
            return shorten(logits) if shorten else logits

        def launch(replay: bool) -> Any:
            x = backend.begin(stream, batch)
            if looked_up.size:
                backend.fill(backend.spare(Spare.LOOKED_UP, looked_up.shape[1]), looked_up)
            # A recorded pass has the cache's addresses built in.
            key = (cache, None if sublayers is None else to_run, outputs, bool(shorten))
            return backend.replay(key, partial(operations, x)) if replay else operations(x)

        with ops.weights.one_pass(to_run, len(hidden)) as resident:
            may_replay = resident and not observe
            if ops.experts:
                layers = self._expert_layers if sublayers is None else model.expert_layers(to_run)
                result = ops.experts.run_pass(launch, layers, len(hidden), may_replay)
            else:
                result = backend.download(launch(may_replay))
        result = result.reshape(outputs, 2, -1) if shorten else result
        logits = result[:, 0] if shorten else result
        if config.logit_divisor != 1:
            logits /= np.float32(config.logit_divisor)
        if config.logit_cap:
            logits /= np.float32(config.logit_cap)
            np.tanh(logits, out=logits)
            logits *= np.float32(config.logit_cap)
        return result

    @cached_property
    def _expert_layers(self) -> tuple[ExpertStacks, ...]:
        return self.model.expert_layers(self.sublayers)
