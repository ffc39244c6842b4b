"""Forks a fresh process for each job, so that the engine is imported once and not once a repeat.

The server never touches CUDA or starts a thread, which is what makes its forks safe.
multiprocessing's fork server does not fit: its children import the caller's `__main__` again, which reruns a
script that has no guard, and it shares the caller's environment and process group.
"""

import ctypes
import gc
import os
import signal
import socket
import struct
import sys
import time
import traceback
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from ntbench.common.errors import NtbenchError

NUMBER = struct.Struct("i")  # the server answers each request with a pid, and later with an exit code

_PR_SET_PDEATHSIG = 1
_PROGRESS_PERIOD_S = 0.25


def die_with(parent: int) -> None:
    """Have the kernel kill this process when its parent ends, even by SIGKILL."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


class _Reporter:
    """A job's `Progress`, which is also its heartbeat. It is cheap enough to call for every token."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._task = ""
        self._sent_s = 0.0

    def __call__(self, task: str, done: float, total: float) -> None:
        now = time.perf_counter()
        if task != self._task or done >= total or now - self._sent_s > _PROGRESS_PERIOD_S:
            self._task, self._sent_s = task, now
            self._connection.send(("progress", (task, done, total)))


def _work(connection: Connection) -> None:
    try:
        job = connection.recv()
        connection.send(("done", job(_Reporter(connection))))
    except NtbenchError as error:
        connection.send(("error", error))
    except MemoryError:
        connection.send(("error", NtbenchError("It ran out of memory.", "Give a smaller --vram or --ram.")))
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}, line {frame.lineno}"
        connection.send(("error", NtbenchError(f"It crashed in {place}: {repr(error)[:500]}")))


def _become_worker(server: int, connection: int, log: int) -> NoReturn:
    try:
        die_with(server)
        os.dup2(log, sys.stdout.fileno())
        os.dup2(log, sys.stderr.fileno())
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
        with suppress(OSError):  # when memory runs out, the kernel should kill the worker, not its parent
            Path("/proc/self/oom_score_adj").write_text("1000")
        _work(Connection(connection))
    finally:
        os._exit(1)


def serve(parent: int, control: socket.socket, preload: list[str]) -> None:
    die_with(parent)
    for module in preload:
        import_module(module)
    gc.freeze()  # or a worker's first collection would copy every inherited page
    server = os.getpid()
    while descriptors := socket.recv_fds(control, 1, 2)[1]:
        if not (worker := os.fork()):
            control.close()
            _become_worker(server, *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        control.send(NUMBER.pack(worker))
        control.send(NUMBER.pack(os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])))


if __name__ == "__main__":
    with suppress(ConnectionError):  # the parent has left, and our standard error is the user's
        serve(int(sys.argv[1]), socket.socket(fileno=int(sys.argv[2])), sys.argv[3:])
