"""The `direct` source: several O_DIRECT reads at a time, straight into the caller's buffer."""

import errno
import os
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from typing import NamedTuple

from ntbench.common.errors import NtbenchError, UnavailableError
from ntbench.common.files import changed_error
from ntbench.common.sizes import MIB, round_up
from ntbench.engine.backends.memory import PAGE_BYTES, HostBuffer
from ntbench.engine.gguf.tensor import Extent
from ntbench.engine.sources.aio import AioQueue
from ntbench.engine.sources.base import Read
from ntbench.engine.sources.files import ModelFiles, file_system_of, read_error
from ntbench.engine.sources.pool import PooledSource

REQUEST_BYTES = 4 * MIB
DEPTH = 8


class FileRange(NamedTuple):
    """Both offsets are page-aligned. The size is rounded up to pages; the file may end in that padding."""

    descriptor: int
    offset: int
    size_bytes: int
    buffer_offset: int
    name: str  # of the file or drive, for messages


class _AwaitedRead(Read):
    """Its parts are in the kernel's queue. The thread that started it collects them in `wait`."""

    def __init__(self, queue: AioQueue, data_offset: int, redo: Callable[[FileRange], Read]) -> None:
        super().__init__(data_offset)
        self._queue = queue
        self._redo = redo
        self._in_flight: set[FileRange] = set()
        self._redone: list[Read] = []

    def add(self, span: FileRange, buffer_address: int) -> None:
        address, size_bytes = buffer_address + span.buffer_offset, round_up(span.size_bytes, PAGE_BYTES)
        if self._queue.submit(
            span.descriptor, address, size_bytes, span.offset, partial(self._arrived, span)
        ):
            self._in_flight.add(span)
        else:
            self._redone.append(self._redo(span))

    def wait(self) -> int:
        while self._in_flight:
            self._queue.finish_one()
        for read in self._redone:  # all of them must have ended before one raises
            with suppress(NtbenchError):
                read.wait()
        for read in self._redone:
            read.wait()
        self.finished_s = self.finished_s or time.perf_counter()
        return self._data_offset

    def _arrived(self, span: FileRange, count: int) -> None:
        if count < span.size_bytes:  # a plain read either finishes the job, or says what is wrong
            self._redone.append(self._redo(span))
        self._in_flight.discard(span)


class DirectReader(PooledSource):
    """Reads ranges of open files or block devices into one buffer, `depth` requests at a time."""

    def __init__(self, buffer: HostBuffer, resources: ExitStack, request_bytes: int, depth: int) -> None:
        self._view = buffer.bytes.data
        self._address = buffer.address
        self._request_bytes = request_bytes
        super().__init__(depth, resources)

    def start(self, extent: Extent, buffer_offset: int) -> Read:
        return self._start_ranges(*self._ranges(extent, buffer_offset))

    def start_awaited(self, extent: Extent, buffer_offset: int) -> Read:
        """`start`, but quicker for a caller that will itself wait. Only one thread may use it."""
        if not self._aio:
            return self.start(extent, buffer_offset)
        ranges, data_offset = self._ranges(extent, buffer_offset)
        read = _AwaitedRead(self._aio, data_offset, lambda span: self._start_ranges([span], 0))
        for span in ranges:
            read.add(span, self._address)
        return read

    @abstractmethod
    def _ranges(self, extent: Extent, buffer_offset: int) -> tuple[Sequence[FileRange], int]:
        """What to read, and where in the buffer the extent's first byte will be."""

    @cached_property
    def _aio(self) -> AioQueue | None:
        if queue := AioQueue.open():
            self._resources.callback(queue.close)
        return queue

    def _start_ranges(self, ranges: Sequence[FileRange], data_offset: int) -> Read:
        jobs = [
            partial(self._read, span, start, min(self._request_bytes, span.size_bytes - start))
            for span in ranges
            for start in range(0, span.size_bytes, self._request_bytes)
        ]
        return self._submit(jobs, data_offset)

    def _read(self, span: FileRange, start: int, size_bytes: int) -> None:
        target = self._view[span.buffer_offset + start :][: round_up(size_bytes, PAGE_BYTES)]
        done = 0
        while done < size_bytes:
            resume = done - done % PAGE_BYTES  # a short read may stop where O_DIRECT cannot start
            try:
                count = os.preadv(span.descriptor, [target[resume:]], span.offset + start + resume)
            except OSError as error:
                raise read_error(span.name, error) from error
            if resume + count <= done:
                raise changed_error(span.name)
            done = resume + count


class DirectSource(DirectReader):
    """With `or_buffered`, a file system that lacks O_DIRECT is read through the page cache."""

    def __init__(
        self,
        files: ModelFiles,
        buffer: HostBuffer,
        *,
        or_buffered: bool = False,
        request_bytes: int = REQUEST_BYTES,
        depth: int = DEPTH,
    ) -> None:
        self._names = [str(path) for path in files.paths]
        with ExitStack() as stack:
            self._descriptors = [
                _open_direct(files, shard, buffer, stack, or_buffered) for shard in range(len(files.paths))
            ]
            super().__init__(buffer, stack, request_bytes, depth)

    def _ranges(self, extent: Extent, buffer_offset: int) -> tuple[Sequence[FileRange], int]:
        lead = extent.offset % PAGE_BYTES
        descriptor, name = self._descriptors[extent.shard], self._names[extent.shard]
        span = FileRange(descriptor, extent.offset - lead, lead + extent.size_bytes, buffer_offset, name)
        return [span], buffer_offset + lead


def _open_direct(
    files: ModelFiles, shard: int, buffer: HostBuffer, stack: ExitStack, or_buffered: bool
) -> int:
    """Open with O_DIRECT and try it: some file systems accept the flag and fail the first read."""
    path = files.paths[shard]
    try:
        descriptor = files.reopen(shard, stack, os.O_DIRECT)
        os.preadv(descriptor, [buffer.bytes.data[:PAGE_BYTES]], 0)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise read_error(path, error) from error
        if or_buffered:
            return files.reopen(shard, stack)
        raise UnavailableError(
            f"{path} is on a file system ({file_system_of(path)}) that cannot do direct I/O.",
            "Move the model to ext4 or XFS, or use --source mmap.",
        ) from error
    return descriptor
