from collections import deque
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from ntbench.engine.weights.ring import Ring


@given(st.lists(st.integers(1, 100), max_size=200))
def test_a_ring_never_hands_out_a_byte_twice_and_never_sticks(sizes):
    ring, held = Ring(100), deque()
    for size in sizes:
        while (start := ring.claim(size)) is None:
            held.popleft()  # fails if an empty ring says no
            ring.release_oldest()
        held.append((start, start + size))
        assert start >= 0
        assert start + size <= 100
        assert all(first[1] <= second[0] for first, second in pairwise(sorted(held)))


def test_a_ring_is_filled_to_the_last_byte():
    ring = Ring(100)
    assert [ring.claim(25) for _ in range(5)] == [0, 25, 50, 75, None]
    ring.release_oldest()
    assert [ring.claim(25), ring.claim(1)] == [0, None]
