"""Drives any back end through its public operations, for the contract in contract.py."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ntbench.engine.backends.base import AttentionState, Backend, Batch, WeightRows, Workload
from ntbench.engine.gguf.formats import FORMATS
from ntbench.engine.models.model import Architecture
from tests.engine.backends import blocks, reference


@dataclass(frozen=True)
class Target:
    """A back end under test. Its fixture releases whatever these two made."""

    backend: Callable[[Workload], Backend]
    place: Callable[[np.ndarray], int]  # copies bytes into the back end's memory, and returns their address


def architecture(head_size=32, **changes):
    frequencies = tuple(500_000.0 ** (-2 * pair / head_size) for pair in range(head_size // 2))
    usual = Architecture(
        name="llama",
        layers=1,
        hidden=64,
        feed_forward=96,
        heads=4,
        kv_heads=2,
        head_size=head_size,
        vocabulary=200,
        context=1 << 20,
        norm_epsilon=1e-5,
        rope_style="interleaved",
        rope_frequencies=frequencies,
    )
    return replace(usual, **changes)


def causal(start, tokens, first_position=None):
    first = start if first_position is None else first_position
    return Batch(np.arange(first, first + tokens, dtype=np.int32), start)


def tree(start, parents):
    """A batch in which token i follows token `parents[i]`, or the cache where that is -1."""
    mask = np.eye(len(parents), dtype=bool)
    for token, parent in enumerate(parents):
        if parent >= 0:
            mask[token] |= mask[parent]
    return Batch((start + mask.sum(axis=1) - 1).astype(np.int32), start, mask)


def relative_error(actual, expected):
    """The worst row's error, as a share of that row's length."""
    assert actual.shape == expected.shape
    return np.max(np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1))


class Rig:
    def __init__(self, target, *, exact=False, context=320, batch=160, **shape):
        self.shape = architecture(**shape)
        self.workload = Workload(self.shape, context, batch, exact)
        self.ops = target.backend(self.workload)
        self.place = target.place
        self.random = np.random.default_rng(1)
        self._ones = self.ops.vector(np.ones(self.shape.hidden, np.float32))

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def hidden(self, tokens):
        return self.normal(tokens, self.shape.hidden)

    def weights(self, name, data, first_output=0):
        block_format = FORMATS[name]
        columns = data.shape[1] // block_format.block_bytes * block_format.block_weights
        return WeightRows(self.place(data), block_format, len(data), columns, first_output)

    def dense(self, values):
        return self.weights("F32", blocks.encode("F32", values))

    def begin(self, hidden, batch=None):
        return self.ops.begin(hidden, batch or causal(0, len(hidden)))

    def normed(self, x):
        return self.ops.rms_norm(x, self._ones)

    def expected_normed(self, hidden):
        return reference.rms_norm(hidden, 1, self.shape.norm_epsilon)

    def project(self, kind, operand, *weights):
        out = self.ops.product(kind, operand)
        self.ops.multiply(operand, weights, out, add=False)
        return out

    def logits(self, hidden, *weights):
        return self.ops.download(self.project("logits", self.normed(self.begin(hidden)), *weights))

    def read(self, operand, columns):
        """An operand's values, through a product with the identity. The vocabulary must be as wide."""
        identity = self.dense(np.eye(self.shape.vocabulary, columns))
        return self.ops.download(self.project("logits", operand, identity))[:, :columns]


class AttentionRig(Rig):
    """One attention layer, run on the back end and on the reference side by side."""

    def __init__(self, target, *, bias=False, norms=False, heads=4, head_size=32, **options):
        super().__init__(target, heads=heads, head_size=head_size, vocabulary=heads * head_size, **options)
        width = self.workload.width("qkv")
        bias = self.normal(width) if bias else None
        norms = 1 + self.normal(2, head_size) / 4 if norms else None
        self.reference = reference.Attention(self.shape, self.workload.context, bias, norms)
        self.state = AttentionState(
            self.ops.new_cache(),
            None if bias is None else self.ops.vector(bias),
            None if norms is None else tuple(map(self.ops.vector, norms)),
        )
        self._projection = self.dense(self.normal(width, self.shape.hidden) * 1.5 / self.shape.hidden**0.5)

    def attend(self, hidden, batch):
        """The back end's result, and the reference's on the same queries, keys and values."""
        qkv = self.project("qkv", self.normed(self.begin(hidden, batch)), self._projection)
        expected = self.reference(self.ops.download(qkv), batch)
        return self.read(self.ops.attention(qkv, self.state), self.shape.query_width), expected

    def error(self, batch):
        return relative_error(*self.attend(self.hidden(len(batch.positions)), batch))

    def keep(self, rows, to):
        self.ops.move_cache_rows([self.state.cache], rows, to)
        self.reference.move_rows(rows, to)
