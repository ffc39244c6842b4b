"""An NVIDIA GPU, through CuPy. Memory comes from the driver in exact sizes, never from CuPy's pools."""

import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from itertools import pairwise
from statistics import median

from ntbench.common.errors import NtbenchError, UnavailableError

try:
    from cupy.cuda import runtime
except ImportError as error:
    raise UnavailableError(
        f"CuPy cannot be loaded: {' '.join(str(error).split())[:300]}",
        'Run `pip install ".[cuda13]"` in the ntbench folder (cuda12 for a driver older than 580).',
    ) from error

from ntbench.common.sizes import GIB, KIB, format_size
from ntbench.engine.backends.base import Workload
from ntbench.engine.backends.cuda.backend import CudaBackend
from ntbench.engine.backends.cuda.compiler import target_for
from ntbench.engine.backends.cuda.errors import CUDA_ERRORS, explained
from ntbench.engine.backends.cuda.events import CudaEvent, EventPool
from ntbench.engine.backends.cuda.launcher import Kernels, Launcher
from ntbench.engine.backends.cuda.sizes import CONTEXT_BYTES
from ntbench.engine.backends.cuda.usage import Usage
from ntbench.engine.backends.cuda.variants import READ_MEMORY, Card
from ntbench.engine.backends.device import Device, Event, StreamName
from ntbench.engine.backends.memory import HostBuffer

cudaDevAttrComputeCapabilityMajor, cudaDevAttrComputeCapabilityMinor = 75, 76
_OLDEST_ARCHITECTURE = 75
_READ_BLOCK_BYTES = 32 * KIB


@contextmanager
def open_device(card: Card | None = None) -> Iterator["CudaDevice"]:
    """Open GPU 0. With `card` it runs as that lesser card would. A CUDA error inside leaves explained."""
    try:
        with ExitStack() as stack:
            yield CudaDevice(card, stack)
    except CUDA_ERRORS as error:
        raise explained(error) from error


@cache
def _usage() -> Usage:
    """One for the process, as is the context."""
    return Usage(runtime.deviceGetPCIBusId(0))


def _describe_card() -> Card:
    def attribute(number: int) -> int:
        return int(runtime.deviceGetAttribute(number, 0))

    major, minor = attribute(cudaDevAttrComputeCapabilityMajor), attribute(cudaDevAttrComputeCapabilityMinor)
    if 10 * major + minor < _OLDEST_ARCHITECTURE:
        raise UnavailableError(
            f"The GPU has compute capability {major}.{minor}, and ntbench needs 7.5.",
            "Use a GeForce 16 or 20 or a later card, or --backend cpu.",
        )
    return Card(
        target=target_for(10 * major + minor),
        multiprocessors=attribute(runtime.cudaDevAttrMultiProcessorCount),
        shared_bytes=attribute(runtime.cudaDevAttrMaxSharedMemoryPerBlockOptin),
        overlaps_kernels=major >= 9 and runtime.driverGetVersion() >= 12030,
    )


class CudaDevice(Device):
    def __init__(self, card: Card | None, stack: ExitStack) -> None:
        self._usage = _usage()
        self.card = card or _describe_card()
        self._allocated_bytes = 0
        runtime.setDevice(0)
        # By default each of the card's threads is given a stack. The driver adds what a kernel really needs.
        runtime.deviceSetLimit(runtime.cudaLimitStackSize, 0)
        self._streams: dict[StreamName, int] = {}
        for stream in ("upload", "compute"):
            self._streams[stream] = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
            stack.callback(runtime.streamDestroy, self._streams[stream])
        self._kernels = stack.enter_context(closing(Kernels(self.card)))
        self._events = stack.enter_context(closing(EventPool()))
        stack.callback(self._drain)

    def backend(self, workload: Workload) -> CudaBackend:
        return CudaBackend(self, Launcher(self._kernels, self._streams["compute"]), workload)

    @contextmanager
    def allocate(self, size_bytes: int) -> Iterator[int]:
        try:
            address = runtime.malloc(size_bytes)
        except runtime.CUDARuntimeError as error:
            free = format_size(self.free_bytes())
            raise NtbenchError(
                f"Cannot allocate {format_size(size_bytes)} of VRAM: {free} is free.",
                "Close other programs that use the GPU, or give a smaller --vram.",
            ) from error
        self._allocated_bytes += size_bytes
        try:
            yield address
        finally:
            self._drain()
            runtime.free(address)
            self._allocated_bytes -= size_bytes

    @contextmanager
    def pin(self, buffer: HostBuffer) -> Iterator[None]:
        try:
            runtime.hostRegister(buffer.address, buffer.size_bytes, 0)
        except runtime.CUDARuntimeError as error:
            raise NtbenchError(
                f"Cannot pin {format_size(buffer.size_bytes)} of RAM for the GPU ({error}).",
                "Give a smaller --ram. Under WSL, only about half of the RAM can be pinned.",
            ) from error
        try:
            yield
        finally:
            self._drain()
            runtime.hostUnregister(buffer.address)

    def upload(self, device_address: int, host_address: int, size_bytes: int) -> None:
        runtime.memcpyAsync(
            device_address, host_address, size_bytes, runtime.memcpyHostToDevice, self._streams["upload"]
        )

    def record_event(self, stream: StreamName, *, timed: bool = False) -> Event:
        return self._events.mark(self._streams[stream], timed)

    def wait_event(self, stream: StreamName, until: Event) -> None:
        assert isinstance(until, CudaEvent)
        runtime.streamWaitEvent(self._streams[stream], until.event)

    def free_bytes(self) -> int:
        return int(runtime.memGetInfo()[0])

    def held_bytes(self) -> int:
        counted_bytes = self._usage.held_bytes()
        if counted_bytes is None or counted_bytes < self._allocated_bytes:
            return self._allocated_bytes + CONTEXT_BYTES
        return counted_bytes

    def measure_memory_bandwidth(self) -> float:
        stream = self._streams["compute"]
        launcher = Launcher(self._kernels, stream)
        blocks = min(2 * GIB, self.free_bytes() // 2) // _READ_BLOCK_BYTES
        size_bytes = blocks * _READ_BLOCK_BYTES
        with self.allocate(size_bytes) as address:
            runtime.memsetAsync(address, 0x5A, size_bytes, stream)
            half_bytes, kind = size_bytes // 2, runtime.memcpyDeviceToDevice
            read_s = self._median_s(
                lambda: launcher.launch(READ_MEMORY, (blocks, 1, 1), struct.pack("P", address))
            )
            copy_s = self._median_s(
                lambda: runtime.memcpyAsync(address + half_bytes, address, half_bytes, kind, stream)
            )
        return size_bytes / min(read_s, copy_s)

    def _median_s(self, work: Callable[[], None]) -> float:
        marks = []
        for _ in range(12):
            work()
            marks.append(self.record_event("compute", timed=True))
        times_s = [mark.passed_s() for mark in marks]
        return median(later - earlier for earlier, later in pairwise(times_s))

    def _drain(self) -> None:
        for stream in self._streams.values():
            runtime.streamSynchronize(stream)
