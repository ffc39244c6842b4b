"""The one forward pass. It serves decoding, prompts, scoring and tree verification on every back end."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ntbench.common.errors import InputError
from ntbench.engine.backends.base import AttentionState, Backend, Batch, Floats, Product, Workload
from ntbench.engine.gguf.tensor import Tensor
from ntbench.engine.models.model import Layer, Sublayer
from ntbench.engine.weights.dense import Weights
from ntbench.engine.weights.lookup import Lookup

Observer = Callable[[Sublayer, Floats], None]
"""Called with each sublayer and the residual stream after it."""


class Transformer:
    """A model with its KV cache. `length` rows of the cache are in use."""

    def __init__(
        self, ops: Backend[Any, Any, Any, Any], weights: Weights, lookup: Lookup, workload: Workload
    ) -> None:
        self.model = weights.model
        self.sublayers = weights.sublayers
        self.context = workload.context
        self.batch = workload.batch
        self.length = 0
        self._ops = ops
        self._weights = weights
        self._lookup = lookup
        self._output_norm = self._vector(self.model.output_norm)
        self._norms = {}
        self._states = {}
        self._output_biases = {}
        for sublayer in self.sublayers:
            layer = self.model.layers[sublayer.layer]
            if sublayer.kind == "attention":
                self._states[sublayer] = self._attention_state(layer)
                if layer.output_bias:
                    self._output_biases[sublayer] = self._vector(layer.output_bias)
            self._norms[sublayer] = self._vector(
                layer.attention_norm if sublayer.kind == "attention" else layer.ffn_norm
            )

    def embed(self, tokens: Sequence[int]) -> Floats:
        return self._lookup.embed(tokens)

    def feed(self, tokens: Sequence[int]) -> Floats:
        """Append any number of tokens, a batch at a time, and return the logits after the last."""
        self._check_room(len(tokens))
        for first in range(0, len(tokens), self.batch):
            logits = self.forward(self.embed(tokens[first : first + self.batch]))
        return np.asarray(logits[-1])

    def forward(
        self,
        hidden: Floats,
        *,
        positions: Sequence[int] | None = None,
        mask: NDArray[np.bool_] | None = None,
        outputs: int = 1,
        sublayers: Sequence[Sublayer] | None = None,
        observe: Observer | None = None,
    ) -> Floats:
        """Append up to `batch` embedded tokens to the cache, and return the last `outputs` rows of logits.

        `Batch` explains the mask. `sublayers` runs only some of the loaded sublayers; the others' cache rows
        are then undefined, and must be dropped with `keep` before those sublayers run again.
        """
        count = len(hidden)
        if not 1 <= outputs <= count <= self.batch:
            raise ValueError(f"{count} tokens and {outputs} outputs do not fit a batch of {self.batch}")
        self._check_room(count)
        ops = self._ops
        to_run = self.sublayers if sublayers is None else tuple(sublayers)
        places = range(self.length, self.length + count) if positions is None else positions
        x = ops.begin(hidden, Batch(np.asarray(places, np.int32), self.length, mask))

        def operations() -> Any:
            for sublayer in to_run:
                step = self._attend if sublayer.kind == "attention" else self._feed_forward
                step(sublayer, self.model.layers[sublayer.layer], x)
                if observe:
                    observe(sublayer, ops.download(x))
            return self._project("logits", ops.rms_norm(x, self._output_norm, outputs), self.model.output)

        with self._weights.one_pass(to_run, count) as replayable:
            key = (None if sublayers is None else to_run, outputs)
            logits = ops.download(ops.replay(key, operations) if replayable and not observe else operations())
        self.length += count
        return logits

    def keep(self, length: int, rows: Sequence[int] = ()) -> None:
        """Cut the cache back to its first `length` rows, followed by the later, ascending `rows`."""
        if list(rows) != list(range(length, length + len(rows))):
            self._ops.move_cache_rows([state.cache for state in self._states.values()], rows, length)
        self.length = length + len(rows)

    def _attend(self, sublayer: Sublayer, layer: Layer, x: Any) -> None:
        normed = self._ops.rms_norm(x, self._norms[sublayer])
        qkv = self._project("qkv", normed, layer.query, layer.key, layer.value)
        self._weights.multiply(self._ops.attention(qkv, self._states[sublayer]), (layer.output,), x, add=True)
        if layer.output_bias:
            self._ops.add_bias(x, self._output_biases[sublayer])

    def _feed_forward(self, sublayer: Sublayer, layer: Layer, x: Any) -> None:
        normed = self._ops.rms_norm(x, self._norms[sublayer])
        gate_up = self._project("gate_up", normed, layer.gate, layer.up)
        self._weights.multiply(self._ops.swiglu(gate_up), (layer.down,), x, add=True)

    def _project(self, kind: Product, operand: Any, *tensors: Tensor) -> Any:
        out = self._ops.product(kind, operand)
        self._weights.multiply(operand, tensors, out, add=False)
        return out

    def _vector(self, *tensors: Tensor) -> Any:
        return self._ops.vector(self._lookup.vectors(tensors))

    def _attention_state(self, layer: Layer) -> AttentionState[Any, Any]:
        bias = self._vector(*layer.qkv_biases) if layer.qkv_biases else None
        norms = (self._vector(layer.qk_norms[0]), self._vector(layer.qk_norms[1])) if layer.qk_norms else None
        return AttentionState(self._ops.new_cache(), bias, norms)

    def _check_room(self, count: int) -> None:
        if self.length + count > self.context:
            raise InputError(
                f"{self.length + count} tokens do not fit the context of {self.context}.",
                "Shorten the text or give a larger --context.",
            )
