"""The operations that layers are written in. They take tensors by name, whatever the tier or back end."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, Protocol

from ntbench.engine.backends.base import Backend, Floats
from ntbench.engine.gguf.tensor import Tensor

Fused = tuple[Tensor, ...]
"""Tensors that act as one: their rows, or their values, follow each other."""


class Sublayer(NamedTuple):
    """Half a layer: the unit that is run or skipped. Sublayers sort in the order of the pass."""

    layer: int
    kind: Literal["attention", "ffn"]


class RmsNorm(NamedTuple):
    weight: Tensor
    epsilon: float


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
    ) -> None:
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

    def attention(self, qkv: Any, cache: Any, qkv_bias: Fused, qk_norms: Sequence[Tensor]) -> Any:
        bias = self._vectors[qkv_bias[0].name] if qkv_bias else None
        return self.backend.attention(qkv, cache, bias, [self._vectors[norm.name] for norm in qk_norms])
