"""What the driver's own work costs, against simulated drives that answer at once and move no data.

Doorbells are plain memory here, so a real drive adds two MMIO writes to each batch.
"""

import os
import time
from collections import deque
from itertools import cycle, islice

import numpy as np
import pytest

from ntbench.common.sizes import KIB, MIB
from ntbench.engine.backends.memory import HostBuffer
from ntbench.engine.gguf.tensor import Extent
from ntbench.engine.models import open_model
from ntbench.engine.sources.base import room_for
from ntbench.engine.sources.nvme import drives, source
from ntbench.engine.staging import writer
from tests.engine.sources.nvme.simulator import Iommu, SimulatedDrive
from tests.engine.staging.images import Images
from tests.models import tiny_model

RING_BYTES = 256 * MIB
ROUND_BYTES = 8192 * MIB
GEN5_BYTES_PER_S = 14e9


class InstantDrive(SimulatedDrive):
    """Once `instant`, it completes a whole batch with a few array operations. Their time is counted too."""

    instant = False

    def _ring(self, offset, value):
        if not self.instant or offset != 8:
            return super()._ring(offset, value)
        sq, cq = self._sqs[1], self._cqs[1]
        commands = np.frombuffer(self.iommu.view(sq.iova, sq.entries * 64), np.uint32)[::16]
        completions = np.frombuffer(self.iommu.view(cq.iova, cq.entries * 16), np.uint32)[3::4]
        while sq.head != value:
            end = value if value > sq.head else sq.entries
            completions[sq.head : end] = commands[sq.head : end] >> 16 | cq.phase << 16
            sq.head = cq.tail = end % sq.entries
            cq.phase ^= not sq.head
        return None


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "wide.gguf"
    return open_model(tiny_model(path, "f16", layers=1, hidden=1024, vocabulary=32768, tied=True))


@pytest.fixture
def one_core():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    yield
    os.sched_setaffinity(0, cores)


@pytest.fixture
def two_drives(model, tmp_path, monkeypatch, one_core):
    with Images(tmp_path) as images:
        devices = [images.new(name, 64 * MIB) for name in "ab"]
        bound = {device.name: InstantDrive(device.name, device, mdts=5, mqes=1023) for device in devices}
        monkeypatch.setattr(writer, "measure_bandwidths", lambda *_: [1.0, 1.0])
        monkeypatch.setattr(drives, "Container", lambda: Iommu(bound))
        monkeypatch.setattr(source, "marked_addresses", lambda: list(bound))
        writer.stage_model(model, devices, devices)
        with source.open_nvme(model, HostBuffer(RING_BYTES)) as nvme:
            yield nvme, bound.values()
    assert not any(drive.faults for drive in bound.values())


@pytest.mark.parametrize("read_mib", [1, 16, 64])
def test_one_core_carries_two_gen5_drives_at_128_kib_a_command(
    benchmark, target, model, two_drives, read_mib
):
    nvme, simulated = two_drives
    for drive in simulated:
        drive.instant = True
    extent = Extent(0, model.embedding.offset, read_mib * MIB)
    room_bytes = room_for(extent.size_bytes)
    offsets = range(0, RING_BYTES - room_bytes, room_bytes)
    times_s = []

    def read_through_the_ring():
        began_s, began_bytes, reads = time.process_time(), nvme.counted_bytes(), deque()
        for offset in islice(cycle(offsets), ROUND_BYTES // extent.size_bytes):
            if len(reads) == len(offsets):
                reads.popleft().wait()
            reads.append(nvme.start(extent, offset))
        for read in reads:
            read.wait()
        assert nvme.counted_bytes() - began_bytes == ROUND_BYTES
        times_s.append(time.process_time() - began_s)

    benchmark.pedantic(read_through_the_ring, rounds=7)
    cpu_s = float(np.median(times_s))
    target("CPU microseconds per 128 KiB", cpu_s / (ROUND_BYTES / (128 * KIB)) * 1e6)
    target("GB/s by the clock", ROUND_BYTES / benchmark.stats["median"] / 1e9, at_least=28)
    target("Gen5 drives that one core carries", ROUND_BYTES / cpu_s / GEN5_BYTES_PER_S, at_least=2)


@pytest.mark.parametrize("waiting", [False, True], ids=["idle", "reads in flight"])
def test_waiting_takes_little_of_a_core(target, model, two_drives, waiting):
    nvme, simulated = two_drives
    for drive in simulated:
        drive.stalled = waiting
    if waiting:
        nvme.start(Extent(0, model.embedding.offset, 64 * MIB), 0)
    time.sleep(0.2)
    began_s = time.process_time()
    time.sleep(2)
    target("share of a core", (time.process_time() - began_s) / 2, at_most=0.05 if waiting else 0.005)
