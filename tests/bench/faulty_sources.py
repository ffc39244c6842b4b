"""Loaded by the tests' workers. Each source misbehaves in its own way, and `direct` stays sound."""

import os
import signal
from dataclasses import replace

from ntbench.engine import assembly
from ntbench.engine.sources.mmap import MmapSource

_open_source = assembly.open_source


class WrongRows(MmapSource):
    def start(self, extent, buffer_offset):
        return super().start(replace(extent, offset=extent.offset - 34), buffer_offset)


def _open_faulty(name, model, files, buffer, *rest):
    if name == "mmap":
        os.kill(os.getpid(), signal.SIGKILL)
    if name == "mmap-advised":
        return WrongRows(files, buffer, advised=True)
    return _open_source(name, model, files, buffer, *rest)


assembly.open_source = _open_faulty
