"""On the CPU, a mixture's prompt is read in chunks whose activations the RAM budget can hold."""

import numpy as np
import pytest

from ntbench.common.sizes import GIB, MIB
from ntbench.engine.assembly import open_engine
from ntbench.engine.models import open_model
from ntbench.engine.planning import budgets
from ntbench.engine.settings import Settings
from tests.engine.shapes import sized_model
from tests.models import tiny_model

# Residual, embedded input, attention's output with its int8 copy, and queries, keys and values.
TOKEN_BYTES = 4 * 2 * 4096 + 5.625 * 4096 + 4 * (4096 + 2 * 512)


@pytest.mark.parametrize(("ram_bytes", "whole"), [(100 * MIB, False), (GIB, False), (4 * GIB, True)])
def test_weights_and_activations_stay_near_the_budget(ram_bytes, whole):
    model = sized_model(16, 4096, 1536, 32000, experts=128, experts_used=8)
    plan = budgets.make_plans(model, Settings(ram_bytes=ram_bytes, context=8192)).model
    weights_bytes = plan.tier_bytes("ram") + plan.host_ring_bytes + plan.experts.ram_cache_bytes
    assert weights_bytes + plan.chunk * TOKEN_BYTES < ram_bytes + 128 * MIB
    assert weights_bytes > 0.8 * ram_bytes
    assert 512 <= plan.chunk <= 4096
    assert (plan.chunk == 4096) == whole


def test_a_smaller_chunk_changes_no_bit(tmp_path, monkeypatch):
    model = open_model(tiny_model(tmp_path / "tiny.gguf", architecture="qwen3moe", layers=2))

    def run(ram_bytes):
        with open_engine(model, Settings(backend="cpu", ram_bytes=ram_bytes, context=128, batch=8)) as engine:
            return engine.sequence.transformer.workload.most_tokens, engine.sequence.extend(range(100))

    monkeypatch.setattr(budgets, "_FREE_ACTIVATION_BYTES", 0)
    (small, in_small), (large, in_large) = run(2 * MIB), run(GIB)
    assert small < 50 < 100 < large
    np.testing.assert_array_equal(in_small, in_large)
