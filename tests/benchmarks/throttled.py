"""Loaded by a benchmark's workers: one that opens a model below `held-to-N` reads N bytes a second."""

import re
import threading
import time

from ntbench.bench.workers.repeat import ModelFile
from ntbench.engine.sources.direct import DirectReader, DirectSource

_open = ModelFile.open


class Pace:
    """Every read really happens, but none ends before a drive of this rate would have served it."""

    def __init__(self, bytes_per_s):
        self._bytes_per_s = bytes_per_s
        self._free_s = 0.0
        self._lock = threading.Lock()

    def paced(self, start):
        def start_paced(source, extent, buffer_offset):
            with self._lock:
                began_s = max(self._free_s, time.perf_counter())
                due_s = self._free_s = began_s + extent.size_bytes / self._bytes_per_s
            read = start(source, extent, buffer_offset)
            wait = read.wait

            def wait_until_due():
                data_offset = wait()
                if (early_s := due_s - time.perf_counter()) > 0:
                    time.sleep(early_s)
                read.finished_s = max(read.finished_s, due_s)
                return data_offset

            read.wait = wait_until_due
            return read

        return start_paced


def _open_throttled(file):
    if held := re.search(r"/held-to-(\d+)/", str(file.path)):
        pace = Pace(int(held[1]))
        DirectSource.start = pace.paced(DirectReader.start)
        DirectSource.start_awaited = pace.paced(DirectReader.start_awaited)
    return _open(file)


ModelFile.open = _open_throttled
