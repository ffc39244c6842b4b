"""A drive as the layout sees it, whether the kernel's driver has it or ours."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ntbench.common.bound_drives import PCI_DEVICES

# The PCI vendors of QEMU (two), VMware, VirtualBox, Parallels, Hyper-V, Amazon EC2 and Google Cloud.
_HYPERVISOR_VENDORS = {0x1B36, 0x1AF4, 0x15AD, 0x80EE, 0x1AB8, 0x1414, 0x1D0F, 0x1AE0}


class Drive(Protocol):
    @property
    def name(self) -> str:
        """What a user types to name it: a device path, or a PCI address."""

    @property
    def block_bytes(self) -> int: ...

    @property
    def size_bytes(self) -> int: ...

    def read(self, offset: int, size_bytes: int) -> memoryview:
        """Read whole blocks from the drive itself, not from a cache. Any thread may call this."""


@dataclass(frozen=True)
class DriveDescription:
    """What a published report may say of a drive."""

    model_name: str
    pci_address: str
    emulated: bool


def describe(model_name: str, pci_address: str, root: Path = Path("/")) -> DriveDescription:
    folder = root / PCI_DEVICES / pci_address
    vendors = {
        int(path.read_text(), 16)
        for path in (folder / "vendor", folder / "subsystem_vendor")
        if path.exists()
    }
    return DriveDescription(model_name, pci_address, emulated=bool(vendors & _HYPERVISOR_VENDORS))
