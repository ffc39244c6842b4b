"""The `staged` source: O_DIRECT on a staged drive that the kernel has. It is the fair trial for `nvme`."""

from contextlib import ExitStack, suppress
from pathlib import Path

from ntbench.common.progress import Progress, silent
from ntbench.common.staged_drive import PARTITION_NAME, PARTITION_START_BYTES
from ntbench.engine.backends.memory import HostBuffer
from ntbench.engine.gguf.tensor import Extent
from ntbench.engine.models.model import Model
from ntbench.engine.sources.base import Read, Source
from ntbench.engine.sources.direct import DEPTH, DirectReader, FileRange
from ntbench.engine.sources.files import kernel_read_bytes
from ntbench.engine.staging.block_device import PartitionReader, open_for_reading
from ntbench.engine.staging.catalog import Locator, StagedModel
from ntbench.engine.staging.search import Survey, check_fresh
from ntbench.engine.staging.striping import DriveRange
from ntbench.engine.staging.volume import read_partition

_DISKS = Path("/sys/block")
_HOW_TO_ENABLE = (
    "With a spare NVMe drive (`ntbench doctor` lists them): `sudo ntbench stage MODEL DEVICE`, "
    "or `sudo ntbench unbind DEVICE` if it is staged and bound."
)


class StagedSource(Source):
    def __init__(self, staged: StagedModel[PartitionReader], buffer: HostBuffer, devices: ExitStack) -> None:
        self._devices = [partition.device for partition in staged.drives]
        self._locator = Locator(staged.staging, staged.striping())
        self._reader = DirectReader(buffer, depth=DEPTH * len(staged.drives))
        self._resources = devices.pop_all()
        self._resources.callback(self._reader.close)

    def start(self, extent: Extent, buffer_offset: int) -> Read:
        runs, lead_bytes = self._locator.locate(extent)
        segments = [self._segment(run, buffer_offset) for run in runs]
        return self._reader.start(segments, buffer_offset + lead_bytes)

    def counted_bytes(self) -> int:
        return kernel_read_bytes()

    def close(self) -> None:
        self._resources.close()

    def _segment(self, run: DriveRange, buffer_offset: int) -> FileRange:
        device, offset = self._devices[run.drive], run.offset - PARTITION_START_BYTES
        return FileRange(
            device.descriptor, offset, run.size_bytes, buffer_offset + run.done_bytes, device.name
        )


def staged_partitions() -> dict[Path, Path]:
    """Our partitions that the kernel sees, each with its namespace. No other drive is ever opened."""
    found = {}
    for uevent in sorted(_DISKS.glob("nvme*/nvme*p1/uevent")):
        with suppress(OSError):  # the drive has just gone
            if f"PARTNAME={PARTITION_NAME}".encode() in uevent.read_bytes().splitlines():
                found[Path("/dev", uevent.parent.name)] = Path("/dev", uevent.parents[1].name)
    return found


def find_staged(model: Model, stack: ExitStack, progress: Progress) -> StagedModel[PartitionReader]:
    survey: Survey[PartitionReader] = Survey()
    for path in staged_partitions():
        with survey.noting_problems():
            partition = PartitionReader(stack.enter_context(open_for_reading(path)))
            survey.volumes.append(read_partition(partition, partition.size_bytes))
    staged = survey.find(model, "staged drive that the kernel has", _HOW_TO_ENABLE)
    check_fresh(model, staged.staging, progress)
    return staged


def open_staged(model: Model, buffer: HostBuffer, progress: Progress = silent) -> Source:
    with ExitStack() as stack:
        return StagedSource(find_staged(model, stack, progress), buffer, stack)
