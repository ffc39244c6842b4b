import pytest
from hypothesis import given
from hypothesis import strategies as st

from ntbench.common.sizes import GIB
from ntbench.engine.staging.striping import Striping, part_bytes, shares_for

PAGE = 4096
BANDWIDTHS = st.lists(st.floats(1e8, 15e9), min_size=1, max_size=4)


@given(pages=st.integers(1, 400), bandwidths=BANDWIDTHS, data=st.data())
def test_ranges_match_striping_page_by_page(pages, bandwidths, data):
    shares = shares_for(pages * PAGE, bandwidths)
    starts = [GIB * drive for drive in range(len(bandwidths))]
    dealt, ends = [], list(starts)
    while len(dealt) < pages:
        for drive, share in enumerate(shares):
            dealt += [(drive, ends[drive] + offset) for offset in range(0, share, PAGE)]
            ends[drive] += share
    assert ends == [start + part_bytes(pages * PAGE, shares, drive) for drive, start in enumerate(starts)]

    first = data.draw(st.integers(0, pages - 1))
    count = data.draw(st.integers(1, pages - first))
    found = {
        run.done_bytes + offset: (run.drive, run.offset + offset)
        for run in Striping(shares, starts).ranges(first * PAGE, count * PAGE)
        for offset in range(0, run.size_bytes, PAGE)
    }
    assert found == {page * PAGE: dealt[first + page] for page in range(count)}


@given(bandwidths=BANDWIDTHS)
def test_shares_of_a_large_model_follow_the_bandwidths(bandwidths):
    shares = shares_for(40 * GIB, bandwidths)
    for share, bandwidth in zip(shares, bandwidths, strict=True):
        assert share / sum(shares) == pytest.approx(bandwidth / sum(bandwidths), abs=0.005)
