"""Moves activations between NumPy and the GPU, in order with the compute stream."""

import ctypes
import struct
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from ntbench.common.errors import NtbenchError
from ntbench.common.sizes import KIB, MIB, format_size, round_up
from ntbench.engine.backends.base import Floats
from ntbench.engine.backends.cuda.launcher import Launcher
from ntbench.engine.backends.cuda.tensors import CudaMatrix
from ntbench.engine.backends.cuda.variants import STRIDED_COPY, divide_up
from ntbench.engine.backends.device import Device, Inbox
from ntbench.engine.backends.memory import HostBuffer

STAGING_BYTES = 8 * MIB
_MIN_POOLED_BYTES, _MAX_POOLED_BYTES = 256 * KIB, 512 * MIB  # up to the logits of a 512-token tree
_COPY_ARGUMENTS = struct.Struct("PPiiiii4x")


class _PinnedSlot:
    def __init__(self) -> None:
        self.pinning = ExitStack()
        self._buffer: HostBuffer | None = None
        self._in_use: weakref.ref[object] | None = None

    def is_free(self) -> bool:
        return self._in_use is None or self._in_use() is None

    def acquire(self, device: Device, size_bytes: int) -> Floats:
        if self._buffer is None or self._buffer.size_bytes < size_bytes:
            self._buffer = None
            self.pinning.close()
            buffer = HostBuffer(1 << (size_bytes - 1).bit_length())
            self.pinning.enter_context(device.pin(buffer))
            self._buffer = buffer
        # Every view of the array keeps this object alive, and it keeps the memory alive after `close`.
        array = (ctypes.c_float * (size_bytes // 4)).from_buffer(self._buffer.bytes.data)
        self._in_use = weakref.ref(array)
        return np.ctypeslib.as_array(array)


class PinnedPool:
    """Pinned arrays for large downloads, which then need no second copy and no page faults."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._slots = (_PinnedSlot(), _PinnedSlot())  # a caller often still holds the last pass's logits

    def acquire(self, size_bytes: int) -> Floats | None:
        """An array that is the caller's until its last view is dropped. None if no slot is free or fits."""
        if _MIN_POOLED_BYTES <= size_bytes <= _MAX_POOLED_BYTES:
            for slot in self._slots:
                if slot.is_free():
                    return slot.acquire(self._device, size_bytes)
        return None

    def close(self) -> None:
        for slot in self._slots:
            slot.pinning.close()


class Transfers:
    """Activations pass through one pinned buffer, which is reused once the stream has been drained."""

    def __init__(self, device: Device, launcher: Launcher) -> None:
        self._pinned_pool = PinnedPool(device)
        self._launcher = launcher
        try:
            self._address: int = runtime.hostAlloc(STAGING_BYTES, runtime.hostAllocMapped)
        except runtime.CUDARuntimeError as error:
            raise NtbenchError(
                f"The driver cannot pin even {format_size(STAGING_BYTES)} of RAM for the GPU ({error}).",
                "Close other programs that use the GPU, or use --backend cpu.",
            ) from error
        self._bytes = np.ctypeslib.as_array((ctypes.c_uint8 * STAGING_BYTES).from_address(self._address))
        self._used_bytes = 0

    def stage(self, array: NDArray[Any]) -> int:
        """Return the address of a copy, for the next kernel to read."""
        staged = self._reserve(array.nbytes)
        staged.view(array.dtype).reshape(array.shape)[...] = array
        return self._address + self._used_bytes - round_up(array.nbytes, 256)

    def open_inbox(self, rows: int, columns: int) -> Inbox:
        words = self._reserve(256 + 4 * rows * columns).view(np.uint32)
        words[0] = 0
        return Inbox(words[64:].view(np.float32).reshape(rows, columns), words[:1])

    def await_host(self, word: NDArray[np.uint32]) -> None:
        """Hold the stream until a word of an inbox is 1. Where the driver cannot, this thread waits."""
        if not self._launcher.hold_until_set(word.ctypes.data):
            while not word[0]:
                time.sleep(0)

    def write(self, words: NDArray[Any], address: int) -> None:
        """Copy an array of 4-byte items."""
        flat, step = words.reshape(-1), STAGING_BYTES // 4
        for first in range(0, len(flat), step):
            part = flat[first : first + step]
            self.copy(self.stage(part), 0, CudaMatrix(address + 4 * first, 1, len(part)), 0, add=False)

    def copy(self, address: int, pitch: int, to: CudaMatrix, to_pitch: int, add: bool) -> None:
        """Copy or add rows between any two addresses that the GPU can reach, with a pitch in words."""
        count = to.rows * to.columns
        arguments = _COPY_ARGUMENTS.pack(address, to.address, count, to.columns, pitch, to_pitch, add)
        self._launcher.launch(STRIDED_COPY, (divide_up(count, STRIDED_COPY.threads), 1, 1), arguments)

    def read(self, matrix: CudaMatrix, meanwhile: Callable[[], None] | None = None) -> Floats:
        count, step = matrix.rows * matrix.columns, STAGING_BYTES // 4
        if (values := self._pinned_pool.acquire(4 * count)) is not None:
            kind = runtime.memcpyDeviceToHost
            runtime.memcpyAsync(values.ctypes.data, matrix.address, 4 * count, kind, self._launcher.stream)
            self._drain(meanwhile)
        else:
            values = np.empty(count, np.float32)
            for first in range(0, count, step):
                part = values[first : first + step]
                staging = CudaMatrix(self._address, 1, len(part))
                self.copy(matrix.address + 4 * first, 0, staging, 0, add=False)
                self._drain(meanwhile)
                part[:] = self._bytes[: part.nbytes].view(np.float32)
        return values.reshape(matrix.rows, matrix.columns)

    def close(self) -> None:
        self._drain()
        self._pinned_pool.close()
        runtime.freeHost(self._address)

    def _reserve(self, size_bytes: int) -> NDArray[np.uint8]:
        if self._used_bytes + size_bytes > STAGING_BYTES:
            self._drain()
        start = self._used_bytes
        self._used_bytes = start + round_up(size_bytes, 256)
        return self._bytes[start : start + size_bytes]

    def _drain(self, first: Callable[[], None] | None = None) -> None:
        if first:
            first()
        runtime.streamSynchronize(self._launcher.stream)
        self._used_bytes = 0
