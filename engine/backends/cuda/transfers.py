"""Moves activations between NumPy and the card, in order with the compute stream."""

import ctypes
import struct
from typing import Any

import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from ntbench.common.sizes import MIB, round_up
from ntbench.engine.backends.base import Floats
from ntbench.engine.backends.cuda.launcher import Launcher
from ntbench.engine.backends.cuda.pinned_pool import PinnedPool
from ntbench.engine.backends.cuda.values import Matrix
from ntbench.engine.backends.cuda.variants import PLACE, divide_up
from ntbench.engine.backends.device import Device

STAGING_BYTES = 8 * MIB
_PLACE = struct.Struct("PPiiiii4x")


class Transfers:
    """Activations pass through one pinned buffer, which is reused once the stream has been drained."""

    def __init__(self, device: Device, launcher: Launcher) -> None:
        self._pinned_pool = PinnedPool(device)
        self._launcher = launcher
        self._address: int = runtime.hostAlloc(STAGING_BYTES, runtime.hostAllocMapped)
        self._bytes = np.ctypeslib.as_array((ctypes.c_uint8 * STAGING_BYTES).from_address(self._address))
        self._used_bytes = 0

    def stage(self, array: NDArray[Any]) -> int:
        """Return the address of a copy, for the next kernel to read."""
        if self._used_bytes + array.nbytes > STAGING_BYTES:
            self._drain()
        start = self._used_bytes
        self._used_bytes = round_up(start + array.nbytes, 256)
        self._bytes[start : start + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
        return self._address + start

    def write(self, words: NDArray[Any], address: int) -> None:
        """Copy an array of 4-byte items."""
        flat, step = words.reshape(1, -1), STAGING_BYTES // 4
        for first in range(0, flat.size, step):
            self.write_rows(flat[:, first : first + step], address + 4 * first, 0, add=False)

    def write_rows(self, rows: NDArray[Any], address: int, width: int, add: bool) -> None:
        """Copy or add rows of 4-byte items to rows that start `width` items apart."""
        step = STAGING_BYTES // rows[0].nbytes
        for first in range(0, len(rows), step):
            part, to = rows[first : first + step], address + 4 * first * width
            self.place(self.stage(part), part.shape[1], Matrix(to, *part.shape), width, add)

    def place(self, address: int, pitch: int, to: Matrix, to_pitch: int, add: bool) -> None:
        """Copy or add rows between any two places that the card can reach."""
        count = to.rows * to.columns
        arguments = _PLACE.pack(address, to.address, count, to.columns, pitch, to_pitch, add)
        self._launcher.launch(PLACE, (divide_up(count, PLACE.threads), 1, 1), arguments)

    def read(self, matrix: Matrix) -> Floats:
        count, step = matrix.rows * matrix.columns, STAGING_BYTES // 4
        if (values := self._pinned_pool.borrow(4 * count)) is not None:
            kind = runtime.memcpyDeviceToHost
            runtime.memcpyAsync(values.ctypes.data, matrix.address, 4 * count, kind, self._launcher.stream)
            self._drain()
        else:
            values = np.empty(count, np.float32)
            for first in range(0, count, step):
                part = values[first : first + step]
                self.place(matrix.address + 4 * first, 0, Matrix(self._address, 1, len(part)), 0, add=False)
                self._drain()
                part[:] = self._bytes[: part.nbytes].view(np.float32)
        return values.reshape(matrix.rows, matrix.columns)

    def close(self) -> None:
        self._drain()
        self._pinned_pool.close()
        runtime.freeHost(self._address)

    def _drain(self) -> None:
        runtime.streamSynchronize(self._launcher.stream)
        self._used_bytes = 0
