from itertools import takewhile

import numpy as np
import pytest

import ntbench
from ntbench.engine.assembly import open_engine
from ntbench.engine.decoding.generate import generate
from ntbench.engine.models import open_model
from ntbench.engine.planning.machine import find_gpu
from ntbench.engine.sequence import TokenSequence
from ntbench.engine.settings import Settings
from tests.engine.placements import STREAMED, logits_of, two_texts_in_turns
from tests.models import smollm2, tiny_model
from tests.reference.test_transformers import ORACLE, SAFE_MARGIN

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_gpu(), reason="there is no NVIDIA GPU")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return open_model(tiny_model(tmp_path_factory.mktemp("model") / "tiny.gguf", "q4_k_m"))


@pytest.fixture(scope="module")
def resident_logits(model):
    return logits_of(model, "cuda")


def relative_error(logits, reference):
    return np.linalg.norm(logits - reference) / np.linalg.norm(reference)


@pytest.mark.parametrize("placement", STREAMED)
def test_every_source_and_placement_gives_the_same_bits(model, resident_logits, placement):
    assert np.array_equal(logits_of(model, "cuda", **STREAMED[placement]), resident_logits)


@pytest.mark.parametrize("offload", ["stream", "cpu", "auto"])
def test_any_offload_gives_the_cpus_logits(model, offload):
    logits = logits_of(model, "cuda", exact=True, offload=offload, **STREAMED["three tiers"])
    assert relative_error(logits, logits_of(model, "cpu", exact=True)) < 1e-3


def test_fast_kernels_beside_the_cpu_stay_near_the_exact_ones(model):
    logits = logits_of(model, "cuda", offload="cpu", **STREAMED["three tiers"])
    assert relative_error(logits, logits_of(model, "cpu", exact=True)) < 0.05


def test_greedy_decoding_from_shortlists_takes_the_largest_logit(model):
    with open_engine(model, Settings(backend="cuda", context=64)) as engine:
        tokens = [token for new in generate(engine.sequence, [5], 12) for token in new]
        engine.sequence.truncate(0)
        assert tokens == [engine.sequence.extend([token]).argmax() for token in (5, *tokens[:-1])]


def test_two_sequences_do_not_share_a_recorded_graph(model):
    with open_engine(model, Settings(backend="cuda", context=64)) as engine:
        np.testing.assert_array_equal(
            *two_texts_in_turns(engine.sequence, TokenSequence(engine.sequence.transformer))
        )


@pytest.mark.parametrize("draft", [None, "lookup", "model"])
def test_a_loaded_model_reuses_its_prefix_and_gives_its_vram_back(model, draft):
    path = model.paths[0]
    with ntbench.load(path, backend="cuda", draft=path if draft == "model" else draft) as llm:
        first = llm.generate("Once upon a time", max_tokens=24)
        again = llm.generate("Once upon a time there", max_tokens=24)
        free_bytes = find_gpu().free_bytes
    assert len(first.token_ids) == len(again.token_ids) == 24
    assert again.cached_tokens >= len(first.prompt_ids)
    assert find_gpu().free_bytes > free_bytes


def greedy_ids(model, **settings):
    """For each of the oracle's prompts, up to the first step whose margin is under 0.05."""
    with open_engine(model, Settings(**settings)) as engine:
        for case in ORACLE:
            count = len(list(takewhile(lambda margin: margin >= SAFE_MARGIN, case["margins"])))
            passes = generate(engine.sequence, case["prompt_ids"], count) if count else []
            yield [token for new in passes for token in new]


def test_the_real_model_gives_the_cpus_tokens_resident_and_streamed():
    model = open_model(smollm2("f16"))
    on_cpu = list(greedy_ids(model, backend="cpu"))
    assert sum(map(len, on_cpu)) > 100
    for placement in ({}, STREAMED["ram"], STREAMED["three tiers"]):
        assert list(greedy_ids(model, backend="cuda", **placement)) == on_cpu
