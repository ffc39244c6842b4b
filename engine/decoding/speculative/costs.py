"""What a pass costs by its number of tokens, which decides how large a tree is worth verifying."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ntbench.engine.decoding.speculative.tree import Node, run_nodes
from ntbench.engine.models import Sublayer
from ntbench.engine.sequence import TokenSequence

# No tree wins back a pass that takes this many times as long as one token's.
_HOPELESS_RATIO = 4
_QUICK_PASS_S = 0.05
_SLOW_PASS_S = 1.0


@dataclass(frozen=True)
class PassCost:
    """The time of a pass at some ascending sizes. No pass is larger than the last."""

    sizes: tuple[int, ...]
    elapsed_s: tuple[float, ...]

    @classmethod
    def flat(cls, largest: int, elapsed_s: float) -> "PassCost":
        return cls((largest,), (elapsed_s,))

    @property
    def largest(self) -> int:
        return self.sizes[-1]

    def at(self, sizes: ArrayLike) -> NDArray[np.float64]:
        return np.asarray(np.interp(np.asarray(sizes), self.sizes, self.elapsed_s))


def time_pass(sequence: TokenSequence, size: int, sublayers: Sequence[Sublayer] | None = None) -> float:
    """The seconds that a tree of `size` tokens takes after the sequence, which stays as it is."""
    root = Node(0)
    vocabulary = sequence.transformer.model.config.vocabulary
    nodes = [root, *(Node(token % vocabulary, (root,)) for token in range(1, size))]
    started = time.perf_counter()
    run_nodes(sequence, nodes, sublayers=sublayers)
    return time.perf_counter() - started


def measure_cost(
    sequence: TokenSequence, largest: int, sublayers: Sequence[Sublayer] | None = None
) -> PassCost:
    """Time ever larger passes: several times if they are quick, and fewer sizes if they are slow."""
    sequence.truncate(0)
    largest = min(largest, sequence.batch, sequence.context)
    time_pass(sequence, 1, sublayers)  # the first pass fills the ring and compiles kernels
    sizes, times = [1], [_best_time(sequence, 1, sublayers)]
    while sizes[-1] < largest and times[-1] < _HOPELESS_RATIO * times[0]:
        sizes.append(min(largest, sizes[-1] * (4 if times[0] > _SLOW_PASS_S else 2)))
        times.append(_best_time(sequence, sizes[-1], sublayers))
    # Noise only ever adds time, and a smaller pass cannot really cost more than a larger one.
    return PassCost(tuple(sizes), tuple(np.minimum.accumulate(times[::-1])[::-1].tolist()))


def _best_time(sequence: TokenSequence, size: int, sublayers: Sequence[Sublayer] | None) -> float:
    times = [time_pass(sequence, size, sublayers)]
    while len(times) < 3 and min(times) < _QUICK_PASS_S:
        times.append(time_pass(sequence, size, sublayers))
    return min(times)
