"""A fake GPU, made of two threads and the CPU's kernels.

It delays its streams and overwrites each upload's target first, so that a missing wait gives wrong logits.
"""

import ctypes
import random
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np

from ntbench.common.sizes import GIB
from ntbench.engine import assembly
from ntbench.engine.backends.base import NO_EXPERT_VECTORS
from ntbench.engine.backends.cpu.backend import CpuBackend
from ntbench.engine.backends.device import Device, DeviceBackend, Inbox
from ntbench.engine.backends.mailbox import MAILBOX
from ntbench.engine.backends.memory import PAGE_BYTES, HostBuffer
from ntbench.engine.backends.pointwise import Columns
from ntbench.engine.planning import machine, probes
from ntbench.engine.selftest import reference

_SHORTLIST_CLASSES = 37  # so that a tiny model's classes have several tokens


class FakeEvent:
    def __init__(self, future):
        self.wait = self.passed_s = future.result


def _queued(name, wait=False):
    def method(self, *arguments):
        result = self._queue(getattr(self._cpu, name), *arguments)
        return result.result() if wait else result

    return method


def _settled(argument):
    if isinstance(argument, Columns):
        return argument._replace(matrix=_settled(argument.matrix))
    return argument.result() if isinstance(argument, Future) else argument


def _at(address, dtype, count):
    return np.frombuffer((ctypes.c_uint8 * (count * np.dtype(dtype).itemsize)).from_address(address), dtype)


class FakeBackend(DeviceBackend):
    """Matrices and operands are futures of the CPU back end's."""

    def __init__(self, gpu, workload):
        self._gpu, self._cpu = gpu, CpuBackend(workload, threads=1)

    def _queue(self, function, *arguments):
        return self._gpu.queue("compute", lambda: function(*map(_settled, arguments)))

    vector, new_cache, new_state, download, close = (
        _queued(name, True) for name in ("vector", "new_cache", "new_state", "download", "close")
    )
    spare, fill, operand, pointwise = map(_queued, ("spare", "fill", "operand", "pointwise"))
    convolve, delta_rule = map(_queued, ("convolve", "delta_rule"))
    begin, rms_norm, new_output, swiglu = map(_queued, ("begin", "rms_norm", "new_output", "swiglu"))
    attention, add_bias, move_cache_rows = map(_queued, ("attention", "add_bias", "move_cache_rows"))
    add_resident_experts, chosen_experts = _queued("add_resident_experts"), _queued("chosen_experts", True)

    def download_operand(self, operand, meanwhile=lambda: None):
        values = self._queue(self._cpu.download, operand)
        meanwhile()
        return values.result()

    def shortlist(self, logits):
        def shorten(matrix):
            values = reference.shortlist(matrix.values(), _SHORTLIST_CLASSES).astype(np.float32)
            return SimpleNamespace(values=lambda: values)

        return self._queue(shorten, logits)

    def route(self, operand, logits, config, vectors=NO_EXPERT_VECTORS):
        self._routed = (operand, logits, config, vectors)
        self._queue(self._cpu.route, *self._routed)

    def add_experts(self, x, experts, slices):
        assert not (slices % 16).any()
        self._queue(self._cpu.add_experts, x, experts, slices)

    def add_served_experts(self, x, mailbox):
        self._queue(self._ask_and_add, x, mailbox, *self._routed)

    def _ask_and_add(self, x, mailbox, operand, logits, config, vectors):
        """What the kernels route, fetch_experts and combine_experts do."""
        letters, called_off = _at(mailbox.address, MAILBOX, 1)[0], _at(mailbox.called_off, np.int32, 1)
        [chosen] = self._cpu.chosen_experts()
        bias, scales = (vector and vector.values for vector in vectors[:2])
        [letters["asked"]["weight"][: config.used]] = reference.route(logits.values(), config, bias, scales)[
            1
        ]
        letters["asked"]["expert_plus_1"][: config.used] = chosen + 1

        def arrive(words):
            deadline_s = time.monotonic() + self._gpu.patience_s
            while not words.all() and not called_off[0]:
                time.sleep(0)
                called_off[0] |= time.monotonic() > deadline_s
            return words.all()

        for one_round in letters["answers"]:
            words = one_round[: config.used].view(np.uint64).reshape(config.used, -1)
            if not arrive(words):
                return
            answers = words & ~np.uint64(3)
            for gate, _, _, source, spill in answers.tolist():
                slot = gate - gate % PAGE_BYTES
                if spill:
                    self._gpu.copy("compute", spill, slot, mailbox.slot_bytes)
                if source:
                    self._gpu.copy("compute", slot, source, mailbox.slot_bytes)
            if not int(words[0, 0]) & 2:
                break
        on_gpu = answers[:, 0] != 0
        if on_gpu.any():
            self._cpu.add_experts(x, chosen[on_gpu], answers[on_gpu, :3])
        if not on_gpu.all():
            _at(mailbox.operand, np.float32, config.hidden)[:] = operand.values()[0]
            letters["operand_ready"][0] = 1
            if arrive(letters["result_ready"][:1]):
                x.values()[0] += _at(mailbox.result, np.float32, config.hidden)

    def matmul(self, operand, weights, out, add):
        assert all(rows.address % 256 == 0 for rows in weights)
        self._queue(self._cpu.matmul, operand, weights, out, add)

    def open_inbox(self, rows, columns):
        self._inbox = Inbox(np.full((rows, columns), np.nan, np.float32), np.zeros(1, np.uint32))
        return self._inbox

    def receive(self, inbox, ranges, out, add):
        def write(matrix):
            while not inbox.filled[0]:
                time.sleep(0)
            for columns in ranges:
                matrix.values()[:, columns] = inbox.values[:, columns] + (
                    matrix.values()[:, columns] if add else 0
                )

        self._queue(write, out)


class FakeGpu(Device):
    def __init__(self, slow_stream=None, pin_limit_bytes=80 * GIB):
        self.allocated_bytes = self.pinned_bytes = 0
        self._pin_limit_bytes = pin_limit_bytes
        self._slow_stream = slow_stream
        self._streams = {stream: ThreadPoolExecutor(1) for stream in ("upload", "compute")}
        self._held = []
        self._pinned = set()
        self.patience_s = 60  # for an answer in a mailbox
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

    def preparing_kernels(self, rehearsals, threads, spare_ram_bytes, progress):
        return nullcontext()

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
        self._pinned.add(buffer.address)
        return True

    def _unregister(self, buffer):
        self.pinned_bytes -= buffer.size_bytes
        self._pinned.discard(buffer.address)

    def upload(self, device_address, host_address, size_bytes):
        self._check_held(host_address, size_bytes)
        self._streams["upload"].submit(self.copy, "upload", device_address, host_address, size_bytes)

    def download(self, host_address, device_address, size_bytes):
        self._check_held(host_address, size_bytes)
        self._streams["upload"].submit(self.copy, "upload", host_address, device_address, size_bytes)

    def reaches(self, buffer):
        return buffer.address in self._pinned

    def copy(self, stream, target, source, size_bytes):
        ctypes.memset(target, 0xFF, size_bytes)
        self._delay(stream)
        ctypes.memmove(target, source, size_bytes)

    def _check_held(self, address, size_bytes):
        assert any(address in held and address + size_bytes - 1 in held for held in self._held)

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
