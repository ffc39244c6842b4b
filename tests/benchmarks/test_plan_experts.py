"""What `plan` predicts for a mixture of experts on the CPU, against its warm speed."""

import statistics
import time

import pytest

from ntbench.engine.assembly import open_engine
from ntbench.engine.planning import make_forecast
from ntbench.engine.settings import Settings

ROUNDS = 5
WARM_UP_TOKENS = 96
TIMED_TOKENS = 24


@pytest.mark.parametrize("cached_share", [1, 0.5, 0.25, 0.1])
def test_plan_on_the_cpu(benchmark, target, synthetic, cached_share):
    model = synthetic("30b-a3b", "q4_k_m", layers=8)
    settings = Settings(backend="cpu", resident_share=cached_share)
    tokens, ratios = iter(range(1000, 2000)), []
    with open_engine(model, settings) as engine:

        def token_s(count):
            began_s = time.perf_counter()
            for _ in range(count):
                engine.sequence.extend([next(tokens)])
            return (time.perf_counter() - began_s) / count

        def in_turns():
            predicted_s = make_forecast(model, settings, measure=False).predicted_pass_s
            ratios.append(token_s(TIMED_TOKENS) / predicted_s)

        engine.wait_until_filled()
        token_s(WARM_UP_TOKENS)
        before = engine.expert_counts()
        benchmark.pedantic(in_turns, rounds=ROUNDS)
        target("misses, counted", engine.expert_counts().since(before).shares()["drive_reads"])
        target("misses, estimated", engine.plan.experts.expected_hits.drive)
    target("plan over measured", statistics.median(ratios), at_least=0.75, at_most=1.25)
