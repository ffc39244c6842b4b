"""The `mmap` sources: weights are faulted in through the page cache and copied into the caller's buffer.

Each range is dropped from the page cache after use. The kernel does that anyway for a model larger than
RAM. Without it, a smaller model would be read from the drive once, and the benchmark would measure RAM.
"""

import ctypes
import errno
import mmap
import os
import threading
from contextlib import ExitStack, suppress
from functools import partial
from itertools import pairwise

import numpy as np

from ntbench.common.files import changed_error
from ntbench.common.sizes import MIB, round_up
from ntbench.engine.backends.memory import PAGE_BYTES, HostBuffer
from ntbench.engine.gguf.tensor import Extent
from ntbench.engine.sources.base import Read
from ntbench.engine.sources.files import ModelFiles, read_error
from ntbench.engine.sources.pool import PooledSource

MADV_COLD = 20
MADV_POPULATE_READ = 22

# Work is cut at multiples of this in the file, so that no two windows share a folio of the page cache.
_WINDOW_BYTES = 4 * MIB
_ADVISED_THREADS = 8


class _IoVector(ctypes.Structure):
    _fields_ = (("iov_base", ctypes.c_size_t), ("iov_len", ctypes.c_size_t))


# Called through ctypes, since `mmap.madvise` keeps the GIL while it waits for the drive.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.madvise.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)
_libc.process_vm_readv.restype = ctypes.c_ssize_t
_libc.process_vm_readv.argtypes = (
    ctypes.c_int,
    *(ctypes.POINTER(_IoVector), ctypes.c_ulong) * 2,
    ctypes.c_ulong,
)


def _copy(target: int, source: int, size_bytes: int) -> bool:
    """Copy in the kernel, where a page that cannot be read is an error and not a SIGBUS."""
    copied = _libc.process_vm_readv(
        os.getpid(), _IoVector(target, size_bytes), 1, _IoVector(source, size_bytes), 1, 0
    )
    if copied < 0 and ctypes.get_errno() in (errno.EPERM, errno.ENOSYS):  # a sandbox forbids the call
        ctypes.memmove(target, source, size_bytes)
        return True
    return bool(copied == size_bytes)


class _Mapping:
    def __init__(self, files: ModelFiles, shard: int, advised: bool, stack: ExitStack) -> None:
        self._path = files.paths[shard]
        self._size_bytes = files.size_bytes(shard)
        self._window_locks = [threading.Lock() for _ in range(4 * _ADVISED_THREADS)]
        self._descriptor = files.reopen(shard, stack)
        try:
            mapping = stack.enter_context(mmap.mmap(self._descriptor, self._size_bytes, prot=mmap.PROT_READ))
        except OSError as error:
            raise read_error(self._path, error) from error
        except ValueError as error:  # the file is now shorter than the mapping
            raise changed_error(self._path) from error
        self._address: int = np.frombuffer(mapping, np.uint8).ctypes.data
        if advised:
            # Faults then read 2 MiB at a time. MADV_SEQUENTIAL and MADV_WILLNEED are both slower.
            with suppress(OSError):
                mapping.madvise(mmap.MADV_HUGEPAGE)
        with suppress(OSError):
            os.fdatasync(self._descriptor)  # dirty pages cannot be dropped
        os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def read(self, offset: int, size_bytes: int, target: int) -> None:
        """Copy a range that starts on a page and lies in one window."""
        address = self._address + offset
        # A folio that another thread is using could not be dropped.
        with self._window_locks[offset // _WINDOW_BYTES % len(self._window_locks)]:
            # Touches the pages in order. Kernels before 5.14 lack it, and there the copy does the same.
            failed = _libc.madvise(address, round_up(size_bytes, PAGE_BYTES), MADV_POPULATE_READ) < 0
            if (failed and ctypes.get_errno() == errno.EFAULT) or not _copy(target, address, size_bytes):
                if os.fstat(self._descriptor).st_size < self._size_bytes:
                    raise changed_error(self._path)
                raise read_error(self._path, OSError(errno.EIO, os.strerror(errno.EIO)))
            # A last page that is shared with the next range stays, or it would be read twice.
            self._evict(offset, size_bytes - size_bytes % PAGE_BYTES)

    def _evict(self, offset: int, size_bytes: int) -> None:
        if size_bytes:
            # Only whole folios can be dropped. This splits those that straddle the range's ends.
            for page in (offset, offset + size_bytes - PAGE_BYTES):
                _libc.madvise(self._address + page, PAGE_BYTES, MADV_COLD)
            _libc.madvise(self._address + offset, size_bytes, mmap.MADV_DONTNEED)
            os.posix_fadvise(self._descriptor, offset, size_bytes, os.POSIX_FADV_DONTNEED)


class MmapSource(PooledSource):
    """Plain: one thread and the kernel's own read-ahead. Advised: huge pages and several threads."""

    def __init__(self, files: ModelFiles, buffer: HostBuffer, *, advised: bool) -> None:
        self._buffer = buffer
        with ExitStack() as stack:
            self._mappings = [_Mapping(files, shard, advised, stack) for shard in range(len(files.paths))]
            super().__init__(_ADVISED_THREADS if advised else 1, stack)

    def start(self, extent: Extent, buffer_offset: int) -> Read:
        mapping = self._mappings[extent.shard]
        lead = extent.offset % PAGE_BYTES
        first, end = extent.offset - lead, extent.offset + extent.size_bytes
        cuts = [first, *range(round_up(first + 1, _WINDOW_BYTES), end, _WINDOW_BYTES), end]
        target = self._buffer.address + buffer_offset
        jobs = [
            partial(mapping.read, start, stop - start, target + start - first)
            for start, stop in pairwise(cuts)
        ]
        return self._submit(jobs, buffer_offset + lead)
