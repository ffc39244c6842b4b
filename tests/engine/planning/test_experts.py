"""The estimate of hit rates, against replays through the real eviction policy."""

import json
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType, dequantize
from hypothesis import given
from hypothesis import strategies as st

from ntbench.engine.models import open_model
from ntbench.engine.models.config import ModelConfig
from ntbench.engine.planning import Bandwidths, make_plans
from ntbench.engine.planning.hit_rates import hit_rate
from ntbench.engine.settings import Settings
from ntbench.engine.synth.routing import TokenWalk
from ntbench.engine.weights.experts.cache import ExpertCache
from tests.models import TINY, tiny_model

TRACES = Path(__file__).parents[4] / "shared" / "routing"


def replay(routes, count, vram_share, ram_share):
    """The shares of hits in VRAM and in either memory, over the second half of [token][layer][used]."""
    _, layers, used = routes.shape
    keys = routes + count * np.arange(layers)[:, None]
    cache = ExpertCache(layers * count, *(int(s * layers * count) for s in (vram_share, ram_share)), used)
    tallies = []
    for half in np.array_split(keys, 2):
        for token in half:
            for index, layer in enumerate(token):
                for first in range(0, used, cache.wave):
                    wave = layer[first : first + cache.wave]
                    cache.place(wave, np.ones_like(wave))
                cache.end_layer(index * count, count)
        tallies.append(cache.tally()[:3])
    vram, ram, drive = np.subtract(*tallies[::-1])
    return vram / (vram + ram + drive), (vram + ram) / (vram + ram + drive)


def synthetic_routes(count, used, layers, tokens=300):
    config = ModelConfig("qwen3moe", **TINY | {"hidden": 1024})
    embedding = dequantize(TokenWalk(config, 0).embedding(0, tokens), GGMLQuantizationType.Q8_0)
    routers = np.random.default_rng(0).standard_normal((config.hidden, layers * count), np.float32)
    logits = (embedding.reshape(tokens, -1) @ routers).reshape(tokens, layers, count)
    return np.argpartition(-logits, used)[..., :used]


@pytest.mark.parametrize(("count", "used", "layers"), [(512, 10, 8), (128, 8, 16), (32, 8, 32)])
def test_the_estimate_follows_synthetic_routes_with_the_two_caches_added_up(count, used, layers):
    routes = synthetic_routes(count, used, layers)
    for vram, ram in ((0.1, 0.15), (0.2, 0.3)):
        expected = [hit_rate(share, used / count, synthetic=True) for share in (vram, vram + ram)]
        assert replay(routes, count, vram, ram) == pytest.approx(expected, abs=0.07)


@pytest.mark.parametrize(("name", "count"), [("kimi_300", 256), ("olmoe_299", 64)])
def test_the_estimate_follows_real_routes(name, count):
    if not (path := TRACES / f"trace_{name}.jsonl").exists():
        pytest.skip("needs recorded routes")
    routes = np.array([json.loads(line)["layers"] for line in path.read_text().splitlines()])
    for share in (0.1, 0.2, 0.47):
        expected = hit_rate(share, 8 / count, synthetic=False)
        assert replay(routes, count, 0, share)[1] == pytest.approx(expected, abs=0.03)


@given(st.floats(0, 1), st.floats(0, 1), st.floats(1e-3, 1), st.booleans())
def test_a_larger_cache_is_never_expected_to_hit_less(one, other, used_share, synthetic):
    small, large = (hit_rate(share, used_share, synthetic) for share in sorted((one, other)))
    assert min(one, other) <= small <= large + 1e-12
    assert large <= 1


def test_misses_add_their_time_to_that_of_a_resident_model(tmp_path):
    model = open_model(tiny_model(tmp_path / "a.gguf", architecture="qwen3moe", experts=32))
    bandwidths = Bandwidths(drive_bytes_per_s=1e9, link_bytes_per_s=2e9, vram_bytes_per_s=1e12)
    resident, in_ram, on_drive = (
        make_plans(model, Settings("cuda", 2, 2**32, 2**30, resident_share=vram, ram_share=ram)).model
        for vram, ram in ((1, 1), (0.25, 1), (0.25, 0.25))
    )
    assert (resident.all_resident, resident.traffic.link, in_ram.traffic.drive) == (True, 0, 0)
    assert 0 < on_drive.traffic.drive < on_drive.traffic.link == in_ram.traffic.link
    assert on_drive.experts.held == (0.25, 0.25, 0.5)
    waits_s = on_drive.traffic.drive / 1e9 + on_drive.traffic.link / 2e9
    assert on_drive.predicted_pass_s(bandwidths) > resident.predicted_pass_s(bandwidths) + waits_s
