"""The `direct` source: several O_DIRECT reads at a time, straight into the caller's buffer."""

import errno
import os
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from ntbench.common.errors import UnavailableError
from ntbench.common.files import changed_error
from ntbench.common.sizes import MIB, round_up
from ntbench.engine.backends.memory import PAGE_BYTES, HostBuffer
from ntbench.engine.gguf.tensor import Extent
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


class DirectReader(PooledSource):
    """Reads ranges of open files or block devices into one buffer, `depth` requests at a time."""

    def __init__(self, buffer: HostBuffer, resources: ExitStack, request_bytes: int, depth: int) -> None:
        self._view = buffer.bytes.data
        self._request_bytes = request_bytes
        super().__init__(depth, resources)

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

    def start(self, extent: Extent, buffer_offset: int) -> Read:
        lead = extent.offset % PAGE_BYTES
        descriptor, name = self._descriptors[extent.shard], self._names[extent.shard]
        span = FileRange(descriptor, extent.offset - lead, lead + extent.size_bytes, buffer_offset, name)
        return self._start_ranges([span], buffer_offset + lead)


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
