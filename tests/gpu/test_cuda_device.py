import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ntbench.common.errors import NtbenchError
from ntbench.common.sizes import GIB, MIB, TIB
from ntbench.engine.backends.base import WeightRows
from ntbench.engine.backends.cuda.sizes import CONTEXT_BYTES, working_bytes
from ntbench.engine.backends.memory import HostBuffer
from ntbench.engine.gguf.formats import FORMATS
from ntbench.engine.selftest.reference import relative_error
from tests.engine.backends.rig import Rig
from tests.engine.shapes import sized_model
from tests.gpu.targets import target_on

pytestmark = pytest.mark.gpu


def test_a_stream_waits_for_another_threads_upload(device):
    host = HostBuffer(256 * MIB)
    with target_on(device) as target, device.pin(host), device.allocate(host.size_bytes + 256) as address:
        rig = Rig(target)
        values, hidden = rig.normal(200, 64), rig.hidden(1)
        host.bytes[-values.nbytes :] = values.view(np.uint8).ravel()
        weights = WeightRows(address + host.size_bytes - values.nbytes, FORMATS["F32"], 200, 64, 0)
        rig.logits(hidden, weights)  # loads the kernels, which would give the upload time

        def upload():
            device.upload(address, host.address, host.size_bytes)
            return device.record_event("upload")

        with ThreadPoolExecutor(1) as thread:
            device.wait_event("compute", thread.submit(upload).result())
        assert relative_error(rig.logits(hidden, weights), rig.expected_normed(hidden) @ values.T) < 1e-5


def test_a_timed_event_tells_the_hosts_time(device):
    before_s = time.perf_counter()
    event = device.record_event("compute", timed=True)
    event.wait()
    after_s = time.perf_counter()
    time.sleep(0.05)
    assert before_s - 0.005 < event.passed_s() < after_s + 0.005


def test_too_large_an_allocation_is_explained_and_harmless(device):
    with pytest.raises(NtbenchError, match="Cannot allocate 4 TiB of VRAM"), device.allocate(4 * TIB):
        pass
    with device.allocate(MIB) as address:
        assert address % 256 == 0


def test_a_refused_pin_is_counted_and_leaves_no_error_behind(device):
    host = HostBuffer(MIB)
    with device.pin(host) as first, device.pin(host) as again, device.allocate(MIB) as address:
        assert (first, again, device.unpinned_bytes) == (True, False, MIB)
        device.upload(address, host.address, MIB)
    assert device.unpinned_bytes == 0


def test_the_context_fits_its_allowance_and_allocations_are_exact(device):
    before_bytes = device.held_bytes()
    with device.allocate(GIB + 6 * MIB):
        assert device.held_bytes() - before_bytes == pytest.approx(GIB + 6 * MIB, abs=2 * MIB)
    assert 0 < before_bytes < CONTEXT_BYTES


@pytest.mark.parametrize("context", [100, 1300, 2048])
def test_a_back_end_holds_no_more_than_the_planner_is_told(device, context):
    workload, before_bytes = sized_model(32, 4096, 14336, 32000).workload(context, 100), device.held_bytes()
    with target_on(device) as target:
        backend = target.backend(workload)
        for config in workload.attentions:
            backend.new_cache(config)
        taken_bytes = device.held_bytes() - before_bytes
    assert 0.8 < taken_bytes / (working_bytes(workload) + 32 * config.cache_bytes(context)) <= 1
