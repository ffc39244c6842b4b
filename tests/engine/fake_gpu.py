"""A fake GPU, made of two threads and the CPU's kernels.

It delays its streams and overwrites each upload's target first, so that a missing wait gives wrong logits.
"""

import ctypes
import random
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from ntbench.common.sizes import GIB
from ntbench.engine import assembly
from ntbench.engine.backends.cpu.backend import CpuBackend
from ntbench.engine.backends.device import Device, DeviceBackend
from ntbench.engine.backends.memory import HostBuffer
from ntbench.engine.planning import machine, probes


class FakeEvent:
    def __init__(self, future):
        self.wait = self.passed_s = future.result


def _queued(name, wait=False):
    def method(self, *arguments):
        result = self._queue(getattr(self._cpu, name), *arguments)
        return result.result() if wait else result

    return method


class FakeBackend(DeviceBackend):
    """Matrices and operands are futures of the CPU back end's."""

    def __init__(self, gpu, workload):
        self._gpu, self._cpu = gpu, CpuBackend(workload, threads=1)

    def _queue(self, function, *arguments):
        def work():
            return function(*(item.result() if isinstance(item, Future) else item for item in arguments))

        return self._gpu.queue("compute", work)

    vector, new_cache, download, close = (
        _queued(name, True) for name in ("vector", "new_cache", "download", "close")
    )
    begin, rms_norm, new_output, swiglu = map(_queued, ("begin", "rms_norm", "new_output", "swiglu"))
    attention, add_bias, move_cache_rows = map(_queued, ("attention", "add_bias", "move_cache_rows"))
    download_operand = download

    def matmul(self, operand, weights, out, add):
        assert all(rows.address % 256 == 0 for rows in weights)
        self._queue(self._cpu.matmul, operand, weights, out, add)

    def upload_columns(self, values, out, first_output, add):
        def write(matrix):
            columns = matrix.values()[:, first_output : first_output + values.shape[1]]
            columns[:] = values + (columns if add else 0)

        self._queue(write, out)


class FakeGpu(Device):
    def __init__(self, slow_stream=None, pin_limit_bytes=80 * GIB):
        self.allocated_bytes = self.pinned_bytes = 0
        self._pin_limit_bytes = pin_limit_bytes
        self._slow_stream = slow_stream
        self._streams = {stream: ThreadPoolExecutor(1) for stream in ("upload", "compute")}
        self._held = []
        self._random = random.Random(0)

    def install(self, monkeypatch):
        @contextmanager
        def open_gpu():
            yield self

        monkeypatch.setattr(machine, "find_gpu", lambda: machine.Gpu("Fake GPU", 80 * GIB, 13, 32e9, 900e9))
        monkeypatch.setattr(machine, "require_cupy", lambda gpu: None)
        for module in (assembly, probes):
            monkeypatch.setattr(module, "open_gpu", open_gpu)
        return self

    def queue(self, stream, work):
        def late():
            self._delay(stream)
            return work()

        return self._streams[stream].submit(late)

    def backend(self, workload):
        return FakeBackend(self, workload)

    @contextmanager
    def allocate(self, size_bytes):
        memory = HostBuffer(size_bytes)
        self.allocated_bytes += size_bytes
        try:
            yield memory.address
        finally:
            self._drain()
            self.allocated_bytes -= size_bytes

    @contextmanager
    def pin(self, buffer):
        addresses = range(buffer.address, buffer.address + buffer.size_bytes)
        self._held.append(addresses)
        try:
            with super().pin(buffer) as pinned:
                yield pinned
        finally:
            self._held.remove(addresses)

    def _register(self, buffer):
        if self.pinned_bytes + buffer.size_bytes > self._pin_limit_bytes:
            return False
        self.pinned_bytes += buffer.size_bytes
        return True

    def _unregister(self, buffer):
        self.pinned_bytes -= buffer.size_bytes

    def upload(self, device_address, host_address, size_bytes):
        assert any(host_address in held and host_address + size_bytes - 1 in held for held in self._held)

        def copy():
            ctypes.memset(device_address, 0xFF, size_bytes)
            self._delay("upload")
            ctypes.memmove(device_address, host_address, size_bytes)

        self._streams["upload"].submit(copy)

    def record_event(self, stream, *, timed=False):
        return FakeEvent(self._streams[stream].submit(time.perf_counter))

    def wait_event(self, stream, until):
        self._streams[stream].submit(until.wait)

    def free_bytes(self):
        return 80 * GIB - self.allocated_bytes

    def held_bytes(self):
        return self.allocated_bytes

    def measure_memory_bandwidth(self, most_bytes=None):
        raise NotImplementedError

    def _delay(self, stream):
        if stream == self._slow_stream:
            time.sleep(self._random.uniform(0, 0.0005))

    def _drain(self):
        for stream in self._streams:
            self.record_event(stream).wait()
