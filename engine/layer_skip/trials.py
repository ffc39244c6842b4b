"""Runs a calibration text through a model, whole or with sublayers left out."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from ntbench.common.progress import Progress, silent
from ntbench.common.sizes import MIB
from ntbench.engine.backends.base import Floats
from ntbench.engine.decoding.sampler import check_finite
from ntbench.engine.evaluation.scoring import divergence, log_softmax
from ntbench.engine.models import Sublayer
from ntbench.engine.sequence import TokenSequence

_CHECKPOINT_BYTES = 256 * MIB
# Trials tell this many of the full model's likeliest tokens apart, and count all others as one.
_COMPARED_TOKENS = 128


def layer_cosines(sequence: TokenSequence, tokens: Sequence[int], progress: Progress = silent) -> list[float]:
    """The cosine between each layer's input and its output, averaged over all positions."""
    sums = np.zeros(len(sequence.transformer.model.layers))
    before: Floats

    def observe(sublayer: Sublayer, after: Floats) -> None:
        nonlocal before
        if sublayer.kind == "ffn":
            lengths = np.linalg.norm(before, axis=1) * np.linalg.norm(after, axis=1)
            sums[sublayer.layer] += (np.vecdot(before, after) / np.maximum(lengths, 1e-30)).sum()
            before = after
            done = first * len(sums) + len(after) * (sublayer.layer + 1)
            progress("Calibrating", done, len(tokens) * len(sums))

    sequence.truncate(0)
    for first in range(0, len(tokens), sequence.batch):
        before = sequence.transformer.embed(tokens[first : first + sequence.batch])
        check_finite(sequence.forward(before, first, observe=observe))
    return [float(total) / len(tokens) for total in sums]


class DamageTrials:
    """Measures the KL divergence from the full model with some sublayers left out.

    A trial starts from the last hidden state that it shares with an earlier one, which halves its cost.
    """

    def __init__(self, sequence: TokenSequence, tokens: Sequence[int]) -> None:
        self._sequence = sequence
        transformer = sequence.transformer
        embedded = transformer.embed(tokens)
        spacing = -(-len(transformer.sublayers) * embedded.nbytes // _CHECKPOINT_BYTES)
        self._checkpoint_sublayers = set(transformer.sublayers[spacing - 1 :: spacing])
        # The hidden state after each of some runs of sublayers.
        self._checkpoints: dict[tuple[Sublayer, ...], Floats] = {(): embedded}
        self._reference = []
        for row in self._logits(frozenset(), frozenset()):
            likeliest = np.argpartition(-row, min(_COMPARED_TOKENS, len(row) - 1))[:_COMPARED_TOKENS].copy()
            self._reference.append((likeliest, _coarse(row, likeliest)))

    def damage(self, skipped: frozenset[Sublayer], change: frozenset[Sublayer]) -> float:
        """Of leaving out `skipped ^ change`. Later trials are expected to start from `skipped` again."""
        rows = zip(self._reference, self._logits(skipped, change), strict=True)
        return fmean(divergence(full, _coarse(row, likeliest)) for (likeliest, full), row in rows)

    def _logits(self, skipped: frozenset[Sublayer], change: frozenset[Sublayer]) -> Iterator[Floats]:
        sequence, transformer = self._sequence, self._sequence.transformer
        usual = tuple(sublayer for sublayer in transformer.sublayers if sublayer not in skipped)
        sublayers = tuple(
            sublayer for sublayer in transformer.sublayers if (sublayer in skipped) == (sublayer in change)
        )
        self._checkpoints = {run: x for run, x in self._checkpoints.items() if _begins(usual, run)}
        done = max((run for run in self._checkpoints if _begins(sublayers, run)), key=len)
        states: dict[tuple[Sublayer, ...], list[Floats]] = defaultdict(list)

        def observe(sublayer: Sublayer, after: Floats) -> None:
            run = sublayers[: sublayers.index(sublayer) + 1]
            if sublayer in self._checkpoint_sublayers and _begins(usual, run):
                states[run].append(after)

        sequence.truncate(0)
        for first in range(0, len(self._checkpoints[done]), sequence.batch):
            x = self._checkpoints[done][first : first + sequence.batch]
            yield from sequence.forward(
                x, first, outputs=len(x), sublayers=sublayers[len(done) :], observe=observe
            )
        self._checkpoints.update({run: np.concatenate(parts) for run, parts in states.items()})


def _coarse(logits: Floats, tokens: NDArray[np.intp]) -> Floats:
    """The log probabilities of `tokens`, and then that of all the others together."""
    chosen = log_softmax(logits)[tokens]
    return np.append(chosen, np.log(max(1 - np.exp(chosen).sum(), np.float32(1e-6))))


def _begins(sublayers: tuple[Sublayer, ...], start: tuple[Sublayer, ...]) -> bool:
    return sublayers[: len(start)] == start
