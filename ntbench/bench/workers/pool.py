"""Runs one job at a time, each in its own process, and survives a job that crashes or hangs."""

import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import IO, Any, Self, TypeVar

import psutil

from ntbench.bench.workers import forkserver
from ntbench.common.errors import NtbenchError
from ntbench.common.progress import Progress, silent

T = TypeVar("T")
Job = Callable[[Progress], T]
"""Anything that can be pickled, such as a `functools.partial` of a module's function."""
Watch = Callable[[psutil.Process, str], None]
"""Called with the worker and its current task: when the task changes, and at least every `TICK_S`."""

TICK_S = 0.25
_IDLE_LIMIT_S = 60.0
_GRACE_S = 5.0
_EXIT_LIMIT_S = 60.0  # unpinning tens of gigabytes takes a while


class OutOfTimeError(Exception):
    """The run's time limit came while a job was running."""


class Workers:
    def __init__(self, preload: Sequence[str], timeout_s: float) -> None:
        self.deadline_s = math.inf  # by `time.perf_counter`
        self._preload = preload
        self._timeout_s = timeout_s
        self._start_server()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop_server()

    def run(self, job: Job[T], progress: Progress = silent, watch: Watch | None = None) -> T:
        """Return what the job returns. However it fails, this raises an `NtbenchError` that says how."""
        ours, theirs = Pipe()
        with ours, tempfile.TemporaryFile() as log:
            with theirs:
                worker = self._fork(theirs, log)
            try:
                ours.send(job)
                outcome: T = self._follow(worker, ours, progress, watch)
            except (EOFError, ConnectionError):
                raise _death(self._reap(worker, 0), log) from None
            except BaseException:
                self._reap(worker, 0)
                raise
            self._reap(worker, _EXIT_LIMIT_S)
            return outcome

    def _start_server(self) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        # The server gets our `sys.path`, and -P keeps the working directory off it.
        command = [sys.executable, "-P", "-m", forkserver.__name__, str(os.getpid()), str(theirs.fileno())]
        with theirs:
            self._server = subprocess.Popen(
                [*command, *self._preload],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ
                | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                process_group=0,  # Ctrl-C reaches only us, and we stop the worker cleanly
            )

    def _stop_server(self) -> None:
        self._server.kill()
        self._server.wait()
        self._control.close()

    def _restart_server(self) -> None:
        self._stop_server()
        self._start_server()

    def _answer(self, limit_s: float | None) -> int | None:
        with suppress(ConnectionError):
            if wait([self._control], limit_s) and (answer := self._control.recv(forkserver.NUMBER.size)):
                return int(forkserver.NUMBER.unpack(answer)[0])
        return None

    def _fork(self, connection: Connection, log: IO[bytes]) -> psutil.Process:
        with suppress(ConnectionError, psutil.NoSuchProcess):
            socket.send_fds(self._control, [b"."], [connection.fileno(), log.fileno()])
            if pid := self._answer(None):
                return psutil.Process(pid)
        self._restart_server()
        raise NtbenchError("A worker process could not be started.", "Check that memory is free.")

    def _follow(
        self, worker: psutil.Process, connection: Connection, progress: Progress, watch: Watch | None
    ) -> Any:
        watchdog, task = _Watchdog(worker, self._timeout_s), ""
        while True:
            silent_tick = not connection.poll(TICK_S)
            if not silent_tick:
                kind, content = connection.recv()
                if kind == "done":
                    return content
                if kind == "error":
                    raise content
                task = content[0]
                watchdog.beat()
                progress(*content)
            if time.perf_counter() > self.deadline_s:
                raise OutOfTimeError
            with suppress(psutil.NoSuchProcess):  # whether it had finished or not, the pipe will tell
                if silent_tick:
                    watchdog.check()
                if watch:
                    watch(worker, task)

    def _reap(self, worker: psutil.Process, patience_s: float) -> int:
        """Wait for the worker to exit, or kill it, so that the next finds its memory and devices free."""
        code = self._answer(patience_s)
        for stop, limit_s in ((worker.terminate, _GRACE_S), (worker.kill, _EXIT_LIMIT_S)):
            if code is None:
                with suppress(psutil.NoSuchProcess):
                    stop()
                    worker.resume()
                code = self._answer(limit_s)
        if code is None:  # the server is dead, or waits for a worker that is stuck in the kernel
            self._restart_server()
        return -signal.SIGKILL if code is None else code


class _Watchdog:
    """A worker has hung if it reports no progress for the timeout, or for a minute without CPU or I/O."""

    def __init__(self, worker: psutil.Process, timeout_s: float) -> None:
        self._worker = worker
        self._timeout_s = timeout_s
        self._cpu_s = 0.0
        self.beat()

    def beat(self) -> None:
        self._silent_s = self._idle_s = 0.0

    def check(self) -> None:
        # Ticks are counted instead of clock time, so that suspending this process is not taken for a hang.
        cpu_s = sum(self._worker.cpu_times()[:2])
        idle = cpu_s == self._cpu_s and self._worker.status() != psutil.STATUS_DISK_SLEEP
        self._idle_s = self._idle_s + TICK_S if idle else 0.0
        self._cpu_s = cpu_s
        self._silent_s += TICK_S
        if self._silent_s >= self._timeout_s or self._idle_s >= _IDLE_LIMIT_S:
            raise NtbenchError(
                f"It hung: it made no progress for {self._silent_s:.0f} s and was stopped.",
                "If it is only slow, raise `timeout` in the profile.",
            )


def _death(exit_code: int, log: IO[bytes]) -> NtbenchError:
    if exit_code == -signal.SIGKILL:
        return NtbenchError(
            "It was killed by SIGKILL, which is what the kernel does when memory runs out.",
            "Give a smaller --ram, or close other programs.",
        )
    if exit_code < 0:
        return NtbenchError(f"It crashed: {signal.strsignal(-exit_code)}.")
    log.seek(max(0, log.seek(0, os.SEEK_END) - 2000))
    last_lines = log.read().decode(errors="replace").strip().splitlines()[-1:]
    return NtbenchError(
        f"It crashed: {last_lines[0][:300]}" if last_lines else "It was stopped from outside."
    )
