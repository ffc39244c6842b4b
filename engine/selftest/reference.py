"""A back end's operations in plain float64, written to be read rather than to be quick."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ntbench.engine.backends.base import AttentionConfig, Batch, ExpertsConfig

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


def swiglu(gate_up: Array) -> Array:
    gate, up = np.split(np.asarray(gate_up, np.float64), 2, axis=-1)
    return np.asarray(gate * np.exp(-np.logaddexp(0, -gate)) * up)


def route(logits: Array, config: ExpertsConfig) -> tuple[Array, Array]:
    """Each token's experts in ascending order, and their weights."""
    logits = np.asarray(logits, np.float64)
    chosen = np.sort(np.argsort(-logits, axis=1, kind="stable")[:, : config.used], axis=1)
    shares = np.exp(logits - logits.max(axis=1, keepdims=True))
    weights = np.take_along_axis(shares, chosen, axis=1)
    return chosen, weights / (weights if config.normalize else shares).sum(axis=1, keepdims=True)


def mix_experts(
    x: Array, chosen: Array, weights: Array, matrices_of: Callable[[int], Sequence[Array]]
) -> Array:
    """`matrices_of` gives an expert's gate, up and down matrices."""
    out = np.zeros(x.shape)
    for expert in np.unique(chosen):
        gate, up, down = matrices_of(expert)
        tokens, places = np.nonzero(chosen == expert)
        activated = swiglu(np.hstack([x[tokens] @ gate.T, x[tokens] @ up.T]))
        out[tokens] += weights[tokens, places, None] * (activated @ down.T)
    return out


def rope(heads: Array, positions: Array, config: AttentionConfig) -> Array:
    """Apply RoPE to an array of shape (tokens, heads, head size)."""
    half = config.head_size // 2
    interleaved = config.rope_style == "interleaved"
    first, second = (
        (np.s_[..., 0::2], np.s_[..., 1::2]) if interleaved else (np.s_[..., :half], np.s_[..., half:])
    )
    angles = np.outer(positions, config.inv_freq)[:, None]
    rotated = (heads[first] + 1j * heads[second]) * np.exp(1j * angles)
    out = np.empty_like(heads)
    out[first], out[second] = rotated.real, rotated.imag
    return out


def visible_rows(batch: Batch) -> Array:
    tokens = len(batch.positions)
    rows = batch.start + tokens
    if batch.mask is None:
        return np.tri(tokens, rows, batch.start, dtype=bool)
    return np.hstack([np.ones((tokens, rows - batch.mask.shape[1]), bool), batch.mask])


class Attention:
    """One layer's attention, with its F16 cache."""

    def __init__(
        self, config: AttentionConfig, context: int, bias: Array | None = None, norms: Array | None = None
    ) -> None:
        self.config, self.bias, self.norms = config, bias, norms
        self.cache = np.zeros((2, context, config.kv_heads, config.head_size), np.float16)

    def __call__(self, qkv: Array, batch: Batch) -> Array:
        config, tokens = self.config, len(qkv)
        qkv = qkv.astype(np.float64) + (0 if self.bias is None else self.bias)
        heads = qkv.reshape(tokens, -1, config.head_size)
        query, key, value = np.split(heads, [config.heads, config.heads + config.kv_heads], axis=1)
        if self.norms is not None:
            query = rms_norm(query, self.norms[0], config.norm_epsilon)
            key = rms_norm(key, self.norms[1], config.norm_epsilon)
        end = batch.start + tokens
        self.cache[:, batch.start : end] = rope(key, batch.positions, config), value
        keys, values = np.repeat(
            self.cache[:, :end].astype(np.float64), config.heads // config.kv_heads, axis=2
        )
        query = rope(query, batch.positions, config)
        scores = np.einsum("thd,rhd->htr", query, keys, optimize=True) * config.score_scale
        scores = np.where(visible_rows(batch), scores, -np.inf)
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
        shares /= shares.sum(axis=-1, keepdims=True)
        return np.reshape(np.einsum("htr,rhd->thd", shares, values, optimize=True), (tokens, -1))

    def move_rows(self, rows: Sequence[int], to: int) -> None:
        self.cache[:, to : to + len(rows)] = self.cache[:, rows]
