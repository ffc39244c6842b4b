"""Pinned arrays that are lent to callers, so that a large download needs no copy and no fresh pages."""

import ctypes
import weakref
from contextlib import ExitStack

import numpy as np

from ntbench.common.sizes import KIB, MIB
from ntbench.engine.backends.base import Floats
from ntbench.engine.backends.device import Device
from ntbench.engine.backends.memory import HostBuffer

_LEAST_BYTES, _MOST_BYTES = 256 * KIB, 128 * MIB  # up to the logits of a 256-token tree


class _Slot:
    def __init__(self) -> None:
        self.pinning = ExitStack()
        self._buffer: HostBuffer | None = None
        self._loan: weakref.ref[object] | None = None

    def is_free(self) -> bool:
        return self._loan is None or self._loan() is None

    def lend(self, device: Device, size_bytes: int) -> Floats:
        if self._buffer is None or self._buffer.size_bytes < size_bytes:
            self._buffer = None
            self.pinning.close()
            buffer = HostBuffer(1 << (size_bytes - 1).bit_length())
            self.pinning.enter_context(device.pin(buffer))
            self._buffer = buffer
        # Every view of the array keeps this object alive, and it keeps the memory alive after `close`.
        loan = (ctypes.c_float * (size_bytes // 4)).from_buffer(self._buffer.bytes.data)
        self._loan = weakref.ref(loan)
        return np.ctypeslib.as_array(loan)


class PinnedPool:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._slots = (_Slot(), _Slot())  # a caller often still holds the last pass's logits

    def borrow(self, size_bytes: int) -> Floats | None:
        """An array that is the caller's until its last view is dropped. None if there is none to spare."""
        if _LEAST_BYTES <= size_bytes <= _MOST_BYTES:
            for slot in self._slots:
                if slot.is_free():
                    return slot.lend(self._device, size_bytes)
        return None

    def close(self) -> None:
        for slot in self._slots:
            slot.pinning.close()
