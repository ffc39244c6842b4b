"""Mixtures of experts on a real GPU: the caches, the mailboxes and the CPU's share."""

import time
from dataclasses import replace

import numpy as np
import pytest

from ntbench.engine.assembly import open_engine
from ntbench.engine.models import open_model
from ntbench.engine.planning.machine import find_gpu
from ntbench.engine.settings import Settings
from ntbench.engine.weights.experts.reader import ExpertReader
from ntbench.engine.weights.experts.service import MailboxService
from tests.engine.backends.rig import relative_error
from tests.engine.placements import EXPERT_CACHES, exercise_experts, tiny_mixture
from tests.models import tiny_model

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_gpu(), reason="there is no NVIDIA GPU")]
BASE = Settings(backend="cuda", context=96, batch=8, threads=2)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return open_model(tiny_mixture(tmp_path_factory.mktemp("model") / "tiny.gguf"))


@pytest.fixture(scope="module")
def resident_logits(model):
    return run(model)[0]


def run(model, **settings):
    with open_engine(model, replace(BASE, **settings)) as engine:
        return exercise_experts(engine.sequence), engine.expert_counts()


@pytest.mark.parametrize("cache", EXPERT_CACHES)
def test_every_cache_and_source_gives_the_same_bits(model, resident_logits, cache):
    assert np.isfinite(resident_logits).all()
    assert np.array_equal(run(model, **EXPERT_CACHES[cache])[0], resident_logits)


def test_a_graph_survives_misses_and_spills(model, monkeypatch):
    serve, called_off = MailboxService.serve, []
    monkeypatch.setattr(
        MailboxService, "serve", lambda self: (serve(self), called_off.append(self.mailboxes.called_off))
    )
    counts = run(model, **EXPERT_CACHES["three tiers"])[1]
    assert len(called_off) > 12
    assert not any(called_off)
    assert counts.spilled_bytes


@pytest.mark.parametrize("architecture", ["qwen3moe", "granitemoe", "llama"])
@pytest.mark.parametrize("quant", ["f16", "q8_0"])
def test_each_family_gives_the_cpus_logits(tmp_path, architecture, quant):
    model = open_model(
        tiny_model(tmp_path / "tiny.gguf", quant, architecture=architecture, experts=4, experts_used=4)
    )
    reference = run(model, backend="cpu", exact=True)[0]
    assert relative_error(run(model, exact=True, resident_share=0.5)[0], reference) < 1e-3
    assert relative_error(run(model, resident_share=0.5)[0], reference) < 1e-2


@pytest.mark.parametrize("offload", ["auto", "cpu"])
def test_the_cpus_share_is_right_and_the_same_each_time(model, offload):
    settings = {"exact": True, "resident_share": 0.2, "ram_share": 0.6}
    (first, counts), (second, _) = (run(model, offload=offload, **settings) for _ in range(2))
    assert counts.on_cpu
    assert np.array_equal(first, second)
    assert relative_error(first, run(model, **settings)[0]) < 1e-3


@pytest.mark.parametrize("fault", ["stall", "interrupt"])
def test_the_gpu_never_waits_for_ever(model, resident_logits, monkeypatch, fault):
    def once(self, count):
        monkeypatch.undo()
        if fault == "interrupt":
            raise KeyboardInterrupt
        time.sleep(1.3)
        self.finish(count)

    with open_engine(model, replace(BASE, **EXPERT_CACHES["three tiers"])) as engine:
        engine.sequence.prefill(range(5, 45))
        monkeypatch.setattr(ExpertReader, "finish", once)
        if fault == "interrupt":
            with pytest.raises(KeyboardInterrupt):
                engine.sequence.extend([100])
        assert np.array_equal(engine.sequence.extend([100]), resident_logits[1])
        assert np.array_equal(exercise_experts(engine.sequence), resident_logits)
