"""Samples the next token from a row of logits.

A draw is the largest of `logits + temperature * noise`, with Gumbel noise that depends only on the seed
and the position. So a token never depends on how many were verified in its pass, and a draft that adds
the same noise can guess a sampled token as well as a greedy one.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from ntbench.common.errors import NtbenchError
from ntbench.engine.backends.base import Floats
from ntbench.engine.settings import Sampling

PENALTY_WINDOW = 64
"""The repeat penalty covers this many of the latest tokens."""


def sample(logits: Floats, history: Sequence[int], sampling: Sampling) -> int:
    """The token that follows `history`."""
    check_finite(logits)
    return int(scores(logits, history, sampling).argmax())


def scores(logits: Floats, history: Sequence[int], sampling: Sampling) -> Floats:
    """The logits after penalty, filters and noise. The largest is the draw."""
    if sampling.repeat_penalty != 1:
        logits = _penalised(logits, history[-PENALTY_WINDOW:], sampling.repeat_penalty)
    if sampling.logit_bias or sampling.presence_penalty or sampling.frequency_penalty:
        logits = _shifted(logits, history[sampling.prompt_tokens :], sampling)
    if not sampling.temperature:
        return logits
    noisy = logits + np.float32(sampling.temperature) * _noise(sampling.seed, len(history), len(logits))
    noisy[logits < _lowest_kept(logits, sampling)] = -np.inf
    return noisy


def check_finite(logits: Floats) -> None:
    if not np.isfinite(logits.max()):
        raise NtbenchError(
            "The model gave logits that are not numbers (NaN or infinite).",
            "Its weights are probably damaged: download or convert the file again.",
        )


def _penalised(logits: Floats, recent: Sequence[int], penalty: float) -> Floats:
    seen = np.unique(recent)
    penalised = logits.copy()
    penalised[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    return penalised


def _shifted(logits: Floats, generated: Sequence[int], sampling: Sampling) -> Floats:
    shifted = logits.copy()
    seen, counts = np.unique(np.array(generated, np.intp), return_counts=True)
    shifted[seen] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    for token, bias in sampling.logit_bias:
        shifted[token] += bias
    return shifted


def _lowest_kept(logits: Floats, sampling: Sampling) -> float:
    lowest = float(logits.max()) + math.log(sampling.min_p) if sampling.min_p else -math.inf
    if 0 < sampling.top_k < len(logits):
        logits = np.partition(logits, -sampling.top_k)[-sampling.top_k :]
        lowest = max(lowest, float(logits[0]))
    if sampling.top_p < 1:
        descending = np.sort(logits)[::-1]
        mass = np.exp(descending - descending[0]).cumsum(dtype=np.float64)
        lowest = max(lowest, float(descending[mass.searchsorted(sampling.top_p * mass[-1])]))
    return lowest


@lru_cache(maxsize=32)  # a tree asks for each of its depths many times
def _noise(seed: int, position: int, vocabulary: int) -> Floats:
    waits = np.random.default_rng([seed, position]).standard_exponential(vocabulary)
    return np.asarray(-np.log(waits.astype(np.float32) + np.finfo(np.float32).tiny))
