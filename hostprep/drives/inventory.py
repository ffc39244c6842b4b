"""NVMe drives, each known by its PCI address and serial number: device names change at every rebind."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass

from ntbench.common.errors import InputError, RefusedError
from ntbench.common.text import printable
from ntbench.hostprep.drives import journal
from ntbench.hostprep.host import pci
from ntbench.hostprep.host.facts import UnknownError
from ntbench.hostprep.host.view import Host

BLOCK = "/sys/class/block"
_SECTOR_BYTES = 512  # sysfs counts sizes in these, whatever the block size
_NAMES = "Name a drive as /dev/nvme1n1, /dev/nvme1, a link in /dev/disk/by-id or a PCI address."


@dataclass(frozen=True)
class NamespaceDevice:
    name: str  # "nvme1n1"
    nsid: int
    size_bytes: int
    block_size: int

    @property
    def path(self) -> str:
        return f"/dev/{self.name}"


@dataclass(frozen=True)
class Drive:
    """One PCI function, with all its namespaces."""

    address: str
    driver: str | None
    model: str = "NVMe drive"
    serial: str = ""
    size_bytes: int = 0
    controller: str | None = None  # "nvme1"
    namespaces: tuple[NamespaceDevice, ...] = ()
    problem: str = ""  # why this description may be incomplete

    @property
    def name(self) -> str:
        return self.namespaces[0].path if self.namespaces else self.address

    @property
    def capacity(self) -> str:
        """In decimal units, as on the drive's label."""
        units = (unit for unit in ((1e12, "TB"), (1e9, "GB")) if self.size_bytes >= 0.9995 * unit[0])
        unit_bytes, name = next(units, (1e6, "MB"))
        return f"{self.size_bytes / unit_bytes:.3g} {name}"

    @property
    def title(self) -> str:
        size = f", {self.capacity}" if self.size_bytes else ""
        return f"{self.name} ({self.model}{size})"


def controller_folder(drive: Drive) -> str:
    return f"{pci.DEVICES}/{drive.address}/nvme/{drive.controller}"


def _namespace(host: Host, name: str) -> NamespaceDevice:
    folder = f"{BLOCK}/{name}"
    size_bytes = host.number(f"{folder}/size") * _SECTOR_BYTES
    block_size = host.number(f"{folder}/queue/logical_block_size")
    return NamespaceDevice(name, host.number(f"{folder}/nsid"), size_bytes, block_size)


def _namespaces(host: Host, folder: str) -> tuple[NamespaceDevice, ...]:
    entries = host.folder(folder)
    # With native multipath the folder holds the hidden path nvme3c5n1, and the device is nvme3n1.
    names = {re.sub(r"c\d+", "", name) for name in entries if re.fullmatch(r"nvme\d+(c\d+)?n\d+", name)}
    for entry in entries:
        if re.fullmatch(r"ng\d+n\d+", entry) and f"nvme{entry[2:]}" not in names:
            raise UnknownError(f"the namespace /dev/{entry} has no block device through which to examine it")
    return tuple(sorted((_namespace(host, name) for name in names), key=lambda namespace: namespace.nsid))


def _with_kernel_driver(host: Host, address: str) -> Drive:
    controllers = host.folder(f"{pci.DEVICES}/{address}/nvme")
    if len(controllers) != 1:
        raise UnknownError("the kernel's driver has not started it")
    folder = f"{pci.DEVICES}/{address}/nvme/{controllers[0]}"
    model, serial = (printable(host.require(f"{folder}/{name}")) for name in ("model", "serial"))
    namespaces, state = _namespaces(host, folder), host.require(f"{folder}/state")
    size_bytes = sum(namespace.size_bytes for namespace in namespaces)
    problem = "" if state == "live" else f"its controller is {state}"
    return Drive(address, "nvme", model, serial, size_bytes, controllers[0], namespaces, problem)


def read_drive(host: Host, address: str) -> Drive:
    driver = None
    try:
        if (driver := pci.driver(host, address)) == "nvme":
            return _with_kernel_driver(host, address)
        if binding := journal.read_binding(host, address):
            return Drive(address, driver, binding.model, binding.serial, binding.size_bytes)
    except UnknownError as error:
        return Drive(address, driver, problem=str(error))
    return Drive(address, driver)


def list_drives(host: Host) -> list[Drive]:
    """Every NVMe function, whichever driver has it."""
    addresses = set(host.folder("/sys/bus/pci/drivers/nvme"))  # Apple's drives report another class
    addresses |= {
        a for a in host.folder(pci.DEVICES) if host.hint(f"{pci.DEVICES}/{a}/class") == pci.NVME_CLASS
    }
    return [read_drive(host, address) for address in sorted(addresses) if pci.ADDRESS.fullmatch(address)]


def partitions_of(host: Host, disk: str) -> list[str]:
    return [name for name in host.folder(f"{BLOCK}/{disk}") if re.fullmatch(rf"{re.escape(disk)}p?\d+", name)]


def device_paths(drive: Drive) -> list[str]:
    """The device nodes of the controller and its namespaces, without partitions."""
    generic = [f"/dev/ng{namespace.name.removeprefix('nvme')}" for namespace in drive.namespaces]
    controller = [f"/dev/{drive.controller}"] if drive.controller else []
    return [namespace.path for namespace in drive.namespaces] + generic + controller


def aliases(host: Host, drive: Drive) -> tuple[str, ...]:
    folders = ("/dev/disk/by-id", "/dev/disk/by-path")
    links = [f"{folder}/{name}" for folder in folders for name in host.folder(folder)]
    paths = device_paths(drive)
    return (*paths, *(link for link in links if host.target(link) in paths))


def _as_path(device: str) -> str:
    return os.path.abspath(device) if "/" in device else f"/dev/{device}"  # noqa: PTH100


def formerly_named(host: Host, device: str) -> list[Drive]:
    """The drives that had this name when `bind` took them."""
    found = []
    for drive in list_drives(host):
        with suppress(UnknownError):
            binding = journal.read_binding(host, drive.address)
            if binding and _as_path(device) in binding.names:
                found.append(drive)
    return found


def the_only(drives: list[Drive], device: str) -> Drive:
    if len(drives) > 1:
        addresses = " and ".join(drive.address for drive in drives)
        raise InputError(f"{device} could mean {addresses}.", "Name the drive by its PCI address.")
    return drives[0]


def _not_a_drive(host: Host, device: str, target: str | None, drives: list[Drive]) -> Exception:
    listing = "".join(f"\n  {drive.address}  {drive.title}" for drive in drives)
    choices = f"The NVMe drives here:{listing}" if drives else "This host shows no NVMe drive."
    if target is None:
        return InputError(f"There is no drive {printable(device)!r}.", f"{_NAMES}\n{choices}")
    for drive in drives:
        if any(target.removeprefix("/dev/") in partitions_of(host, space.name) for space in drive.namespaces):
            return InputError(
                f"{device} is a partition, and ntbench takes only whole drives. Nothing was changed.",
                f"If all of {drive.title} is spare, name that.",
            )
    return RefusedError(f"{printable(device)} is not an NVMe drive on PCIe. Nothing was changed.", choices)


def find_drive(host: Host, device: str) -> Drive:
    """The drive that a user means by a namespace, a controller, a link or a PCI address."""
    try:
        drives = list_drives(host)
        if address := pci.normalise_address(device):
            target = host.target(f"{pci.DEVICES}/{address}")
            found = [drive for drive in drives if drive.address == address]
        elif target := (host.target(_as_path(device)) if device else None):
            found = [drive for drive in drives if target in device_paths(drive)]
        else:
            found = [drive for drive in formerly_named(host, device) if drive.driver != "nvme"]
        if not found:
            raise _not_a_drive(host, device, target, drives)
    except UnknownError as error:
        raise RefusedError(f"Cannot tell which drive is meant: {printable(str(error))}.", _NAMES) from error
    return the_only(found, device)
