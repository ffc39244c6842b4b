"""The eviction policy alone, with made-up contents in place of experts."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ntbench.engine.weights.experts.cache import NONE, ExpertCache


def run_pass(cache, keys, uses=1, tokens=1):
    """Yields each wave's keys and placements."""
    keys = np.asarray(keys, np.int32)
    cache.begin_pass()
    for first in range(0, len(keys), cache.wave):
        wave = keys[first : first + cache.wave]
        yield wave.tolist(), cache.place(wave, np.full(len(wave), uses), tokens).tolist()
    cache.end_layer(0, cache.keys)


def hit_share(cache, passes, tiers=("vram_hits",)):
    before = cache.tally()
    for keys in passes:
        list(run_pass(cache, keys))
    hits = sum(getattr(cache.tally(), tier) - getattr(before, tier) for tier in tiers)
    return hits / sum(map(len, passes))


def skewed_passes(count, keys=1000, used=40, seed=0):
    random, chances = np.random.default_rng(seed), 1 / np.arange(5, keys + 5)
    return [np.sort(random.choice(keys, used, False, chances / chances.sum())) for _ in range(count)]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sampled_from([0, 2, 3, 9, 40]), st.integers(2, 70), st.integers(0, 2**16))
def test_a_slot_always_holds_what_the_cache_says_and_is_never_taken_from_the_last_wave(
    vram_slots, ram_slots, seed
):
    cache, random = ExpertCache(60, vram_slots, ram_slots, 2), np.random.default_rng(seed)
    vram, ram = {}, {}
    for _ in range(25):
        in_use = set()
        for keys, placements in run_pass(cache, random.choice(60, random.integers(1, 30), False)):
            used, written = set(), []
            for key, (_, ram_slot, _, reads) in zip(keys, placements, strict=True):
                if reads:
                    ram[ram_slot] = key
                    written.append(("ram", ram_slot))
            for vram_slot, ram_slot, spill_slot, _ in placements:
                if spill_slot != NONE:
                    ram[spill_slot] = vram[vram_slot]
                    written.append(("ram", spill_slot))
                if NONE not in (vram_slot, ram_slot):
                    vram[vram_slot] = ram[ram_slot]
                    written.append(("vram", vram_slot))
                used |= {("vram", vram_slot), ("ram", ram_slot), ("ram", spill_slot)}
            assert [vram[place[0]] if vram_slots else ram[place[1]] for place in placements] == keys
            assert len(set(written)) == len(written)
            assert in_use.isdisjoint(written)
            in_use = used


def test_a_cache_smaller_than_one_tokens_experts_still_hits():
    """Plain LRU hits nothing here."""
    assert hit_share(ExpertCache(1000, 30, 1000, 4), skewed_passes(200)) > 0.1


def test_vram_and_ram_add_up_to_one_cache():
    passes, both = skewed_passes(500), ("vram_hits", "ram_hits")
    split, whole = ExpertCache(1000, 200, 200, 4), ExpertCache(1000, 0, 400, 4)
    for cache in (split, whole):
        hit_share(cache, passes[:200])
    assert hit_share(split, passes[200:], both) == pytest.approx(
        hit_share(whole, passes[200:], both), abs=0.03
    )


def test_a_prompt_that_touches_every_expert_does_not_flush_the_cache():
    passes, shares = skewed_passes(305), []
    for has_prompt in (False, True):
        cache = ExpertCache(1000, 400, 1000, 4)
        hit_share(cache, passes[:300])
        if has_prompt:
            list(run_pass(cache, range(1000), uses=160, tokens=4096))
        shares.append(hit_share(cache, passes[300:]))
    assert shares[1] > shares[0] - 0.07


def test_a_pass_that_is_forgotten_leaves_only_what_was_there_before():
    cache = ExpertCache(20, 10, 20, 2)
    hit_share(cache, [[1, 2]])
    hit_share(cache, [[2, 3]])
    cache.forget_pass()
    assert hit_share(cache, [[1, 2, 3]], ("drive_reads",)) == pytest.approx(1 / 3)
