"""Writes a synthetic model on several threads, past the page cache."""

import ctypes
import errno
import fcntl
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ntbench.common.files import atomic_file
from ntbench.common.progress import Progress
from ntbench.common.sizes import MIB, round_up
from ntbench.engine.backends.memory import HostBuffer
from ntbench.engine.gguf.writer import check_destination
from ntbench.engine.synth.content import CHUNK_BYTES, MARGIN_BYTES, Content

_THREADS = 12  # each makes a chunk and then waits for the drive, so they also give the queue its depth
_SECTOR_BYTES = 4096
_FLUSH_BYTES = 512 * MIB


def write_content(path: Path, content: Content, progress: Progress) -> None:
    check_destination(path, content.size_bytes)
    with atomic_file(path) as file:
        descriptor = file.fileno()
        _reserve(descriptor, round_up(content.size_bytes, _SECTOR_BYTES))
        _try_direct_io(descriptor)
        local = threading.local()

        def write_chunk(start: int) -> int:
            if not hasattr(local, "buffer"):
                local.buffer = HostBuffer(CHUNK_BYTES + 2 * MARGIN_BYTES).bytes
            content.fill(local.buffer, start)
            size = min(CHUNK_BYTES, content.size_bytes - start)
            _write_all(descriptor, local.buffer[MARGIN_BYTES:][: round_up(size, _SECTOR_BYTES)], start)
            return start + size

        pool = ThreadPoolExecutor(_THREADS)
        try:
            for end in pool.map(write_chunk, range(0, content.size_bytes, CHUNK_BYTES)):
                # Some file systems have no direct I/O, and some accept it and cache all the same.
                if end % _FLUSH_BYTES == 0:
                    os.fdatasync(descriptor)
                    os.posix_fadvise(descriptor, 0, end, os.POSIX_FADV_DONTNEED)
                progress(f"Writing {path.name}", end, content.size_bytes)
        finally:
            pool.shutdown(cancel_futures=True)
        os.ftruncate(descriptor, content.size_bytes)


def _reserve(descriptor: int, size_bytes: int) -> None:
    """Writes into reserved space run side by side, while writes that lengthen a file take turns."""
    os.ftruncate(descriptor, size_bytes)
    # This may fail unharmed. posix_fallocate would then write a byte into every block instead.
    ctypes.CDLL(None).fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size_bytes))


def _try_direct_io(descriptor: int) -> None:
    """Switch to direct I/O if a real write shows that the file system has it."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
        _write_all(descriptor, HostBuffer(_SECTOR_BYTES).bytes, 0)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)


def _write_all(descriptor: int, data: NDArray[np.uint8], offset: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(descriptor, data[done:].data, offset + done)
