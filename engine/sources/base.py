"""What every way of reading a drive offers. A source knows nothing of tensors or CUDA."""

from abc import ABC, abstractmethod
from typing import Protocol, Self

from ntbench.common.sizes import round_up
from ntbench.engine.backends.memory import PAGE_BYTES
from ntbench.engine.gguf.tensor import Extent


def room_for(size_bytes: int) -> int:
    """The buffer space that a read needs, since it is widened to whole pages on both sides."""
    return round_up(size_bytes, PAGE_BYTES) + PAGE_BYTES


class Read(Protocol):
    def wait(self) -> int:
        """Block until all the bytes are there, and return the buffer offset of the first.

        Raises `NtbenchError` if they cannot be read.
        """

    @property
    def finished_s(self) -> float:
        """The `time.perf_counter` at which the last byte arrived. Valid after `wait`."""


class Source(ABC):
    """Reads extents into the one `HostBuffer` that it was made with.

    Reads make progress with nobody waiting, and are served about in the order of their start.
    One thread may call `start` while another calls `Read.wait`.
    """

    @abstractmethod
    def start(self, extent: Extent, buffer_offset: int) -> Read:
        """Begin a read into the `room_for(extent.size_bytes)` bytes at a page-aligned offset."""

    @abstractmethod
    def counted_bytes(self) -> int:
        """A running count of bytes that came from the drive, by the kernel or by the drive's completions."""

    @abstractmethod
    def close(self) -> None:
        """Stop. Nothing writes to the buffer once this returns."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
