"""The interface to a GPU's memory, streams and events."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ntbench.common.errors import UnavailableError
from ntbench.common.progress import Progress
from ntbench.common.sizes import GIB
from ntbench.engine.backends.base import Backend, Cache, Floats, Matrix, Operand, Vector, Workload
from ntbench.engine.backends.mailbox import Mailbox
from ntbench.engine.backends.memory import HostBuffer

StreamName = Literal["upload", "compute"]
PROBE_BYTES = 2 * GIB
SHORTLIST_CLASSES = 1024
_OLDEST_CAPABILITY = 75


def require_capability(capability: int) -> None:
    """Refuse a card that is too old for the kernels. 86 stands for compute capability 8.6."""
    if capability < _OLDEST_CAPABILITY:
        raise UnavailableError(
            f"The GPU has compute capability {capability / 10:.1f}, and ntbench needs 7.5.",
            "Use a GeForce 16 or 20 or a later card, or --backend cpu.",
        )


class Event(Protocol):
    """A point in a stream's queue of work."""

    def wait(self) -> None:
        """Block this thread, without the GIL, until the stream has passed the point."""

    def passed_s(self) -> float:
        """Wait, and return the `time.perf_counter` at which the stream got there. Only for timed events."""


class Inbox(NamedTuple):
    """Host memory that a GPU reads."""

    values: Floats
    filled: NDArray[np.uint32]  # one word, which is 0 until somebody sets it to 1


class DeviceBackend(Backend[Matrix, Operand, Vector, Cache]):
    """A back end with memory of its own, which can leave part of a matmul to the CPU."""

    @abstractmethod
    def shortlist(self, logits: Matrix) -> Matrix:
        """Few enough logits for the host to search at once. It ends any operand's life.

        Tokens that are equal modulo `SHORTLIST_CLASSES` are a class. A row has each class's largest logit,
        or a NaN if there is one, and then each one's token: the first in a tie.
        """

    @abstractmethod
    def download_operand(self, operand: Operand, meanwhile: Callable[[], None] | None = None) -> Floats:
        """Wait for an operand and return it as float32. It stays valid for `matmul`.

        `meanwhile` is called at least once, when the download is queued and before it is waited for.
        """

    @abstractmethod
    def open_inbox(self, rows: int, columns: int) -> Inbox:
        """Room for the CPU's share of a matmul. It follows `download_operand`, and lasts until the next."""

    @abstractmethod
    def receive(self, inbox: Inbox, ranges: Sequence[range], out: Matrix, add: bool) -> None:
        """Have the compute stream wait until the inbox is filled, and then write or add these columns."""

    @abstractmethod
    def add_served_experts(self, x: Matrix, mailbox: Mailbox) -> None:
        """`add_experts` for all of one token's choice, which the GPU fetches itself. Only in a `replay`."""


class Rehearsal(Protocol):
    """Every kind of pass that a model can make."""

    @property
    def workload(self) -> Workload: ...

    def run(self, backend: DeviceBackend[Any, Any, Any, Any], launched: Sequence[Hashable]) -> None:
        """`backend` computes nothing, and adds to `launched` each kernel that it would launch."""


class Device(ABC):
    """One GPU with two concurrent streams. Any thread may call any method."""

    unpinned_bytes = 0  # what `pin` holds now that the driver refused

    @abstractmethod
    def backend(self, workload: Workload) -> DeviceBackend:  # type: ignore[type-arg]
        """A back end whose operations run on the compute stream."""

    @abstractmethod
    def preparing_kernels(
        self, rehearsals: Sequence[Rehearsal], threads: int, spare_ram_bytes: int, progress: Progress
    ) -> AbstractContextManager[None]:
        """Compile the kernels of these passes while the block runs. After it, all are ready to launch."""

    @abstractmethod
    def allocate(self, size_bytes: int) -> AbstractContextManager[int]:
        """Exactly this much VRAM, by its address. Both streams are drained before it is freed."""

    @contextmanager
    def pin(self, buffer: HostBuffer) -> Iterator[bool]:
        """Hold host memory for uploads, and yield whether it is pinned. Both streams are drained at the end.

        WSL2 may pin less than 1 GiB in all. Uploads from the rest still work, through a copy in the driver.
        So pin the small buffers first.
        """
        pinned = self._register(buffer)
        refused_bytes = 0 if pinned else buffer.size_bytes
        self.unpinned_bytes += refused_bytes
        try:
            yield pinned
        finally:
            self.unpinned_bytes -= refused_bytes
            self._drain()
            if pinned:
                self._unregister(buffer)

    @abstractmethod
    def upload(self, device_address: int, host_address: int, size_bytes: int) -> None:
        """Queue a copy from memory that `pin` holds, on the upload stream."""

    @abstractmethod
    def download(self, host_address: int, device_address: int, size_bytes: int) -> None:
        """Queue a copy into such memory, also on the upload stream."""

    @abstractmethod
    def reaches(self, buffer: HostBuffer) -> bool:
        """Whether kernels can read and write memory that `pin` holds, at the host's own addresses."""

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
    def measure_memory_bandwidth(self, most_bytes: int = PROBE_BYTES) -> float:
        """The GPU's memory bandwidth in bytes per second: the better of a plain read and a copy."""

    @abstractmethod
    def _register(self, buffer: HostBuffer) -> bool:
        """Pin the memory, or return False if the driver refuses."""

    @abstractmethod
    def _unregister(self, buffer: HostBuffer) -> None: ...

    @abstractmethod
    def _drain(self) -> None:
        """Wait for both streams."""
