"""Stripes a model over its drives. The stream is all of its tensors end to end, each padded to a page."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from ntbench.common.sizes import MIB
from ntbench.engine.backends.memory import PAGE_BYTES

# Long enough for full-sized commands, and short enough that even a small ring keeps every drive busy.
_MEAN_SHARE_BYTES = MIB
_FEWEST_STRIPES = 16


class DriveRange(NamedTuple):
    """Bytes that are contiguous both in the stream and on one drive."""

    drive: int
    offset: int
    size_bytes: int
    done_bytes: int  # how much of the requested range comes before this one


def shares_for(stream_bytes: int, rates: Sequence[float]) -> tuple[int, ...]:
    """Each drive's bytes of a stripe: whole pages, in proportion to its rate."""
    if len(rates) == 1:
        return (stream_bytes,)
    stripe_pages = min(_MEAN_SHARE_BYTES * len(rates), stream_bytes / _FEWEST_STRIPES) / PAGE_BYTES
    return tuple(max(1, round(stripe_pages * rate / sum(rates))) * PAGE_BYTES for rate in rates)


def part_bytes(stream_bytes: int, shares_bytes: Sequence[int], drive: int) -> int:
    return -(-stream_bytes // sum(shares_bytes)) * shares_bytes[drive]


class Striping:
    """The stream is cut into stripes. A drive stores its shares of them end to end, from its start."""

    def __init__(self, shares_bytes: Sequence[int], starts: Sequence[int]) -> None:
        self._shares_bytes = shares_bytes
        self._starts = starts
        self._ends = list(accumulate(shares_bytes))

    def ranges(self, position: int, size_bytes: int) -> Iterator[DriveRange]:
        done_bytes = 0
        while done_bytes < size_bytes:
            stripe, within = divmod(position + done_bytes, self._ends[-1])
            drive = bisect_right(self._ends, within)
            left_in_share = self._ends[drive] - within
            offset = self._starts[drive] + (stripe + 1) * self._shares_bytes[drive] - left_in_share
            range_bytes = min(left_in_share, size_bytes - done_bytes)
            yield DriveRange(drive, offset, range_bytes, done_bytes)
            done_bytes += range_bytes
