import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ntbench.common.errors import InputError
from ntbench.engine.assembly import open_engine
from ntbench.engine.evaluation.quality import compare_predictions
from ntbench.engine.evaluation.scoring import predictions
from ntbench.engine.evaluation.texts import builtin_text
from ntbench.engine.layer_skip import calibration, trials
from ntbench.engine.layer_skip.search import least_damaging
from ntbench.engine.layer_skip.skip import choose_and_price, choose_skipped, whole_layers
from ntbench.engine.layer_skip.trials import DamageTrials, layer_cosines
from ntbench.engine.models import Sublayer, open_model
from ntbench.engine.settings import Settings, Skip
from ntbench.engine.tokenizer.tokenizer import Tokenizer
from tests.models import smollm2

CPU = Settings(backend="cpu", threads=1, context=256)
ORACLE = Path(__file__).parents[4] / "shared/oracle/skip.json"
TEXT = builtin_text("calibration")[:200]
TOKENS = list(range(3, 103))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "ntbench/calibration"


@pytest.mark.skipif(not ORACLE.exists(), reason="the reference figures are not part of the repository")
def test_cosines_perplexity_and_kl_agree_with_transformers():
    oracle = json.loads(ORACLE.read_text())
    tokens, result = oracle["token_ids"], oracle["results"][2]
    with open_engine(open_model(smollm2("f16")), Settings(backend="cpu")) as engine:
        assert layer_cosines(engine.sequence, tokens) == pytest.approx(oracle["cosines"], abs=0.005)
        full = list(predictions(engine.sequence, tokens[:-1]))
        lossy = predictions(engine.sequence, tokens[:-1], whole_layers(result["skip"]))
        quality = compare_predictions(full, lossy, tokens[1:])
    for name in ("perplexity", "kl", "top1"):
        assert getattr(quality, name) == pytest.approx(result[name], rel=0.02)


def test_a_real_model_loses_middle_layers_and_is_told_the_price(real):
    skipped, price = choose_and_price(real, CPU, Skip(0.1))
    assert real.sublayer_bytes(*skipped) / real.sublayer_bytes(*real.sublayers) == pytest.approx(0.1)
    assert all(2 <= sublayer.layer <= 27 for sublayer in skipped)
    assert 0.3 < price.kl < 0.9
    assert choose_and_price(real, CPU, Skip(0.1)) == (skipped, price)


def test_fraction_and_threshold_take_the_layers_with_the_highest_cosines(tiny):
    with open_engine(tiny, replace(CPU, batch=32)) as engine:
        cosines = layer_cosines(engine.sequence, Tokenizer(tiny).encode(TEXT))
    *_, third, second, first = np.argsort(cosines).tolist()
    threshold = (cosines[second] + cosines[third]) / 2
    for skip in (Skip(0.25), Skip(0.31), Skip(0.2), Skip(threshold=threshold)):
        assert choose_skipped(tiny, CPU, replace(skip, text=TEXT)) == whole_layers([first, second])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["cosine", "damage"])
def test_a_second_choice_loads_nothing_unless_the_text_differs(tiny, cache, monkeypatch, method):
    skip = Skip(0.25, method=method, text=TEXT)
    skipped = choose_skipped(tiny, CPU, skip)
    assert tiny.sublayer_bytes(*skipped) / tiny.sublayer_bytes(*tiny.sublayers) == pytest.approx(
        0.25, abs=0.03
    )
    monkeypatch.setattr(calibration, "open_engine", lambda *_, **__: 1 / 0)
    assert choose_skipped(tiny, CPU, skip) == skipped
    with pytest.raises(ZeroDivisionError):
        choose_skipped(tiny, CPU, replace(skip, text=TEXT + "."))


@pytest.mark.parametrize(
    "content", [b"", b"\xff", b"[]", b'{"cosines": [1]}', b'{"cosines": "12345678"}', b'{"cosines": [NaN]}']
)
def test_a_damaged_cache_is_measured_again(tiny, cache, content):
    skipped = choose_skipped(tiny, CPU, Skip(0.25, text=TEXT))
    (path,) = cache.iterdir()
    path.write_bytes(content)
    assert choose_skipped(tiny, CPU, Skip(0.25, text=TEXT)) == skipped


def test_a_cache_that_cannot_be_written_only_costs_time(tiny, cache):
    cache.parent.touch()
    assert len(choose_skipped(tiny, CPU, Skip(0.25, text=TEXT))) == 4


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"fraction": 25}, "fraction of 25"),
        ({"fraction": -0.1}, "fraction of -0.1"),
        ({"fraction": math.nan}, "fraction of nan"),
        ({"fraction": 0.99}, "leaves none"),
        ({"threshold": 98}, "cannot be 98"),
        ({"fraction": 0.1, "threshold": 0.9}, "not both"),
        ({"threshold": 0.9, "method": "damage"}, "no threshold"),
        ({"fraction": 0.1, "method": "random"}, "'random'"),
        ({"fraction": 0.1, "text": "Hello"}, "at least 64"),
        ({"fraction": 0.1, "text": ""}, "at least 64"),
    ],
)
def test_an_impossible_skip_is_refused(tiny, asked, cause):
    with pytest.raises(InputError, match=cause):
        choose_skipped(tiny, CPU, Skip(**asked))


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint_bytes", [2**19, 2**28])
def test_trials_that_share_hidden_states_measure_what_a_fresh_one_does(tiny, monkeypatch, checkpoint_bytes):
    monkeypatch.setattr(trials, "_CHECKPOINT_BYTES", checkpoint_bytes)
    random, skipped = np.random.default_rng(0), frozenset()
    with open_engine(tiny, replace(CPU, batch=64, resident_share=0.5)) as engine:
        shared = DamageTrials(engine.sequence, TOKENS)
        for step in range(16):
            change = frozenset([tiny.sublayers[random.integers(len(tiny.sublayers))]])
            fresh = DamageTrials(engine.sequence, TOKENS).damage(frozenset(), skipped ^ change)
            assert shared.damage(skipped, change) == fresh
            assert (fresh > 0) == bool(skipped ^ change)
            skipped ^= change if step % 3 == 0 else frozenset()


@given(
    sublayers=st.lists(st.tuples(st.integers(10, 40), st.floats(0, 1)), min_size=1, max_size=20),
    fraction=st.floats(0, 0.99),
)
def test_the_search_ends_near_the_wanted_saving(sublayers, fraction):
    sizes = {Sublayer(layer, "ffn"): size for layer, (size, _) in enumerate(sublayers)}
    wanted = fraction * sum(sizes.values())
    chosen = least_damaging(
        sizes, wanted, lambda now, change: sum(sublayers[b.layer][1] for b in now ^ change)
    )
    assert wanted - max(sizes.values()) < sum(map(sizes.get, chosen)) < wanted + min(sizes.values()) / 2


def test_the_search_weighs_damage_by_bytes_and_finds_neighbours_that_cancel():
    sublayers = sorted(whole_layers(range(6)))
    sizes = {sublayer: 1 if sublayer.kind == "attention" else 3 for sublayer in sublayers}
    cheap_per_byte, pair = Sublayer(0, "ffn"), {Sublayer(3, "ffn"), Sublayer(4, "attention")}

    def damage(now, change):
        skipped = now ^ change
        alone = sum(1.5 if sublayer == cheap_per_byte else sizes[sublayer] for sublayer in skipped)
        return alone + 0.1 * len(skipped & pair) - 3 * (pair <= skipped) + 0.5 * len(skipped - pair)

    assert least_damaging(sizes, 7, damage) == {cheap_per_byte, *pair}
