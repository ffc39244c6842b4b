"""The whole engine on a GPU, against that machine's ceilings and against what `plan` predicted."""

import statistics
import time
import timeit
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from ntbench.common.sizes import GIB
from ntbench.engine.assembly import open_engine
from ntbench.engine.backends.memory import HostBuffer
from ntbench.engine.decoding.sampler import next_token
from ntbench.engine.planning.forecast import make_forecast
from ntbench.engine.planning.machine import open_gpu
from ntbench.engine.planning.probes import measure_bandwidths, pcie_bandwidth
from ntbench.engine.planning.roofline import predict_pass_s
from ntbench.engine.settings import GREEDY, Settings

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]

CARD = Settings(backend="cuda", vram_bytes=24 * GIB)
ceilings = cache(lambda model: measure_bandwidths(model, CARD))


class Decoder:
    """One greedy step a call, with the embedding lookup, the download and the choice of the token."""

    def __init__(self, sequence):
        self._sequence, self._token = sequence, 1000

    def __call__(self):
        self._token = next_token(self._sequence, [self._token], GREEDY)


def median_s(work, rounds, warm_up=2):
    return statistics.median(timeit.repeat(work, number=1, repeat=warm_up + rounds)[warm_up:])


def token_s(benchmark, engine, rounds):
    benchmark.pedantic(Decoder(engine.sequence), rounds=rounds, warmup_rounds=3)
    return benchmark.stats.stats.median


def judge_roofline(target, engine, elapsed_s, bandwidths, at_least):
    roofline = engine.plan.roofline(bandwidths)
    target("tokens/s", 1 / elapsed_s)
    target(
        f"{roofline.bottleneck} ceiling, GB/s",
        getattr(bandwidths, f"{roofline.bottleneck}_bytes_per_s") / 1e9,
    )
    target("share of the roofline", roofline.pass_s / elapsed_s, at_least=at_least)


def judge(target, engine, elapsed_s, at_least=0):
    bandwidths = ceilings(engine.model)
    judge_roofline(target, engine, elapsed_s, bandwidths, at_least)
    predicted_s = predict_pass_s(engine.plan.traffic, len(engine.plan.sublayers), bandwidths)
    target("plan --measure over measured", elapsed_s / predicted_s, at_least=0.85, at_most=1.15)


def judge_quick_plan(target, model, settings, elapsed_s):
    predicted_s = make_forecast(model, settings, measure=False).predicted_pass_s
    target("plan over measured", elapsed_s / predicted_s, at_least=0.85, at_most=1.15)


def time_calls(patch, owner, name):
    work, times_s = getattr(owner, name), []

    def timed(*arguments):
        began_s = time.perf_counter()
        result = work(*arguments)
        times_s.append(time.perf_counter() - began_s)
        return result

    patch.setattr(owner, name, timed)
    return times_s


def profile_cpu_offload(target, engine, bandwidths, tokens=4):
    """Where the host spends a token when it multiplies beside the GPU."""
    ops, decode = engine.sequence.transformer.ops, Decoder(engine.sequence)
    offload = ops.weights._offload
    began_s = offload.busy_s
    with pytest.MonkeyPatch.context() as patch:
        parts = {
            "helping, and waiting for operands": (
                waits_s := time_calls(patch, ops.backend, "download_operand")
            ),
            "the whole token": time_calls(patch, engine.sequence, "extend"),
        }
        for _ in range(tokens):
            decode()
    busy_s = offload.busy_s - began_s
    for name, times_s in {"the CPU's matmuls": [busy_s], **parts}.items():
        target(f"ms in {name}", 1e3 * sum(times_s) / tokens)
    target("matmuls on the CPU", len(waits_s) / tokens)
    target(
        "their rate over the probe's", engine.plan.traffic.ram * tokens / busy_s / bandwidths.cpu_bytes_per_s
    )


def test_1b_resident(benchmark, target, synthetic):
    with open_engine(synthetic("1b", "q8_0"), Settings(backend="cuda")) as engine:
        elapsed_s = token_s(benchmark, engine, 200)
        judge_roofline(target, engine, elapsed_s, ceilings(engine.model), at_least=0.5)


def test_8b_resident(benchmark, target, synthetic):
    model, settings = synthetic("8b", "q8_0"), Settings(backend="cuda", context=4352)
    with open_engine(model, settings) as engine:
        sequence = engine.sequence
        short_s = token_s(benchmark, engine, 60)
        judge(target, engine, short_s, at_least=0.70)

        def prompt():
            sequence.truncate(0)
            sequence.extend(range(1000, 1512))

        prompt_s = median_s(prompt, 5)
        target("512-token prompt, tokens/s", 512 / prompt_s)
        target("512-token prompt over decode rate", 512 * short_s / prompt_s, at_least=30)
        sequence.extend(range(2000, 2000 + 4096 - 512))
        target("speed at 4,096 tokens over empty", short_s / median_s(Decoder(sequence), 60), at_least=0.8)
    judge_quick_plan(target, model, settings, short_s)


def test_70b_resident(benchmark, target, synthetic, gpu):
    if gpu.free_bytes < 48 * GIB:
        pytest.skip("the card is too small")
    model, settings = synthetic("70b", "q4_k_m"), Settings(backend="cuda")
    with open_engine(model, settings) as engine:
        elapsed_s = token_s(benchmark, engine, 30)
        judge(target, engine, elapsed_s, at_least=0.60)
    judge_quick_plan(target, model, settings, elapsed_s)


def binary_tree(sequence, size):
    mask = np.eye(size, dtype=bool)
    for node in range(1, size):
        mask[node] |= mask[(node - 1) // 2]
    sequence.forward(
        sequence.transformer.embed(range(size)), depths=mask.sum(axis=1) - 1, mask=mask, outputs=size
    )


@pytest.fixture(scope="module")
def offload_times_s():
    return {}


@pytest.mark.parametrize("offload", ["stream", "cpu", "auto"])
def test_70b_on_24_gib(benchmark, target, synthetic, offload, offload_times_s):
    model, settings = synthetic("70b", "q4_k_m"), replace(CARD, offload=offload)
    with open_engine(model, settings) as engine:
        assert not engine.plan.tier_bytes("drive"), "this needs about 24 GiB of free RAM"
        if offload == "auto":
            target("tokens/s while it settles", 15 / timeit.timeit(Decoder(engine.sequence), number=15))
            target(
                "the CPU's share",
                engine.plan.traffic.ram / (engine.plan.traffic.ram + engine.plan.traffic.link),
            )
        elapsed_s = offload_times_s[offload] = token_s(benchmark, engine, 6)
        judge(target, engine, elapsed_s, at_least=0.95 if offload == "stream" else 0)
        if offload != "stream":
            profile_cpu_offload(target, engine, ceilings(model))
        else:
            tree_s = median_s(lambda: binary_tree(engine.sequence, 128), 3, warm_up=1)
            target("128-token tree over one token", tree_s / elapsed_s, at_most=1.25)
            engine.sequence.extend(range(512))
            target("weights over the budget", engine.plan.tier_bytes("vram") / CARD.vram_bytes, at_least=0.88)
            target("VRAM held over the budget", engine.vram_held_bytes() / CARD.vram_bytes, at_most=1)
    judge_quick_plan(target, model, settings, elapsed_s)
    if len(offload_times_s) == 3:
        better_s = min(offload_times_s["stream"], offload_times_s["cpu"])
        target("auto over the better of stream and cpu", better_s / offload_times_s["auto"], at_least=0.95)


@pytest.mark.parametrize(("ram_gib", "at_least"), [(1, 0.80), (13, 0.90)], ids=["drive", "three tiers"])
def test_70b_from_the_drive(benchmark, target, synthetic, ram_gib, at_least):
    model, settings = synthetic("70b", "q4_k_m"), replace(CARD, ram_bytes=ram_gib * GIB)
    with open_engine(model, settings) as engine:
        assert engine.plan.tier_bytes("drive")
        rounds = 2 if ram_gib == 1 else 6
        benchmark.pedantic(Decoder(engine.sequence), rounds=rounds, warmup_rounds=1)
        elapsed_s = benchmark.stats.stats.median
        target("drive tier, GB", engine.plan.tier_bytes("drive") / 1e9)
        judge(target, engine, elapsed_s, at_least)
    judge_quick_plan(target, model, settings, elapsed_s)


def test_the_ring_uploads_as_fast_as_the_drivers_own_pinned_memory(benchmark, target):
    import cupy

    size_bytes = GIB // 4
    with open_gpu() as device:
        ring_rate = benchmark.pedantic(pcie_bandwidth, (device, HostBuffer(size_bytes)))
        pinned = cupy.cuda.PinnedMemory(size_bytes)
        with device.allocate(size_bytes) as address:

            def upload():
                for _ in range(4):
                    device.upload(address, pinned.ptr, size_bytes)
                device.record_event("upload").wait()

            pinned_rate = 4 * size_bytes / min(median_s(upload, 1, warm_up=0) for _ in range(5))
    target("pinned rate, GB/s", pinned_rate / 1e9)
    target("ring over pinned", ring_rate / pinned_rate, at_least=0.95)
