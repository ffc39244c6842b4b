"""A tree of guessed continuations, and how its nodes run in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ntbench.engine.backends.base import Floats
from ntbench.engine.models import Sublayer
from ntbench.engine.sequence import TokenSequence


@dataclass(eq=False, slots=True)
class Node:
    """A guessed token. The root is the last token that is certain."""

    token: int
    ancestors: tuple["Node", ...] = field(default=(), repr=False)  # from the root down
    confidence: float = 1.0  # the draft's own estimate that this token follows its parent
    chance: float = 1.0  # that the model takes the whole path to here; never above the parent's

    @property
    def depth(self) -> int:
        return len(self.ancestors)

    @property
    def path(self) -> tuple["Node", ...]:
        return (*self.ancestors, self)

    def history(self, certain: Sequence[int]) -> list[int]:
        """The text up to and including this node, given the text up to and including the root."""
        return [*certain, *(node.token for node in self.path[1:])]


def run_nodes(
    sequence: TokenSequence,
    nodes: Sequence[Node],
    cached: Sequence[Node] = (),
    sublayers: Sequence[Sublayer] | None = None,
    shortlist: bool = False,
) -> Floats:
    """The logits after each node, which sees the certain text and its own ancestors only.

    `cached` are the nodes in the first scratch rows. With `nodes` they include every ancestor,
    each before its children.
    """
    columns = {node: column for column, node in enumerate((*cached, *nodes))}
    mask = np.zeros((len(nodes), len(columns)), np.bool_)
    for row, node in enumerate(nodes):
        parent = columns[node.ancestors[-1]] if node.ancestors else -1
        if parent >= len(cached):
            mask[row] = mask[parent - len(cached)]
        else:
            mask[row, [columns[seen] for seen in node.ancestors]] = True
        mask[row, len(cached) + row] = True
    return sequence.forward(
        sequence.transformer.embed([node.token for node in nodes]),
        len(cached),
        depths=[node.depth for node in nodes],
        mask=None if mask.all() and len(nodes) == 1 else mask,
        outputs=len(nodes),
        sublayers=sublayers,
        shortlist=shortlist,
    )
