"""A desktop on the card and a driver that will not pin, both simulated on a real GPU."""

import numpy as np
import pynvml
import pytest

from ntbench.common.sizes import GIB, MIB
from ntbench.engine.assembly import open_engine
from ntbench.engine.backends.cuda.sizes import CONTEXT_BYTES
from ntbench.engine.planning import find_gpu, resolve
from ntbench.engine.settings import Settings
from tests.engine.placements import STREAMED, exercise, logits_of

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_gpu(), reason="there is no NVIDIA GPU")]


def test_a_full_budget_leaves_a_desktop_its_gibibyte(device, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlDeviceGetDisplayActive", lambda handle: 1)
    # This process has its context already, which a run's budget would have to pay for.
    with device.allocate(resolve(Settings()).vram_bytes - CONTEXT_BYTES):
        assert find_gpu().free_bytes - CONTEXT_BYTES == pytest.approx(GIB, abs=32 * MIB)


@pytest.mark.parametrize("placement", ["direct", "ram", "three tiers"])
def test_unpinned_memory_gives_the_same_bits_and_a_warning(tiny, monkeypatch, placement):
    from cupy.cuda import runtime

    expected, register = logits_of(tiny, "cuda"), runtime.hostRegister
    # The driver itself refuses a null address, so any error that it leaves behind is real.
    monkeypatch.setattr(runtime, "hostRegister", lambda address, size_bytes, flags: register(0, 0, flags))
    with open_engine(tiny, Settings("cuda", context=64, batch=8, **STREAMED[placement])) as engine:
        assert np.array_equal(exercise(engine.sequence), expected)
        assert any(warning.startswith("Unpinned memory") for warning in engine.warnings())
