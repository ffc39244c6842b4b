"""Mixtures of experts behind caches, on the CPU and on the fake GPU."""

import errno
import os
import shutil
import time
from dataclasses import replace

import numpy as np
import pytest

from ntbench.common.errors import NtbenchError
from ntbench.engine.assembly import open_engine
from ntbench.engine.llm import LLM
from ntbench.engine.models import Sublayer, open_model
from ntbench.engine.settings import Settings
from ntbench.engine.sources.aio import AioQueue
from ntbench.engine.weights.experts.reader import ExpertReader
from ntbench.engine.weights.experts.waves import Waves
from tests.engine.fake_gpu import FakeGpu
from tests.engine.placements import EXPERT_CACHES, exercise_experts, tiny_mixture

BASE = Settings(context=96, batch=8, threads=1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return open_model(tiny_mixture(tmp_path_factory.mktemp("model") / "tiny.gguf"))


@pytest.fixture(scope="module")
def resident_logits(model):
    logits, counts = run(model, "cpu")
    assert np.isfinite(logits).all()
    assert counts.shares() == {"vram_hits": 0, "ram_hits": 1, "drive_reads": 0}
    return logits


@pytest.fixture(params=["cpu", "cuda"])
def backend(request, monkeypatch):
    if request.param == "cuda":
        FakeGpu().install(monkeypatch)
    return request.param


def engine_of(model, backend, **settings):
    return open_engine(model, replace(BASE, backend=backend, **settings))


def run(model, backend, **settings):
    with engine_of(model, backend, **settings) as engine:
        return exercise_experts(engine.sequence), engine.expert_counts()


@pytest.mark.parametrize("cache", EXPERT_CACHES)
def test_every_cache_and_source_gives_the_same_bits(model, resident_logits, backend, cache):
    logits, counts = run(model, backend, **EXPERT_CACHES[cache])
    assert np.array_equal(logits, resident_logits)
    assert sum(counts.shares().values()) == pytest.approx(1)


def test_the_smallest_budget_streams_the_other_weights_too(model, resident_logits):
    with pytest.raises(NtbenchError, match="for an expert cache") as refusal:
        run(model, "cpu", ram_bytes=1000)
    assert "--ram 1M" in refusal.value.fix
    with engine_of(model, "cpu", ram_bytes=700_000) as engine:
        assert engine.plan.tier_bytes("drive")
        assert np.array_equal(exercise_experts(engine.sequence), resident_logits)


@pytest.mark.parametrize("slow_stream", ["upload", "compute"])
@pytest.mark.parametrize("cache", ["two slots", "three tiers"])
def test_no_slot_is_refilled_while_a_slow_stream_needs_it(
    model, resident_logits, monkeypatch, slow_stream, cache
):
    gpu = FakeGpu(slow_stream).install(monkeypatch)
    logits, counts = run(model, "cuda", **EXPERT_CACHES[cache])
    assert np.array_equal(logits, resident_logits)
    assert bool(counts.spilled_bytes) == (cache == "three tiers")
    assert gpu.allocated_bytes == gpu.pinned_bytes == 0


@pytest.mark.parametrize("waiter", ["upload", "compute", "drive"])
def test_the_fake_gpu_notices_each_missing_wait(model, resident_logits, monkeypatch, waiter):
    gpu = FakeGpu(slow_stream="compute" if waiter == "upload" else "upload").install(monkeypatch)
    wait, multiply = gpu.wait_event, Waves._multiply
    monkeypatch.setattr(gpu, "wait_event", lambda name, event: None if name == waiter else wait(name, event))
    if waiter == "drive":
        monkeypatch.setattr(Waves, "_multiply", lambda *arguments: multiply(*arguments) and None)
    # Reads would hold the host back, so there are none unless they are the point.
    with engine_of(model, "cuda", resident_share=0, ram_share=0 if waiter == "drive" else 1) as engine:
        engine.wait_until_filled()

        def races():
            engine.sequence.truncate(0)
            return not np.array_equal(engine.sequence.prefill(range(5, 45)), resident_logits[0])

        assert any(races() for _ in range(20))


def test_ram_that_is_not_pinned_gives_the_same_bits(model, resident_logits, monkeypatch):
    FakeGpu(pin_limit_bytes=0).install(monkeypatch)
    assert np.array_equal(run(model, "cuda", **EXPERT_CACHES["three tiers"])[0], resident_logits)


@pytest.mark.parametrize("offload", ["auto", "cpu"])
def test_the_cpus_share_does_not_depend_on_timing(model, resident_logits, monkeypatch, offload):
    runs = []
    for slow_stream in (None, "compute"):
        FakeGpu(slow_stream).install(monkeypatch)
        runs.append(run(model, "cuda", offload=offload, threads=2, resident_share=0.2, ram_share=0.6))
    (first, counts), (second, later_counts) = runs
    assert counts.on_cpu == later_counts.on_cpu > 0
    assert np.array_equal(first, second)
    assert np.allclose(first, resident_logits, atol=0.02 * resident_logits.std())


def test_it_answers_before_ram_is_full_and_then_needs_no_drive(model, resident_logits, monkeypatch):
    FakeGpu().install(monkeypatch)
    start = ExpertReader.__init__

    def with_a_busy_drive(self, *arguments):
        start(self, *arguments)
        self.idle.clear()

    monkeypatch.setattr(ExpertReader, "__init__", with_a_busy_drive)
    with engine_of(model, "cuda", resident_share=0.2) as engine:
        engine.sequence.prefill([5])
        assert engine.expert_counts().drive_reads
        engine.wait_until_filled()
        before = engine.expert_counts()
        assert np.array_equal(exercise_experts(engine.sequence), resident_logits)
        assert engine.expert_counts().since(before).drive_reads == 0


def test_a_gpu_that_gives_up_waiting_costs_only_time(model, resident_logits, monkeypatch):
    gpu = FakeGpu().install(monkeypatch)
    gpu.patience_s, finish, stalls = 0.02, ExpertReader.finish, []

    def suspended_now_and_then(self, count):
        if count and len(engine.sequence.tokens) in (41, 45) and len(engine.sequence.tokens) not in stalls:
            stalls.append(len(engine.sequence.tokens))
            time.sleep(0.1)
        finish(self, count)

    monkeypatch.setattr(ExpertReader, "finish", suspended_now_and_then)
    with engine_of(model, "cuda", **EXPERT_CACHES["three tiers"]) as engine:
        assert np.array_equal(exercise_experts(engine.sequence), resident_logits)
    assert stalls


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("fault", ["error", "short read", "interrupt"])
def test_a_pass_that_breaks_off_leaves_no_wrong_slot(
    model, resident_logits, backend, monkeypatch, fault, tokens
):
    def failing(descriptor, buffers, offset):
        buffers[0][:] = b"\xff" * len(buffers[0])
        if fault == "error":
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return 0

    def interrupt(self, count):
        raise KeyboardInterrupt

    with engine_of(model, backend, **EXPERT_CACHES["three tiers"]) as engine:
        engine.wait_until_filled()
        with monkeypatch.context() as patch, pytest.raises((NtbenchError, KeyboardInterrupt)) as caught:
            if fault == "interrupt":
                patch.setattr(ExpertReader, "finish", interrupt)
            else:
                patch.setattr(AioQueue, "submit", lambda *_: False)
                patch.setattr(os, "preadv", failing)
            engine.sequence.prefill(range(5, 5 + tokens))
        assert fault == "interrupt" or model.paths[0].name in caught.value.cause
        assert np.array_equal(exercise_experts(engine.sequence), resident_logits)


def test_a_file_that_changes_gives_a_message_and_no_token(model, backend, tmp_path):
    path = shutil.copy(model.paths[0], tmp_path)
    with engine_of(open_model(path), backend, **EXPERT_CACHES["three tiers"]) as engine:
        engine.sequence.prefill([5, 6])
        os.truncate(path, model.paths[0].stat().st_size - 4096)
        for _ in range(2):
            with pytest.raises(NtbenchError, match="changed"):
                engine.sequence.extend([7])


@pytest.mark.parametrize("draft", ["lookup", "self", "model"])
def test_a_draft_changes_no_token(model, draft):
    def tokens(**options):
        with LLM(model, replace(BASE, backend="cpu", resident_share=0.3, **options)) as llm:
            return [token for new in llm.passes([5, 6, 7, 5, 6], 20, ignore_stop=True) for token in new]

    assert tokens(draft=model.paths[0] if draft == "model" else draft) == tokens()


def test_a_skipped_layers_experts_are_neither_cached_nor_counted(model, backend):
    skipped = frozenset({Sublayer(1, "ffn"), Sublayer(2, "attention")})
    logits, _ = run(model, backend, skipped=skipped)
    with engine_of(model, backend, skipped=skipped, resident_share=0.3) as engine:
        assert sum(pool.experts for pool in engine.plan.experts.pools) == 3 * 32
        engine.sequence.prefill([5])
        assert engine.expert_counts().asked == 3 * 4
        assert np.array_equal(exercise_experts(engine.sequence), logits)
