"""Three ways to guess tokens: a small model, the model's resident sublayers, and the text so far."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from ntbench.engine.backends.base import Floats
from ntbench.engine.decoding.sampler import Candidates, scores
from ntbench.engine.decoding.speculative.tree import Node, run_nodes
from ntbench.engine.models import Sublayer
from ntbench.engine.sequence import TokenSequence
from ntbench.engine.settings import Sampling

Guesses = list[tuple[int, float]]
"""Tokens, each with the estimated chance that the model chooses it."""

_MOST_GUESSES = 32
_MOST_CANDIDATES = 256
# The model takes a draft's favourite more often than the draft's own probabilities say.
_SHARPNESS = 1.25
_NEGLIGIBLE_LOGIT_GAP = 7.0  # below the favourite
_MOST_CONFIDENCE = 0.98
_LONGEST_MATCH = 16
_EVEN_ODDS_MATCH = 3


class Draft(ABC):
    """Each tree is one `guess` for its root, more for its other nodes, and `forget_tree`."""

    @abstractmethod
    def guess(self, certain: Sequence[int], nodes: Sequence[Node], sampling: Sampling) -> list[Guesses]:
        """What may follow each node, or each of the first nodes if there is no room for all."""

    def read_prompt(self, prompt_ids: Sequence[int]) -> None:  # noqa: B027
        """Start on a new text."""

    def forget_tree(self) -> None:  # noqa: B027
        """Drop all that the guesses left behind."""


class LookupDraft(Draft):
    """Guesses that the text goes on as it did wherever its last tokens stood before."""

    def guess(self, certain: Sequence[int], nodes: Sequence[Node], sampling: Sampling) -> list[Guesses]:
        return [self._continuations(node.history(certain)) for node in nodes]

    @staticmethod
    def _continuations(history: Sequence[int]) -> Guesses:
        tokens = np.asarray(history)
        ends = np.flatnonzero(tokens[:-1] == tokens[-1])
        if not len(ends):
            return []
        lengths = np.ones(len(ends))
        matching = np.ones(len(ends), np.bool_)
        for back in range(1, min(_LONGEST_MATCH, len(tokens))):
            matching &= (ends >= back) & (tokens[ends - back] == tokens[-1 - back])
            lengths += matching
        followers, which = np.unique(tokens[ends + 1], return_inverse=True)
        votes = np.bincount(which, weights=lengths**3)
        confidence = lengths.max() / (lengths.max() + _EVEN_ODDS_MATCH)
        return _best(followers, votes * confidence / votes.sum())


class SequenceDraft(Draft):
    """Runs some of a model's sublayers in its sequence's scratch rows: `--draft self`."""

    def __init__(self, sequence: TokenSequence, sublayers: Sequence[Sublayer] | None) -> None:
        self.sequence = sequence
        self.sublayers = sublayers
        self._cached: list[Node] = []
        self._vocabulary = sequence.transformer.model.config.vocabulary  # the verifying model's

    def guess(self, certain: Sequence[int], nodes: Sequence[Node], sampling: Sampling) -> list[Guesses]:
        room = self.sequence.room - len(self._cached)
        nodes = nodes[: min(self.sequence.batch, room)]
        if not nodes:
            return []
        logits = self._logits(certain, nodes)
        self._cached += nodes
        pairs = zip(nodes, logits, strict=True)
        return [_likeliest(row, self._vocabulary, node.history(certain), sampling) for node, row in pairs]

    def forget_tree(self) -> None:
        self._cached = []

    def _logits(self, certain: Sequence[int], nodes: Sequence[Node]) -> Floats:
        return run_nodes(self.sequence, nodes, self._cached, self.sublayers, shortlist=True)


class ModelDraft(SequenceDraft):
    """A second model, whose cache catches up with the text at each root.

    The two vocabularies may differ in their unused tokens at the end.
    """

    def __init__(self, sequence: TokenSequence, vocabulary: int) -> None:
        super().__init__(sequence, None)
        self._shared = min(vocabulary, self._vocabulary)
        self._vocabulary = vocabulary

    def read_prompt(self, prompt_ids: Sequence[int]) -> None:
        self.sequence.prefill(self._in_vocabulary(prompt_ids))

    def _logits(self, certain: Sequence[int], nodes: Sequence[Node]) -> Floats:
        return super()._logits(certain, nodes) if self._cached else self._catch_up(certain)[None]

    def _catch_up(self, tokens: Sequence[int]) -> Floats:
        logits = self.sequence.extend(
            self._in_vocabulary(tokens[len(self.sequence.tokens) :]), shortlist=True
        )
        self.sequence.truncate(len(tokens) - 1)  # the last is a tree's root, so its row counts as scratch
        return logits

    def _in_vocabulary(self, tokens: Sequence[int]) -> list[int]:
        return [token if token < self._shared else 0 for token in tokens]


def _likeliest(row: Floats, vocabulary: int, history: Sequence[int], sampling: Sampling) -> Guesses:
    """Only a few logits are sampled from: over a whole vocabulary, that takes longer than a draft's pass."""
    is_shortlist = row.ndim == 2
    logits = np.where(row[1] < vocabulary, row[0], -np.inf) if is_shortlist else row[:vocabulary]
    places = np.flatnonzero(logits > logits.max() - _NEGLIGIBLE_LOGIT_GAP * max(1, sampling.temperature))
    if not len(places):
        return []
    if len(places) > _MOST_CANDIDATES:
        places = places[np.argpartition(logits[places], -_MOST_CANDIDATES)[-_MOST_CANDIDATES:]]
    tokens = row[1, places].astype(np.intp) if is_shortlist else places
    ascending = tokens.argsort()
    tokens = tokens[ascending]
    scored = scores(logits[places[ascending]], history, sampling, Candidates(tokens, vocabulary))
    weights = np.exp((scored - scored.max()) * _SHARPNESS)
    return _best(tokens, weights * (_MOST_CONFIDENCE / weights.sum()))


def _best(tokens: np.ndarray, chances: np.ndarray) -> Guesses:
    order = np.argsort(-chances)[:_MOST_GUESSES]
    return list(zip(tokens[order].tolist(), chances[order].tolist(), strict=True))
