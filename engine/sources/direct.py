"""The `direct` source: O_DIRECT reads at depth, straight into the caller's buffer."""

import errno
import os
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

from ntbench.common.errors import UnavailableError
from ntbench.common.sizes import MIB, round_up
from ntbench.engine.backends.memory import PAGE_BYTES, HostBuffer
from ntbench.engine.gguf.tensor import Extent
from ntbench.engine.sources.base import Read, Source
from ntbench.engine.sources.files import ModelFiles, changed_error, kernel_read_bytes, read_error
from ntbench.engine.sources.pool import ReadPool

REQUEST_BYTES = 4 * MIB
DEPTH = 8


class FileRange(NamedTuple):
    """Both offsets are page-aligned. The size is widened to whole pages; only that padding may be missing."""

    descriptor: int
    offset: int
    size_bytes: int
    buffer_offset: int
    name: str  # of the file or drive, for messages


class DirectReader:
    """Reads segments of open files or block devices into one buffer, `depth` requests at a time."""

    def __init__(self, buffer: HostBuffer, request_bytes: int = REQUEST_BYTES, depth: int = DEPTH) -> None:
        self._view = buffer.bytes.data
        self._request_bytes = request_bytes
        self._pool = ReadPool(depth)

    def start(self, segments: Sequence[FileRange], data_offset: int) -> Read:
        """Begin one read of all the segments. Its `wait` returns `data_offset`."""
        jobs = [
            partial(self._read, segment, start, min(self._request_bytes, segment.size_bytes - start))
            for segment in segments
            for start in range(0, segment.size_bytes, self._request_bytes)
        ]
        return self._pool.submit(jobs, data_offset)

    def close(self) -> None:
        self._pool.close()

    def _read(self, segment: FileRange, start: int, size_bytes: int) -> None:
        target = self._view[segment.buffer_offset + start :][: round_up(size_bytes, PAGE_BYTES)]
        done = 0
        while done < size_bytes:
            resume = done - done % PAGE_BYTES  # a short read may stop where O_DIRECT cannot start
            try:
                count = os.preadv(segment.descriptor, [target[resume:]], segment.offset + start + resume)
            except OSError as error:
                raise read_error(segment.name, error) from error
            if resume + count <= done:
                raise changed_error(segment.name)
            done = resume + count


class DirectSource(Source):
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
        self._descriptors = []
        with ExitStack() as stack:
            for shard in range(len(files.paths)):
                try:
                    descriptor = _open_direct(files, shard, buffer)
                except UnavailableError:
                    if not or_buffered:
                        raise
                    descriptor = files.reopen(shard)
                stack.callback(os.close, descriptor)
                self._descriptors.append(descriptor)
            self._reader = DirectReader(buffer, request_bytes, depth)
            stack.callback(self._reader.close)
            self._resources = stack.pop_all()

    def start(self, extent: Extent, buffer_offset: int) -> Read:
        lead = extent.offset % PAGE_BYTES
        descriptor, name = self._descriptors[extent.shard], self._names[extent.shard]
        segment = FileRange(descriptor, extent.offset - lead, lead + extent.size_bytes, buffer_offset, name)
        return self._reader.start([segment], buffer_offset + lead)

    def counted_bytes(self) -> int:
        return kernel_read_bytes()

    def close(self) -> None:
        self._resources.close()


def _open_direct(files: ModelFiles, shard: int, buffer: HostBuffer) -> int:
    """Open with O_DIRECT and try it: some file systems accept the flag and fail the first read."""
    path = files.paths[shard]
    with ExitStack() as stack:
        try:
            descriptor = files.reopen(shard, os.O_DIRECT)
            stack.callback(os.close, descriptor)
            os.preadv(descriptor, [buffer.bytes.data[:PAGE_BYTES]], 0)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                raise read_error(path, error) from error
            raise UnavailableError(
                f"{path} is on a file system ({_file_system_of(path)}) that cannot do direct I/O.",
                "Move the model to ext4 or XFS, or use --source mmap.",
            ) from error
        stack.pop_all()
    return descriptor


def _file_system_of(path: Path) -> str:
    real_path = path.resolve()
    mounts = [
        mount for mount in psutil.disk_partitions(all=True) if real_path.is_relative_to(mount.mountpoint)
    ]
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else "unknown"
