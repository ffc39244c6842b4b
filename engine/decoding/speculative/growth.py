"""Grows the tree that promises the most tokens a second.

A pass yields one token for each node on the path that the model takes, so the sum of the nodes' chances
is the number of tokens to expect. The likeliest nodes always form a tree, as no child beats its parent.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ntbench.engine.decoding.speculative.costs import PassCost
from ntbench.engine.decoding.speculative.drafts import Guesses
from ntbench.engine.decoding.speculative.tree import Node


@dataclass(frozen=True)
class TreeBudget:
    verifying: PassCost
    drafting: PassCost
    size: int  # the most nodes, with the root
    depth: int
    trust: float  # scales the draft's confidence, by how well it has guessed so far


def grow(root: Node, guess: Callable[[Sequence[Node]], list[Guesses]], budget: TreeBudget) -> list[Node]:
    """The nodes to verify, each after its parent."""
    nodes = [root]
    size, spent_s = 1, 0.0
    expanded: set[Node] = set()
    frontier = [root] if budget.size > 1 and budget.depth else []
    while frontier:
        expanded.update(frontier)
        spent_s += float(budget.drafting.at(len(frontier)))
        for parent, guesses in zip(frontier, guess(frontier), strict=False):
            path, chance = parent.path, parent.chance * budget.trust
            nodes += [Node(token, path, confidence, chance * confidence) for token, confidence in guesses]
        # The sort is stable, so a parent stays ahead of a child with an equal chance.
        nodes = sorted(nodes, key=lambda node: -node.chance)[: budget.size + 1]
        size, tokens_per_s = _best_size(nodes[: budget.size], budget.verifying, spent_s)
        leaves = [node for node in nodes[:size] if node not in expanded and node.depth < budget.depth]
        left_out = nodes[size].chance if size < len(nodes) else 0.0
        frontier = _worth_expanding(leaves, left_out, tokens_per_s, budget.drafting)
    return nodes[:size]


def _best_size(nodes: Sequence[Node], verifying: PassCost, spent_s: float) -> tuple[int, float]:
    sizes = np.arange(1, len(nodes) + 1)
    rates = np.cumsum([node.chance for node in nodes]) / (spent_s + verifying.at(sizes))
    # One guess is always verified: without it, a draft that lost trust could never win it back.
    size = max(int(rates.argmax()) + 1, min(2, len(nodes)))
    return size, float(rates[size - 1])


def _worth_expanding(
    leaves: list[Node], left_out: float, tokens_per_s: float, drafting: PassCost
) -> list[Node]:
    """The first leaves, as many as add more tokens than their drafting time would yield otherwise."""
    leaves = leaves[: drafting.largest]
    # A leaf's descendants are worth about its own chance, less that of the nodes that they push out.
    gains = np.cumsum([leaf.chance - left_out for leaf in leaves])
    profits = gains - tokens_per_s * drafting.at(np.arange(1, len(leaves) + 1))
    return leaves[: int(np.argmax([0, *profits]))]
