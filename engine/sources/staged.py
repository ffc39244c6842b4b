"""The `staged` source: O_DIRECT on a staged drive, through the kernel. It is the baseline for `nvme`."""

from contextlib import ExitStack, suppress
from pathlib import Path

from ntbench.common.progress import Progress, silent
from ntbench.common.staged_drive import PARTITION_NAME, PARTITION_START_BYTES
from ntbench.engine.backends.memory import HostBuffer
from ntbench.engine.gguf.tensor import Extent
from ntbench.engine.models.model import Model
from ntbench.engine.sources.base import Source
from ntbench.engine.sources.direct import DEPTH, REQUEST_BYTES, DirectReader, FileRange
from ntbench.engine.staging.block_device import PartitionReader, open_for_reading
from ntbench.engine.staging.catalog import StagedModel
from ntbench.engine.staging.search import Survey, check_fresh
from ntbench.engine.staging.volume import read_partition

_DISKS = Path("/sys/block")
_HOW_TO_ENABLE = (
    "With a spare NVMe drive (`ntbench doctor` lists them): `sudo ntbench stage MODEL DEVICE`, "
    "or `sudo ntbench unbind DEVICE` if it is staged and bound."
)


class StagedSource(DirectReader):
    def __init__(self, staged: StagedModel[PartitionReader], buffer: HostBuffer, devices: ExitStack) -> None:
        self._staged = staged
        super().__init__(buffer, devices, REQUEST_BYTES, DEPTH * len(staged.drives))

    def _ranges(self, extent: Extent, buffer_offset: int) -> tuple[list[FileRange], int]:
        located, lead_bytes = self._staged.locate(extent)
        ranges = []
        for drive, offset, size_bytes, done_bytes in located:
            device, target = self._staged.drives[drive].device, buffer_offset + done_bytes
            start = offset - PARTITION_START_BYTES
            ranges.append(FileRange(device.descriptor, start, size_bytes, target, device.name))
        return ranges, buffer_offset + lead_bytes


def staged_partitions() -> dict[Path, Path]:
    """Each ntbench partition's device, and its drive's. They come from sysfs: no other drive is opened."""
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
