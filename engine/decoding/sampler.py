"""Samples the next token from a row of logits.

A draw is the largest of `logits + temperature * noise`, with Gumbel noise that depends only on the seed
and the position. So a token never depends on how many were verified in its pass, and a draft that adds
the same noise can guess a sampled token as well as a greedy one.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ntbench.common.errors import NtbenchError
from ntbench.engine.backends.base import Floats
from ntbench.engine.sequence import TokenSequence
from ntbench.engine.settings import Sampling

PENALTY_WINDOW = 64
"""The repeat penalty covers this many of the latest tokens."""


class Candidates(NamedTuple):
    """Says that some logits are those of only these tokens, in ascending order."""

    tokens: NDArray[np.intp]
    vocabulary: int


def sample(logits: Floats, history: Sequence[int], sampling: Sampling) -> int:
    """The token that follows `history`. If `sampling.takes_the_largest`, the logits may be a shortlist."""
    if logits.ndim == 2:
        logits, tokens = logits
        check_finite(largest := logits.max())
        return int(tokens[logits == largest].min())
    check_finite(logits)
    return int(scores(logits, history, sampling).argmax())


def next_token(sequence: TokenSequence, history: Sequence[int], sampling: Sampling) -> int:
    """One step of plain decoding. The sequence has all of `history` but its last token."""
    return sample(sequence.extend(history[-1:], sampling.takes_the_largest), history, sampling)


def scores(
    logits: Floats, history: Sequence[int], sampling: Sampling, among: Candidates | None = None
) -> Floats:
    """The logits after penalty, filters and noise. The largest is the draw."""
    if sampling.repeat_penalty != 1:
        logits = _penalised(logits, history[-PENALTY_WINDOW:], sampling.repeat_penalty, among)
    if sampling.shifts_logits:
        logits = _shifted(logits, history[sampling.prompt_tokens :], sampling, among)
    if not sampling.temperature:
        return logits
    noise = _noise(sampling.seed, len(history), among.vocabulary if among else len(logits))
    noisy = logits + np.float32(sampling.temperature) * (noise[among.tokens] if among else noise)
    noisy[logits < _lowest_kept(logits, sampling)] = -np.inf
    return noisy


def check_finite(logits: Floats) -> None:
    if not np.isfinite(logits.max()):
        raise NtbenchError(
            "The model gave logits that are not numbers (NaN or infinite).",
            "Its weights are probably damaged: download or convert the file again.",
        )


def _places(tokens: Sequence[int], among: Candidates | None) -> NDArray[np.intp]:
    """Where the logits of these tokens are. Those that have none are left out."""
    wanted = np.array(tokens, np.intp)
    if among is None:
        return wanted
    places = among.tokens.searchsorted(wanted)
    return np.asarray(places[among.tokens.take(places, mode="clip") == wanted])


def _penalised(logits: Floats, recent: Sequence[int], penalty: float, among: Candidates | None) -> Floats:
    seen = _places(recent, among)
    penalised = logits.copy()
    penalised[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    return penalised


def _shifted(
    logits: Floats, generated: Sequence[int], sampling: Sampling, among: Candidates | None
) -> Floats:
    shifted = logits.copy()
    seen, counts = np.unique(_places(generated, among), return_counts=True)
    shifted[seen] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    for token, bias in sampling.logit_bias:
        shifted[_places([token], among)] += bias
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


@lru_cache(maxsize=48)  # a tree asks for each of its depths many times
def _noise(seed: int, position: int, vocabulary: int) -> Floats:
    waits = np.random.default_rng([seed, position]).standard_exponential(vocabulary)
    return np.asarray(-np.log(waits.astype(np.float32) + np.finfo(np.float32).tiny))
