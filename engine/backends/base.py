"""What a back end offers: the few operations of a transformer. It knows no tier, file or model family."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from ntbench.engine.gguf.formats import BlockFormat

Floats = NDArray[np.float32]
Indices = NDArray[np.int32]
Addresses = NDArray[np.uint64]
# "interleaved" rotates the pairs (2i, 2i + 1) of a head; "halves" (NeoX) the pairs (i, i + head_size / 2).
RopeStyle = Literal["interleaved", "halves"]

# A back end's own types, opaque to its callers.
Matrix = TypeVar("Matrix")  # float32 activations, a row for each token
Operand = TypeVar("Operand")  # the input of `matmul`: it may be quantized, or not computed yet
Vector = TypeVar("Vector")
Cache = TypeVar("Cache")  # one layer's keys and values, in F16

ROW_STEP = 64
"""A tensor is only ever cut at a multiple of this many rows."""


@dataclass(frozen=True)
class AttentionConfig:
    """One layer's attention. The layers of a model may differ."""

    heads: int
    kv_heads: int
    head_size: int
    rope_style: RopeStyle
    inv_freq: tuple[float, ...]  # RoPE's radians per position for each pair, with all scaling applied
    norm_epsilon: float  # of the QK norm
    scale: float | None = None  # of the scores; None is 1 / sqrt(head_size)

    @property
    def score_scale(self) -> float:
        return self.scale or float(self.head_size**-0.5)

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size

    def cache_bytes(self, context: int) -> int:
        return 2 * 2 * context * self.kv_width


@dataclass(frozen=True)
class ExpertsConfig:
    """One layer's experts. Each is a SwiGLU MLP of three slices: its gate, up and down matrices."""

    count: int
    used: int  # by each token
    hidden: int
    width: int  # of an expert's gate
    formats: tuple[BlockFormat, ...]  # of the slices
    normalize: bool = True  # whether the chosen experts' softmax weights are scaled to add up to 1

    @property
    def slice_bytes(self) -> tuple[int, int, int]:
        gate, up, down = self.formats
        return (
            self.width * gate.row_bytes(self.hidden),
            self.width * up.row_bytes(self.hidden),
            self.hidden * down.row_bytes(self.width),
        )


@dataclass(frozen=True)
class Workload:
    """All that a back end must know to size its memory."""

    hidden: int  # the width of the residual stream
    widest_input: int  # of any matmul
    widest_output: int
    vector_lengths: tuple[int, ...]  # of each norm and bias
    attentions: tuple[AttentionConfig, ...]  # one for each layer with a KV cache
    context: int  # rows in each KV cache
    batch: int  # the most tokens in one pass
    exact: bool = False  # float32 arithmetic throughout, as the reference for the fast kernels
    experts: tuple[ExpertsConfig, ...] = ()  # one for each layer that has them
    # A prompt's chunk may have more tokens than `batch`, if it has no mask and few of them give logits.
    chunk: int = 0
    widest_layer_output: int = 0  # of any matmul but the output head; needed with `chunk`

    @property
    def most_tokens(self) -> int:
        return max(self.batch, self.chunk)

    @property
    def output_floats(self) -> int:
        return max(self.batch * self.widest_output, self.chunk * self.widest_layer_output)

    def check_fit(self, tokens: int, batch: "Batch") -> None:
        """The kernels trust these sizes, and would write out of bounds."""
        end = batch.start + tokens
        most = self.most_tokens if batch.mask is None else self.batch
        if tokens > most or not tokens <= end <= self.context or len(batch.positions) != tokens:
            raise ValueError(f"{tokens} tokens at row {batch.start} do not fit the batch or the context")
        if batch.mask is not None and (len(batch.mask) != tokens or batch.mask.shape[1] > end):
            raise ValueError(f"a mask of shape {batch.mask.shape} does not fit {tokens} tokens")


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
    first_output: int  # the output column that the first row gives


@dataclass(frozen=True)
class Batch:
    """Where a pass's n tokens stand. Token i writes row `start + i` of each cache.

    With no mask, token i sees the rows up to its own. A mask of shape (n, w) covers the last w rows,
    `start + n - w` to `start + n`; every token sees all the rows before those.
    """

    positions: NDArray[np.int32]
    start: int
    mask: NDArray[np.bool_] | None = None


class Backend(ABC, Generic[Matrix, Operand, Vector, Cache]):
    """One model's working memory and arithmetic.

    An operand is valid until the next one is made, and an output until the next `new_output`.
    A row's result never depends on how its tensor was cut or grouped: that is what makes every
    placement give identical tokens.
    """

    @abstractmethod
    def vector(self, values: Floats) -> Vector:
        """Keep a norm's weights or a bias."""

    @abstractmethod
    def new_cache(self, config: AttentionConfig) -> Cache:
        """One layer's KV cache, for one of the workload's attentions. It lasts until `close`."""

    @abstractmethod
    def move_cache_rows(self, caches: Sequence[Cache], rows: Sequence[int], to: int) -> None:
        """Copy ascending `rows`, none of them before `to`, to `to`, `to + 1` and so on."""

    @abstractmethod
    def begin(self, hidden: Floats, batch: Batch) -> Matrix:
        """Start a pass, and return its residual stream."""

    @abstractmethod
    def rms_norm(self, x: Matrix, weight: Vector, epsilon: float, last: int | None = None) -> Operand:
        """Normalise each row of `x`, or only its `last` rows."""

    @abstractmethod
    def new_output(self, operand: Operand, columns: int) -> Matrix:
        """Room for a matmul's output, with as many rows as the operand."""

    @abstractmethod
    def matmul(self, operand: Operand, weights: Sequence[WeightRows], out: Matrix, add: bool) -> None:
        """Write `operand @ w.T` into the columns of `out` that each of `weights` names, or add it there."""

    @abstractmethod
    def attention(
        self, qkv: Matrix, cache: Cache, bias: Vector | None = None, qk_norms: Sequence[Vector] = ()
    ) -> Operand:
        """Apply the bias, the QK norms and RoPE, store the keys and values, and attend."""

    @abstractmethod
    def swiglu(self, gate_up: Matrix) -> Operand:
        """`silu(gate) * up`, where the gate is the first half of each row."""

    @abstractmethod
    def add_bias(self, x: Matrix, bias: Vector) -> None:
        """Add a vector to each row of the residual stream."""

    @abstractmethod
    def route(self, operand: Operand, logits: Matrix, config: ExpertsConfig) -> None:
        """Choose each token's experts: those with the largest logits, and the lower number in a tie.

        Their weights are the softmax of the logits. `operand` is an RMS norm's output, and is the
        experts' input. It and the choice hold until the next operation that is not one of the four below.
        """

    @abstractmethod
    def chosen_experts(self) -> Indices:
        """Wait for the choice: a row for each token, in ascending order."""

    def expert_uses(self) -> Indices:
        """In place of `chosen_experts`: how many tokens chose each expert. It may end before zeros."""
        return np.bincount(self.chosen_experts().ravel()).astype(np.int32)

    @abstractmethod
    def add_experts(self, x: Matrix, experts: Indices, slices: Addresses) -> None:
        """Add the weighted outputs of some of the chosen experts to the tokens that chose them.

        It follows one of those two. `experts` ascend, within a call and from call to call, and `slices` has
        the three addresses of each. A token's outputs are added to `x` one by one, in that order, so the
        result does not depend on how the experts were divided into calls.
        On a GPU an address is a multiple of 16. Otherwise `WeightRows` says what may be read.
        """

    @abstractmethod
    def add_resident_experts(self, x: Matrix, first_slices: Sequence[int]) -> None:
        """`add_experts` for all that were chosen, where each slice of an expert follows that of the last.

        For one token it does not wait for the choice, so it can be part of a `replay`.
        """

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
