"""Linux's asynchronous I/O, for reads that the calling thread will wait for.

Handing a read to another thread and back costs about 0.2 ms, as much as an SSD needs for an expert.
Python has no binding for these system calls, and libaio is often not installed.
"""

import ctypes
import errno
import os
import platform
import time
from collections.abc import Callable
from itertools import count
from typing import NamedTuple, Self

_DEPTH = 256
_POLLING_S = 0.002  # a sleeping core is slow to wake, so a wait begins by polling


class _Calls(NamedTuple):
    io_setup: int
    io_destroy: int
    io_getevents: int
    io_submit: int


_CALLS = {"x86_64": _Calls(206, 207, 208, 209), "aarch64": _Calls(0, 1, 4, 2)}.get(platform.machine())
_syscall = ctypes.CDLL(None, use_errno=True).syscall
_syscall.argtypes = (ctypes.c_long,) * 6


class AioQueue:
    """For one thread. A request's callback gets the bytes that were read, or a negative error number."""

    def __init__(self, calls: _Calls, context: int) -> None:
        self._calls = calls
        self._context = context
        self._callbacks: dict[int, Callable[[int], None]] = {}
        self._tags = count(1)
        self._request = (ctypes.c_uint64 * 8)()  # struct iocb; opcode 0 is a read
        self._requests = ctypes.c_void_p(ctypes.addressof(self._request))
        self._event = (ctypes.c_int64 * 4)()  # struct io_event
        self._no_wait = (ctypes.c_int64 * 2)()

    @classmethod
    def open(cls) -> Self | None:
        """None where the kernel or a sandbox does not offer it."""
        context = ctypes.c_ulong()
        if not _CALLS or _syscall(_CALLS.io_setup, _DEPTH, ctypes.addressof(context), 0, 0, 0):
            return None
        return cls(_CALLS, context.value)

    def submit(
        self, descriptor: int, address: int, size_bytes: int, offset: int, callback: Callable[[int], None]
    ) -> bool:
        """Whether the kernel took the request."""
        if len(self._callbacks) >= _DEPTH:
            return False
        tag = next(self._tags)
        self._request[:6] = [tag, 0, descriptor << 32, address, size_bytes, offset]
        self._callbacks[tag] = callback
        taken = _syscall(self._calls.io_submit, self._context, 1, ctypes.addressof(self._requests), 0, 0) == 1
        if not taken:
            del self._callbacks[tag]
        return bool(taken)

    def finish_one(self) -> None:
        """Wait for any request, and call it back. After Ctrl-C, the next call may repeat that callback."""
        event, sleeps_from_s = self._event, time.perf_counter() + _POLLING_S
        while not event[0]:
            timeout = ctypes.addressof(self._no_wait) if time.perf_counter() < sleeps_from_s else 0
            got = _syscall(self._calls.io_getevents, self._context, 1, 1, ctypes.addressof(event), timeout)
            if got < 0 and (number := ctypes.get_errno()) != errno.EINTR:
                raise OSError(number, os.strerror(number))
        if callback := self._callbacks.get(event[0]):
            callback(event[2])
            del self._callbacks[event[0]]
        event[0] = 0

    def close(self) -> None:
        """The kernel first waits for the requests in flight."""
        _syscall(self._calls.io_destroy, self._context, 0, 0, 0, 0)
