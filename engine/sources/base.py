"""What every source of weights offers. A source knows nothing of tensors or CUDA."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Self

from ntbench.common.sizes import round_up
from ntbench.common.temperature import TemperatureLog
from ntbench.engine.backends.memory import PAGE_BYTES
from ntbench.engine.gguf.tensor import Extent


def room_for(size_bytes: int) -> int:
    """The buffer space that a read needs, since it is widened to whole pages on both sides."""
    return round_up(size_bytes, PAGE_BYTES) + PAGE_BYTES


class Read:
    """A read in flight, whose first byte will be at `data_offset` in the buffer."""

    def __init__(self, data_offset: int, parts: int = 1) -> None:
        self.finished_s = 0.0  # the `time.perf_counter` at which the last byte arrived
        self._data_offset = data_offset
        self._parts_left = parts
        self._error: Exception | None = None
        self._counting = threading.Lock()
        # Not an Event: Ctrl-C in its `wait` can leave it locked, and the finishing thread stuck on it.
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def finish(self, error: Exception | None = None) -> None:
        """The source calls this once for each part, from any thread."""
        with self._counting:
            self._error = self._error or error
            self._parts_left -= 1
            if not self._parts_left:
                self.finished_s = time.perf_counter()
                self._unfinished.release()

    def wait(self) -> int:
        """Block until every part has ended. Return `data_offset`, or raise the first error."""
        with self._unfinished:
            if self._error:
                raise self._error
        return self._data_offset


class Source(ABC):
    """Reads extents into the one `HostBuffer` that it was made with.

    Reads proceed in the background, roughly in the order in which they were started.
    One thread may call `start` while another calls `Read.wait`.
    """

    @abstractmethod
    def start(self, extent: Extent, buffer_offset: int) -> Read:
        """Begin a read into the `room_for(extent.size_bytes)` bytes at a page-aligned offset."""

    @abstractmethod
    def counted_bytes(self) -> int:
        """The bytes that came from the drive so far, as counted by the kernel or from NVMe completions."""

    @abstractmethod
    def close(self) -> None:
        """Stop. Nothing writes to the buffer once this returns."""

    def warnings(self) -> Iterable[str]:
        """What has slowed the drives so far. Each begins with its kind and a colon."""
        return ()

    def watch_temperature(self) -> list[TemperatureLog]:
        """Start a log for each drive that the kernel cannot read. The logs grow until `close`."""
        return []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
