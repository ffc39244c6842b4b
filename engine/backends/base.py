"""What a back end offers: the few operations of a transformer. It knows nothing of tiers or files."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from ntbench.engine.gguf.formats import BlockFormat
from ntbench.engine.models.model import Architecture

Floats = NDArray[np.float32]
Product = Literal["qkv", "gate_up", "logits"]

# A back end's own types, opaque to its callers.
Matrix = TypeVar("Matrix")  # float32 activations, a row for each token
Operand = TypeVar("Operand")  # the input of `multiply`: it may be quantized, or not computed yet
Vector = TypeVar("Vector")
Cache = TypeVar("Cache")  # one layer's keys and values, in F16

ROW_STEP = 64
"""A tensor is only ever cut at a multiple of this many rows."""


@dataclass(frozen=True)
class Workload:
    """All that a back end must know to size its memory."""

    architecture: Architecture
    context: int  # rows in each KV cache
    batch: int  # the most tokens in one pass
    exact: bool = False  # float32 arithmetic throughout, as the reference for the fast kernels

    def width(self, product: Product) -> int:
        shape = self.architecture
        return {
            "qkv": shape.query_width + 2 * shape.kv_width,
            "gate_up": 2 * shape.feed_forward,
            "logits": shape.vocabulary,
        }[product]

    @property
    def cache_bytes(self) -> int:
        """The size of one layer's KV cache."""
        return 2 * 2 * self.context * self.architecture.kv_width


@dataclass(frozen=True, slots=True)
class WeightRows:
    """Consecutive rows of a weight matrix, as the GGUF file has them, in the back end's memory.

    On a GPU the address is a multiple of 256, and 256 bytes past the end may be read.
    On the CPU it has no alignment, and nothing past the end may be read.
    """

    address: int
    format: BlockFormat
    rows: int
    columns: int
    first_output: int  # the column of the product that the first row gives


@dataclass(frozen=True)
class Batch:
    """Where a pass's n tokens stand. Token i writes row `start + i` of each cache.

    With no mask, token i sees the rows up to its own. A mask of shape (n, w) covers the last w rows,
    `start + n - w` to `start + n`; every token sees all the rows before those.
    """

    positions: NDArray[np.int32]
    start: int
    mask: NDArray[np.bool_] | None = None


@dataclass(frozen=True)
class AttentionState(Generic[Vector, Cache]):
    cache: Cache
    qkv_bias: Vector | None  # as wide as the "qkv" product
    qk_norms: tuple[Vector, Vector] | None  # RMS norm weights for each query and key head, before RoPE


class Backend(ABC, Generic[Matrix, Operand, Vector, Cache]):
    """One model's working memory and arithmetic.

    An operand is valid until the next one is made, and a product until the next call of `product`.
    A row's result never depends on how its tensor was cut or grouped: that is what makes every
    placement give identical tokens.
    """

    @abstractmethod
    def vector(self, values: Floats) -> Vector:
        """Keep a norm's weights or a bias."""

    @abstractmethod
    def new_cache(self) -> Cache: ...

    @abstractmethod
    def move_cache_rows(self, caches: Sequence[Cache], rows: Sequence[int], to: int) -> None:
        """Copy ascending `rows`, none of them before `to`, to `to`, `to + 1` and so on."""

    @abstractmethod
    def begin(self, hidden: Floats, batch: Batch) -> Matrix:
        """Start a pass, and return its residual stream."""

    @abstractmethod
    def rms_norm(self, x: Matrix, weight: Vector, last: int | None = None) -> Operand:
        """Normalise each row of `x`, or only its `last` rows."""

    @abstractmethod
    def product(self, kind: Product, operand: Operand) -> Matrix:
        """Room for a product, with as many rows as the operand."""

    @abstractmethod
    def multiply(self, operand: Operand, weights: Sequence[WeightRows], out: Matrix, add: bool) -> None:
        """Write `operand @ w.T` into the columns of `out` that each of `weights` names, or add it there."""

    @abstractmethod
    def attention(self, qkv: Matrix, state: AttentionState[Vector, Cache]) -> Operand:
        """Apply bias, head norms and RoPE, store the keys and values, and attend."""

    @abstractmethod
    def swiglu(self, gate_up: Matrix) -> Operand:
        """`silu(gate) * up`, where the gate is the first half of each row."""

    @abstractmethod
    def add_bias(self, x: Matrix, bias: Vector) -> None:
        """Add a vector to each row of the residual stream."""

    @abstractmethod
    def download(self, matrix: Matrix) -> Floats:
        """Wait for the matrix, and return a copy that the caller owns."""

    def replay(self, key: Hashable, operations: Callable[[], Matrix]) -> Matrix:
        """Run a pass's operations, which follow `begin` and touch only resident weights.

        Passes with equal keys and token counts make the same calls, so a back end may record them once.
        """
        return operations()

    @abstractmethod
    def close(self) -> None: ...
