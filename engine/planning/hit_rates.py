"""Estimates how often a warm expert cache hits, from its size alone."""

from statistics import NormalDist
from typing import NamedTuple

_NORMAL = NormalDist()


class _Fit(NamedTuple):
    """In probits, the hit rate is `base + sparsity * probit(1 - used / count) + slope * probit(share)`."""

    base: float
    sparsity: float
    slope: float


# Both come from replays through `ExpertCache`. The real routes are those of Kimi-Linear and OLMoE.
_REAL = _Fit(0.11, 0.66, 0.92)
_SYNTHETIC = _Fit(0.78, 0.55, 1.18)  # a large cache catches more of these than of real ones
_MOST_SLOTS_HIT = 0.55  # by one token; this binds where the cache holds under two tokens' experts


def hit_rate(cache_share: float, used_share: float, synthetic: bool) -> float:
    """The cache holds `cache_share` of all experts, and each token uses `used_share` of them."""
    if not 0 < cache_share < 1 or used_share >= 1:
        return min(1.0, cache_share)
    fit = _SYNTHETIC if synthetic else _REAL
    probit = fit.base - fit.sparsity * _NORMAL.inv_cdf(used_share) + fit.slope * _NORMAL.inv_cdf(cache_share)
    return max(cache_share, min(_NORMAL.cdf(probit), _MOST_SLOTS_HIT * cache_share / used_share))
