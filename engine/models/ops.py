"""The operations that layers are written in. They take tensors by name, whatever the tier or back end."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from ntbench.engine.backends.base import Backend, ExpertsConfig, Floats
from ntbench.engine.gguf.tensor import Extent, Tensor

Fused = tuple[Tensor, ...]
"""Tensors that act as one: their rows, or their values, follow each other."""


class Sublayer(NamedTuple):
    """Half a layer: the unit that is run or skipped. Sublayers sort in the order of the pass."""

    layer: int
    kind: Literal["attention", "ffn"]


class RmsNorm(NamedTuple):
    weight: Tensor
    epsilon: float


@dataclass(frozen=True, eq=False)
class ExpertStacks:
    """A layer's experts in the model's files."""

    config: ExpertsConfig
    tensors: tuple[Tensor, ...]  # gate, up and down

    @property
    def expert_bytes(self) -> int:
        return sum(self.config.slice_bytes)

    def extents(self, expert: int) -> list[Extent]:
        slices = zip(self.tensors, self.config.slice_bytes, strict=True)
        return [Extent(tensor.shard, tensor.offset + expert * size, size) for tensor, size in slices]


Launch = Callable[[bool], Any]
"""Begins a pass and issues its operations, as a replay or one by one. Returns the back end's logits."""


class Experts(Protocol):
    def run_pass(
        self, launch: Launch, layers: Sequence[ExpertStacks], tokens: int, may_replay: bool
    ) -> Floats:
        """Launch a pass through these layers, supply its experts, and return its logits."""

    def add(self, x: Any, layer: ExpertStacks) -> None:
        """Add the outputs of the experts that the back end has just chosen."""


class Weights(Protocol):
    def one_pass(self, sublayers: tuple[Sublayer, ...], tokens: int) -> AbstractContextManager[bool]:
        """Schedule the matrices of `sublayers` and the head. Yields whether all of them are resident."""

    def matmul(self, operand: Any, tensors: Sequence[Tensor], out: Any, *, add: bool) -> None: ...


class Ops:
    def __init__(
        self,
        backend: Backend[Any, Any, Any, Any],
        weights: Weights,
        vectors: Iterable[Fused],
        read: Callable[[Fused], Floats],
        experts: Experts | None = None,
    ) -> None:
        self.experts = experts
        self.backend = backend
        self.weights = weights
        self.swiglu = backend.swiglu
        self._vectors = {parts[0].name: backend.vector(read(parts)) for parts in vectors}

    def rms_norm(self, x: Any, norm: RmsNorm, last: int | None = None) -> Any:
        return self.backend.rms_norm(x, self._vectors[norm.weight.name], norm.epsilon, last)

    def linear(self, operand: Any, *tensors: Tensor) -> Any:
        out = self.backend.new_output(operand, sum(tensor.rows for tensor in tensors))
        self.weights.matmul(operand, tensors, out, add=False)
        return out

    def add_linear(self, x: Any, operand: Any, tensor: Tensor, bias: Tensor | None = None) -> None:
        """`x += operand @ tensor.T + bias`"""
        self.weights.matmul(operand, (tensor,), x, add=True)
        if bias:
            self.backend.add_bias(x, self._vectors[bias.name])

    def add_experts(self, x: Any, operand: Any, logits: Any, layer: ExpertStacks) -> None:
        assert self.experts
        self.backend.route(operand, logits, layer.config)
        self.experts.add(x, layer)

    def attention(self, qkv: Any, cache: Any, qkv_bias: Fused, qk_norms: Sequence[Tensor]) -> Any:
        bias = self._vectors[qkv_bias[0].name] if qkv_bias else None
        return self.backend.attention(qkv, cache, bias, [self._vectors[norm.name] for norm in qk_norms])
