"""Speculative decoding: a draft grows a tree of guesses, and the model verifies it in one pass."""

import time
from collections.abc import Sequence

from ntbench.engine.backends.base import Floats
from ntbench.engine.decoding.sampler import next_token, sample
from ntbench.engine.decoding.speculative.costs import LearntCost
from ntbench.engine.decoding.speculative.drafts import Draft, Guesses
from ntbench.engine.decoding.speculative.governor import Governor
from ntbench.engine.decoding.speculative.growth import TreeBudget, grow
from ntbench.engine.decoding.speculative.tree import Node, run_nodes
from ntbench.engine.sequence import TokenSequence
from ntbench.engine.settings import Sampling

_MAX_DEPTH = 32
# The draft starts as if this many of its guesses had come true, and each pass fades the record.
_INITIAL_CREDIT = 4.0
_MEMORY = 0.95
_BAD_LUCK = 1.1  # the record of an honest draft often falls short by this factor


class Speculation:
    """A draft, what its trees cost, and how well it has guessed."""

    def __init__(
        self, draft: Draft, verifying: LearntCost, drafting: LearntCost, governor: Governor | None = None
    ) -> None:
        self._governor = governor
        self.draft = draft
        self.verifying = verifying
        self.drafting = drafting
        self._passes = self._verified = 0
        self._promised = self._delivered = _INITIAL_CREDIT

    @property
    def mean_tree_size(self) -> float:
        return self._verified / self._passes if self._passes else 1.0

    def start(self, prompt_ids: Sequence[int]) -> None:
        self.draft.read_prompt(prompt_ids)
        self._promised = self._delivered = _INITIAL_CREDIT

    def advance(
        self, sequence: TokenSequence, certain: Sequence[int], most: int, sampling: Sampling
    ) -> list[int]:
        """Up to `most` tokens from one pass. The sequence has all of `certain` but its last token."""
        started_s = time.perf_counter()
        if self._governor and not self._governor.drafts:
            new = [next_token(sequence, certain, sampling)]
            self._passes, self._verified = self._passes + 1, self._verified + 1
        else:
            new = self._draft_and_verify(sequence, certain, most, sampling)
        if self._governor:
            self._governor.record(time.perf_counter() - started_s, len(new))
        return new

    def _draft_and_verify(
        self, sequence: TokenSequence, certain: Sequence[int], most: int, sampling: Sampling
    ) -> list[int]:
        verifying, drafting = self.verifying.estimate(), self.drafting.estimate()
        size = min(verifying.largest, sequence.batch, sequence.room)
        trust = min(1.0, _BAD_LUCK * self._delivered / self._promised)
        budget = TreeBudget(verifying, drafting, size, min(most - 1, _MAX_DEPTH), trust)
        try:
            tree = grow(Node(certain[-1]), lambda nodes: self._guess(certain, nodes, sampling), budget)
        finally:
            self.draft.forget_tree()
        started_s = time.perf_counter()
        logits = run_nodes(sequence, tree, shortlist=sampling.takes_the_largest)
        last, following = accept(tree, logits, certain, sampling)
        sequence.accept([node.token for node in last.path], [tree.index(node) for node in last.path])
        self.verifying.record(len(tree), time.perf_counter() - started_s)
        self._record(tree, last)
        return [*(node.token for node in last.path[1:]), following]

    def _guess(self, certain: Sequence[int], nodes: Sequence[Node], sampling: Sampling) -> list[Guesses]:
        started_s = time.perf_counter()
        guesses = self.draft.guess(certain, nodes, sampling)
        if guesses and nodes[0].ancestors:  # a root's time includes catching up with the text
            self.drafting.record(len(guesses), time.perf_counter() - started_s)
        return guesses

    def _record(self, tree: Sequence[Node], last: Node) -> None:
        self._passes += 1
        self._verified += len(tree)
        taken = set(last.path)
        offered = sum(node.confidence for node in tree[1:] if node.ancestors[-1] in taken)
        if offered:
            self._promised = _MEMORY * self._promised + offered
            self._delivered = _MEMORY * self._delivered + last.depth


def accept(
    tree: Sequence[Node], logits: Floats, certain: Sequence[int], sampling: Sampling
) -> tuple[Node, int]:
    """Follow the model's own choices down the tree. Return the last node reached and the choice after it.

    Each token is chosen just as in plain decoding, so a guess can save a pass but cannot change the text.
    """
    rows = {(node.ancestors[-1], node.token): row for row, node in enumerate(tree) if node.ancestors}
    row = 0
    while True:
        token = sample(logits[row], tree[row].history(certain), sampling)
        if (tree[row], token) not in rows:
            return tree[row], token
        row = rows[tree[row], token]
