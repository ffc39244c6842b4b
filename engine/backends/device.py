"""The interface to a GPU's memory, streams and events."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Literal, Protocol

from ntbench.engine.backends.base import Backend, Cache, Floats, Matrix, Operand, Vector, Workload
from ntbench.engine.backends.memory import HostBuffer

StreamName = Literal["upload", "compute"]


class Event(Protocol):
    """A point in a stream's queue of work."""

    def wait(self) -> None:
        """Block this thread, without the GIL, until the stream has passed the point."""

    def passed_s(self) -> float:
        """Wait, and return the `time.perf_counter` at which the stream got there. Only for timed events."""


class DeviceBackend(Backend[Matrix, Operand, Vector, Cache]):
    """A back end with memory of its own, which can leave part of a matmul to the CPU."""

    @abstractmethod
    def download_operand(self, operand: Operand) -> Floats:
        """Wait for an operand and return it as float32. It stays valid for `matmul`."""

    @abstractmethod
    def upload_columns(self, values: Floats, out: Matrix, first_output: int, add: bool) -> None:
        """Write or add the CPU's share of a matmul, in order with the compute stream."""


class Device(ABC):
    """One GPU with two concurrent streams. Any thread may call any method."""

    @abstractmethod
    def backend(self, workload: Workload) -> DeviceBackend:  # type: ignore[type-arg]
        """A back end whose operations run on the compute stream."""

    @abstractmethod
    def allocate(self, size_bytes: int) -> AbstractContextManager[int]:
        """Exactly this much VRAM, by its address. Both streams are drained before it is freed."""

    @abstractmethod
    def pin(self, buffer: HostBuffer) -> AbstractContextManager[None]:
        """Register host memory for uploads. Both streams are drained before it is released."""

    @abstractmethod
    def upload(self, device_address: int, host_address: int, size_bytes: int) -> None:
        """Queue a copy from pinned memory on the upload stream."""

    @abstractmethod
    def record_event(self, stream: StreamName, *, timed: bool = False) -> Event:
        """Mark the end of what is queued on a stream."""

    @abstractmethod
    def wait_event(self, stream: StreamName, until: Event) -> None:
        """Make a stream's later work wait for an event, without blocking this thread."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def held_bytes(self) -> int:
        """All that this process holds in VRAM, the CUDA context included."""

    @abstractmethod
    def measure_memory_bandwidth(self) -> float:
        """The GPU's memory bandwidth in bytes per second: the better of a plain read and a copy."""
