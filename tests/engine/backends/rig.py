"""Drives any back end through its public operations, for the contract in contract.py."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ntbench.engine.backends.base import AttentionConfig, Backend, Batch, WeightRows, Workload
from ntbench.engine.gguf.formats import FORMATS
from tests.engine.backends import blocks, reference


@dataclass(frozen=True)
class Target:
    """A back end under test. Its fixture releases whatever these two made."""

    backend: Callable[[Workload], Backend]
    copy_in: Callable[[np.ndarray], int]  # copies bytes into the back end's memory, and returns their address


def attention_config(head_size=32, heads=4, kv_heads=2, rope_style="interleaved", rope_base=500_000.0):
    inv_freq = tuple(rope_base ** (-2 * pair / head_size) for pair in range(head_size // 2))
    return AttentionConfig(heads, kv_heads, head_size, rope_style, inv_freq, norm_epsilon=1e-5)


def qkv_width(config):
    return config.query_width + 2 * config.kv_width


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
    """`inputs` and `outputs` size the widest matmul, where the hidden size and attention do not."""

    def __init__(
        self,
        target,
        *,
        hidden=64,
        inputs=96,
        outputs=200,
        attentions=(),
        epsilon=1e-5,
        exact=False,
        context=320,
        batch=160,
    ):
        self.width, self.epsilon = hidden, epsilon
        widest_input = max(hidden, inputs, *(config.query_width for config in attentions))
        widest_output = max(hidden, outputs, *map(qkv_width, attentions))
        vectors = (widest_output,) * 4 * (1 + len(attentions))
        self.workload = Workload(
            hidden, widest_input, widest_output, vectors, attentions, context, batch, exact
        )
        self.ops = target.backend(self.workload)
        self.copy_in = target.copy_in
        self.random = np.random.default_rng(1)
        self._ones = self.ops.vector(np.ones(self.width, np.float32))

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def hidden(self, tokens):
        return self.normal(tokens, self.width)

    def weights(self, name, data, first_output=0):
        block_format = FORMATS[name]
        columns = data.shape[1] // block_format.block_bytes * block_format.block_weights
        return WeightRows(self.copy_in(data), block_format, len(data), columns, first_output)

    def dense(self, values):
        return self.weights("F32", blocks.encode("F32", values))

    def begin(self, hidden, batch=None):
        return self.ops.begin(hidden, batch or causal(0, len(hidden)))

    def normed(self, x):
        return self.ops.rms_norm(x, self._ones, self.epsilon)

    def expected_normed(self, hidden):
        return reference.rms_norm(hidden, 1, self.epsilon)

    def project(self, operand, *weights):
        out = self.ops.new_output(operand, max(rows.first_output + rows.rows for rows in weights))
        self.ops.matmul(operand, weights, out, add=False)
        return out

    def logits(self, hidden, *weights):
        return self.ops.download(self.project(self.normed(self.begin(hidden)), *weights))

    def read(self, operand, columns):
        """An operand's values, through a matmul with the identity."""
        return self.ops.download(self.project(operand, self.dense(np.eye(columns))))


class AttentionLayer:
    """One attention layer, run on a rig's back end and on the reference side by side."""

    def __init__(self, rig, config, *, bias=False, norms=False):
        self.rig, self.config = rig, config
        bias = rig.normal(qkv_width(config)) if bias else None
        norms = 1 + rig.normal(2, config.head_size) / 4 if norms else None
        self.reference = reference.Attention(config, rig.workload.context, bias, norms)
        self.cache = rig.ops.new_cache(config)
        self._vectors = (
            None if bias is None else rig.ops.vector(bias),
            () if norms is None else tuple(map(rig.ops.vector, norms)),
        )
        self._projection = rig.dense(rig.normal(qkv_width(config), rig.width) * 1.5 / rig.width**0.5)

    def attend(self, hidden, batch):
        """The back end's result, and the reference's on the same queries, keys and values."""
        rig = self.rig
        qkv = rig.project(rig.normed(rig.begin(hidden, batch)), self._projection)
        expected = self.reference(rig.ops.download(qkv), batch)
        return rig.read(rig.ops.attention(qkv, self.cache, *self._vectors), self.config.query_width), expected

    def error(self, batch):
        return relative_error(*self.attend(self.rig.hidden(len(batch.positions)), batch))

    def move_rows(self, rows, to):
        self.rig.ops.move_cache_rows([self.cache], rows, to)
        self.reference.move_rows(rows, to)


def attention_layer(target, *, bias=False, norms=False, **options):
    """A layer on a rig of its own. `options` go to `attention_config` or to `Rig`."""
    own = {
        name: options.pop(name)
        for name in ("head_size", "heads", "kv_heads", "rope_style")
        if name in options
    }
    config = attention_config(**own)
    return AttentionLayer(Rig(target, attentions=(config,), **options), config, bias=bias, norms=norms)
