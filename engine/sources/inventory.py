"""Finds and describes staged drives, through whichever driver has them: the kernel's or ours."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from ntbench.common.bound_drives import PCI_DEVICES, marked_addresses
from ntbench.common.errors import UnavailableError
from ntbench.common.progress import Progress, silent
from ntbench.engine.models import Model
from ntbench.engine.sources.nvme.drives import BoundDrives
from ntbench.engine.sources.nvme.source import find_bound
from ntbench.engine.sources.staged import find_staged, staged_partitions
from ntbench.engine.staging import BlockReader, Survey, read_volume
from ntbench.engine.staging.block_device import open_for_reading

# The PCI vendors of QEMU (two), VMware, VirtualBox, Parallels, Hyper-V, Amazon EC2 and Google Cloud.
_HYPERVISOR_VENDORS = {0x1B36, 0x1AF4, 0x15AD, 0x80EE, 0x1AB8, 0x1414, 0x1D0F, 0x1AE0}


@dataclass(frozen=True)
class DriveDescription:
    """What a report says about a drive. It has no serial number, since reports are published."""

    model_name: str
    pci_address: str
    emulated: bool


def describe_drives(
    model: Model, source_name: str, progress: Progress = silent
) -> tuple[DriveDescription, ...]:
    """The drives that the "nvme" or "staged" source would read. Raises what opening that source would."""
    with ExitStack() as stack:
        if source_name == "nvme":
            _, staged = find_bound(model, stack, progress)
            return tuple(_describe(drive.model_name, drive.name) for drive in staged.drives)
        return tuple(_describe_partition(drive.name) for drive in find_staged(model, stack, progress).drives)


def _describe_partition(path: str) -> DriveDescription:
    folder = Path("/sys/class/block", Path(path).name).resolve().parent / "device"
    # With native multipath that folder is the NVMe subsystem, which links to its controllers.
    addresses = [*folder.glob("address"), *sorted(folder.glob("nvme*/address"))]
    model_name = (folder / "model").read_text(errors="replace").strip()
    return _describe(model_name, addresses[0].read_text().strip() if addresses else "")


def _describe(model_name: str, pci_address: str) -> DriveDescription:
    paths = (Path("/", PCI_DEVICES, pci_address, name) for name in ("vendor", "subsystem_vendor"))
    vendors = {int(path.read_text(), 16) for path in paths if path.exists()}
    return DriveDescription(model_name, pci_address, emulated=bool(vendors & _HYPERVISOR_VENDORS))


@contextmanager
def survey_drives(drives: Mapping[str, Sequence[Path]]) -> Iterator[Survey[BlockReader]]:
    """Open the given drives for reading, or every staged drive if none is given.

    `drives` maps each PCI address to its block devices. A drive that the kernel does not have has none.
    """
    paths, addresses = list(staged_partitions().values()), marked_addresses()
    survey: Survey[BlockReader] = Survey()
    if drives:
        paths = [path for devices in drives.values() for path in devices]
        addresses = [address for address in drives if address in addresses]
    for address, devices in drives.items():
        if not devices and address not in addresses:
            cause = f"{address} is neither with the kernel's driver nor bound by ntbench."
            survey.problems.append(UnavailableError(cause, "Run `ntbench doctor`."))
    with ExitStack() as stack:
        for path in paths:
            with survey.noting_problems():
                if volume := read_volume(stack.enter_context(open_for_reading(path))):
                    survey.volumes.append(volume)
        with survey.noting_problems():
            bound = stack.enter_context(closing(BoundDrives(addresses))).survey
            survey.volumes += bound.volumes
            survey.problems += bound.problems
        yield survey
