"""Opens a source by its name. The drivers for staged drives are imported only when they are used."""

from ntbench.common.progress import Progress, silent
from ntbench.engine.backends.memory import HostBuffer
from ntbench.engine.models import Model
from ntbench.engine.settings import SourceName
from ntbench.engine.sources.base import Source
from ntbench.engine.sources.direct import DirectSource
from ntbench.engine.sources.files import ModelFiles
from ntbench.engine.sources.mmap import MmapSource


def open_source(
    name: SourceName, model: Model, files: ModelFiles, buffer: HostBuffer, progress: Progress = silent
) -> Source:
    if name == "nvme":
        from ntbench.engine.sources.nvme.source import open_nvme

        return open_nvme(model, buffer, progress)
    if name == "staged":
        from ntbench.engine.sources.staged import open_staged

        return open_staged(model, buffer, progress)
    if name == "direct":
        return DirectSource(files, buffer)
    return MmapSource(files, buffer, advised=name == "mmap-advised")
