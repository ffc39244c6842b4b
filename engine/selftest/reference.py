"""A back end's operations in plain float64, written to be read rather than to be quick."""

from collections.abc import Callable, Sequence
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from ntbench.engine.backends.base import KV_BLOCK, AttentionConfig, Batch, ExpertsConfig
from ntbench.engine.backends.pointwise import Activation

Array = NDArray[Any]


def relative_error(actual: Array, expected: Array) -> float:
    """The worst row's error, as a share of that row's length."""
    assert actual.shape == expected.shape
    return float(np.max(np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)))


def causal(start: int, tokens: int, first_position: int | None = None) -> Batch:
    first = start if first_position is None else first_position
    return Batch(np.arange(first, first + tokens, dtype=np.int32), start)


def tree(start: int, parents: Sequence[int]) -> Batch:
    """A batch in which token i follows token `parents[i]`, or the cache where that is -1."""
    mask = np.eye(len(parents), dtype=bool)
    for token, parent in enumerate(parents):
        if parent >= 0:
            mask[token] |= mask[parent]
    return Batch((start + mask.sum(axis=1) - 1).astype(np.int32), start, mask)


def rms_norm(x: Array, weight: Array | float, epsilon: float) -> Array:
    x = np.asarray(x, np.float64)
    return np.asarray(x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon) * weight)


def sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -np.asarray(x, np.float64))))


def gated(activation: Activation, gates: Array, values: Array | float) -> Array:
    gates = np.asarray(gates, np.float64)
    match activation:
        case Activation.SILU:
            gates = gates * sigmoid(gates)
        case Activation.GELU:
            gates = gates * (1 + np.tanh(np.sqrt(2 / np.pi) * (gates + 0.044715 * gates**3))) / 2
        case Activation.SIGMOID:
            gates = sigmoid(gates)
        case Activation.SIGMOID_OF_ROOT_SUM:
            total = gates.sum(axis=-1, keepdims=True)
            gates = sigmoid(np.sign(total) * np.sqrt(np.abs(total)))
        case Activation.CLAMPED_SILU:
            gates, values = np.minimum(gates, 7), np.clip(values, -7, 7) + 1
            gates = gates * sigmoid(1.702 * gates)
    return np.asarray(gates * values)


def shortlist(logits: Array, classes: int) -> Array:
    """As `DeviceBackend.shortlist` gives it."""
    rows, classes = len(logits), min(classes, logits.shape[1])
    padded = np.pad(logits, ((0, 0), (0, -logits.shape[1] % classes)), constant_values=-np.inf)
    by_class = padded.reshape(rows, -1, classes)
    return np.hstack([by_class.max(axis=1), by_class.argmax(axis=1) * classes + np.arange(classes)])


def swiglu(gate_up: Array) -> Array:
    return gated(Activation.SILU, *np.split(gate_up, 2, axis=-1))


def route(
    logits: Array, config: ExpertsConfig, bias: Array | None = None, scales: Array | None = None
) -> tuple[Array, Array]:
    """Each token's experts in ascending order, and their weights."""
    logits = np.asarray(logits[:, : config.count], np.float64) * config.logit_scale
    scores = (sigmoid(logits) if config.sigmoid else logits) + (0 if bias is None else bias)
    chosen = np.sort(np.argsort(-scores, axis=1, kind="stable")[:, : config.used], axis=1)
    shares = np.exp(scores - scores.max(axis=1, keepdims=True))
    shares = sigmoid(logits) if config.sigmoid else shares / shares.sum(axis=1, keepdims=True)
    weights = np.take_along_axis(shares, chosen, axis=1)
    if config.normalize:
        weights /= weights.sum(axis=1, keepdims=True)
    return chosen, weights * config.weight_scale * (1 if scales is None else scales[chosen])


def mix_experts(
    x: Array,
    chosen: Array,
    weights: Array,
    matrices_of: Callable[[int], Sequence[Array]],
    activation: Activation = Activation.SILU,
    biases: Sequence[Array] = (),
) -> Array:
    """`matrices_of` gives an expert's gate, up and down matrices, and each of `biases` has a row for it."""
    out = np.zeros(x.shape)
    for expert in np.unique(chosen):
        gate, up, down = matrices_of(expert)
        gate_bias, up_bias, down_bias = [rows[expert] for rows in biases] or (0, 0, 0)
        tokens, places = np.nonzero(chosen == expert)
        activated = gated(activation, x[tokens] @ gate.T + gate_bias, x[tokens] @ up.T + up_bias)
        out[tokens] += weights[tokens, places, None] * (activated @ down.T + down_bias)
    return out


def rope(heads: Array, positions: Array, config: AttentionConfig) -> Array:
    """Apply RoPE to an array of shape (tokens, heads, head size)."""
    pairs = np.arange(len(config.inv_freq))
    interleaved = config.rope_style == "interleaved"
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    angles = np.outer(positions, config.inv_freq)[:, None]
    rotated = (heads[..., first] + 1j * heads[..., second]) * np.exp(1j * angles) * config.rope_gain
    out = heads.copy()
    out[..., first], out[..., second] = rotated.real, rotated.imag
    return out


def visible_rows(batch: Batch) -> Array:
    tokens = len(batch.positions)
    rows = batch.start + tokens
    if batch.mask is None:
        return np.tri(tokens, rows, batch.start, dtype=bool)
    return np.hstack([np.ones((tokens, rows - batch.mask.shape[1]), bool), batch.mask])


def as_cached(heads: Array, quantized: bool) -> Array:
    """Rounded to F16, or to Q8_0 by the `gguf` package."""
    if not quantized:
        return heads.astype(np.float16)
    size, kind = heads.shape[-1], gguf.GGMLQuantizationType.Q8_0
    padded = np.pad(heads.reshape(-1, size).astype(np.float32), ((0, 0), (0, -size % KV_BLOCK)))
    return gguf.quants.dequantize(gguf.quants.quantize(padded, kind), kind)[:, :size].reshape(heads.shape)


class Attention:
    """One layer's attention, with its cache."""

    def __init__(
        self,
        config: AttentionConfig,
        context: int,
        bias: Array | None = None,
        norms: Sequence[Array] | Array | None = None,
        sinks: Array | None = None,
    ) -> None:
        self.config, self.bias, self.norms, self.sinks = config, bias, norms, sinks
        self.cache = np.zeros((2, context, config.kv_heads, config.head_size), np.float32)
        self._index_keys = np.zeros((context, config.indexer.size if config.indexer else 0))

    def __call__(self, qkv: Array, batch: Batch) -> Array:
        config, tokens = self.config, len(qkv)
        qkv = qkv.astype(np.float64) + (0 if self.bias is None else self.bias)
        if qkv.shape[1] > config.first_key:
            self._store(qkv, batch)
        query, gates = np.split(
            qkv[:, : config.first_key].reshape(tokens, config.heads, -1), [config.head_size], 2
        )
        query = rope(self._normed(query, 0), batch.positions, config) * config.score_scale
        query *= (
            1 + config.temperature * np.log1p(batch.positions // config.temperature_length)[:, None, None]
        )
        keys, values = self.cache[:, : batch.start + tokens].astype(np.float64).transpose(0, 2, 1, 3)
        by_kv_head = query.reshape(tokens, config.kv_heads, -1, config.head_size).transpose(1, 2, 0, 3)
        scores = np.where(self._visible(qkv, batch), by_kv_head @ keys[:, None].swapaxes(2, 3), -np.inf)
        sinks = -np.inf if self.sinks is None else self.sinks.reshape(config.kv_heads, -1, 1, 1)
        highest = np.maximum(scores.max(axis=-1, keepdims=True), sinks)
        shares = np.exp(scores - highest)
        shares /= shares.sum(axis=-1, keepdims=True) + np.exp(sinks - highest)
        mixed = (shares @ values[:, None]).transpose(2, 0, 1, 3).reshape(query.shape)
        return np.reshape(mixed * sigmoid(gates) if config.gated else mixed, (tokens, -1))

    def _normed(self, heads: Array, which: int) -> Array:
        return heads if self.norms is None else rms_norm(heads, self.norms[which], self.config.norm_epsilon)

    def _store(self, qkv: Array, batch: Batch) -> None:
        config = self.config
        key, value = (
            qkv[:, first : first + config.kv_width].reshape(len(qkv), config.kv_heads, -1)
            for first in (config.first_key, config.first_value)
        )
        if config.normalizes_values:
            value = rms_norm(value, 1, config.norm_epsilon)
        key = rope(self._normed(key, 1), batch.positions, config)
        self.cache[:, batch.start :][:, : len(qkv)] = as_cached(np.array([key, value]), config.quantized)

    def _visible(self, qkv: Array, batch: Batch) -> Array:
        config, visible = self.config, visible_rows(batch)
        if config.window:
            visible &= visible[:, ::-1].cumsum(axis=1)[:, ::-1] <= config.window
        if indexer := config.indexer:
            heads = qkv[:, config.first_index_query :].reshape(len(qkv), -1, indexer.size)
            self._index_keys[batch.start :][: len(qkv)] = heads[:, -1]
            starts = np.arange(0, visible.shape[1] - indexer.block + 1, indexer.block)
            blocks = self._index_keys[: len(starts) * indexer.block].reshape(-1, indexer.block, indexer.size)
            keys = rope(self._normed(blocks.mean(axis=1, keepdims=True), 3), starts, config)[:, 0]
            queries = rope(self._normed(heads[:, :-1], 2), batch.positions, config)
            for row, scores in zip(visible, np.maximum(queries @ keys.T, 0).sum(axis=1), strict=True):
                for block in np.argsort(-scores[: row.sum() // indexer.block], kind="stable")[indexer.top :]:
                    row[block * indexer.block :][: indexer.block] = False
        return visible

    def move_rows(self, rows: Sequence[int], to: int) -> None:
        self.cache[:, to : to + len(rows)] = self.cache[:, rows]
