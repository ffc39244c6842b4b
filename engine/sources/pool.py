"""The base of the sources that read through the kernel: threads keep several blocking reads in flight."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from queue import SimpleQueue

from ntbench.common.errors import NtbenchError
from ntbench.engine.sources.base import Read, Source
from ntbench.engine.sources.files import kernel_read_bytes

Job = Callable[[], None]


class PooledSource(Source):
    """Takes over `resources`, and closes them once its threads have ended.

    It does not use `ThreadPoolExecutor`, whose futures cost more than a small read does.
    """

    def __init__(self, threads: int, resources: ExitStack) -> None:
        self._queue: SimpleQueue[tuple[Job, Read] | None] = SimpleQueue()
        self._closing = False
        self._threads = [
            threading.Thread(target=self._work, name="read", daemon=True) for _ in range(threads)
        ]
        for thread in self._threads:
            thread.start()
        self._resources = resources.pop_all()

    def counted_bytes(self) -> int:
        return kernel_read_bytes()

    def close(self) -> None:
        """Drop the jobs that have not begun, and wait for the others."""
        self._closing = True
        with self._resources:
            for _ in self._threads:
                self._queue.put(None)
            for thread in self._threads:
                thread.join()

    def _submit(self, jobs: Sequence[Job], data_offset: int) -> Read:
        read = Read(data_offset, parts=len(jobs))
        for job in jobs:
            self._queue.put((job, read))
        return read

    def _work(self) -> None:
        while task := self._queue.get():
            job, read = task
            try:
                if self._closing:
                    raise NtbenchError("The read was cancelled.")
                job()
            except Exception as error:
                read.finish(error)
            else:
                read.finish()
