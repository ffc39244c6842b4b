"""Searches for the sublayers whose loss does the least damage for the bytes that it saves.

Damage does not add up. Neighbouring sublayers often cost far less together than apart, because one undoes
what the other did. So the search adds pairs as well as single sublayers, goes past its goal, and then puts
back the sublayers that have become the dearest.
"""

from collections.abc import Callable, Mapping
from itertools import pairwise

from ntbench.common.progress import Progress, silent
from ntbench.engine.models import Sublayer

Sublayers = frozenset[Sublayer]
Damage = Callable[[Sublayers, Sublayers], float]
"""The damage of skipping some sublayers, after a change that adds others to them or takes some away."""

_TRIALS_PER_STEP = 12
_OVERSHOOT = 1.2
# A move that has not been measured in its present surroundings is hoped to cost this share of the estimate.
_HOPE = 0.7
_NEIGHBOURS = 2


def least_damaging(
    sizes: Mapping[Sublayer, int], wanted_bytes: float, damage: Damage, progress: Progress = silent
) -> Sublayers:
    """Sublayers that save about `wanted_bytes`. `sizes` is in the order of the pass."""
    search = _Search(sizes, damage)
    for done, sublayer in enumerate(sizes):
        progress("Trying each sublayer", done, len(sizes))
        search.measure(frozenset([sublayer]))
    progress("Trying each sublayer", 1, 1)
    far_bytes = _OVERSHOOT * wanted_bytes
    while search.add(far_bytes):
        progress("Searching", min(search.saved_bytes, far_bytes), 1.1 * far_bytes)  # the rest puts back
    while search.saved_bytes > wanted_bytes:
        search.put_back()
    while search.add(wanted_bytes):
        pass
    progress("Searching", 1, 1)
    return search.chosen


class _Search:
    def __init__(self, sizes: Mapping[Sublayer, int], damage: Damage) -> None:
        self.chosen: Sublayers = frozenset()
        self._sizes = sizes
        self._damage = damage
        self._so_far = 0.0
        self._estimates: dict[Sublayers, float] = {}  # the damage that each move added when it was last tried

    @property
    def saved_bytes(self) -> int:
        return self._bytes(self.chosen)

    def measure(self, move: Sublayers) -> float:
        """The damage per byte that skipping `move` as well would add."""
        self._estimates[move] = self._damage(self.chosen, move) - self._so_far
        return self._estimates[move] / self._bytes(move)

    def add(self, goal_bytes: float) -> bool:
        """Make the best of the most promising moves that fit the goal, if there is one."""
        left = [sublayer for sublayer in self._sizes if sublayer not in self.chosen]
        room = goal_bytes - self.saved_bytes + min(self._sizes.values()) / 2
        moves = [*(frozenset([sublayer]) for sublayer in left), *map(frozenset, pairwise(left))]
        moves = [move for move in moves if self._bytes(move) < room]
        if not moves:
            return False
        moves.sort(key=lambda move: self._estimate(move) / self._bytes(move))
        best = min(moves[:_TRIALS_PER_STEP], key=self.measure)
        self._so_far += self._estimates[best]
        self.chosen |= best
        first, last = left.index(min(best)), left.index(max(best))
        near = set(left[max(0, first - _NEIGHBOURS) : last + _NEIGHBOURS + 1])
        for move in self._estimates:
            if move & near and not move & best:
                self._estimates[move] *= _HOPE
        return True

    def put_back(self) -> None:
        """Run again the sublayer that mends the most damage per byte."""
        without = {
            sublayer: self._damage(self.chosen, frozenset([sublayer])) for sublayer in sorted(self.chosen)
        }
        dearest = max(
            without, key=lambda sublayer: (self._so_far - without[sublayer]) / self._sizes[sublayer]
        )
        self._estimates[frozenset([dearest])] = self._so_far - without[dearest]
        self.chosen, self._so_far = self.chosen - {dearest}, without[dearest]

    def _estimate(self, move: Sublayers) -> float:
        if move in self._estimates:
            return self._estimates[move]
        return _HOPE * sum(self._estimates[frozenset([sublayer])] for sublayer in move)

    def _bytes(self, sublayers: Sublayers) -> int:
        return sum(self._sizes[sublayer] for sublayer in sublayers)
