"""Describes the machine for a result, with no serial number, host or user name, UUID or home path."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from ntbench.common.text import printable
from ntbench.hostprep.doctor.checks.finding import Finding
from ntbench.hostprep.doctor.checks.gpu import card_path, cards, cuda_name
from ntbench.hostprep.doctor.checks.system import is_virtual, memory_bytes
from ntbench.hostprep.doctor.diagnosis import findings
from ntbench.hostprep.drives.inventory import BLOCK, controller_folder, list_drives, read_drive
from ntbench.hostprep.drives.volumes import btrfs_members
from ntbench.hostprep.host import pci
from ntbench.hostprep.host.facts import UnknownError
from ntbench.hostprep.host.mounts import MOUNTINFO, Mount, MountTable
from ntbench.hostprep.host.view import Host, LiveHost

Kind = Literal["physical", "virtual", "emulated", "unknown"]
_QEMU_VENDOR = "0x1b36"
_VIRTUAL_MODELS = re.compile(
    r"Amazon Elastic Block|PersistentDisk|nvme_card|virtual|VBOX|VMware|QEMU", re.IGNORECASE
)
_SATA_BYTES_PER_S = 600e6


@dataclass(frozen=True)
class GpuDescription:
    name: str
    vram_bytes: int | None
    driver: str | None
    link: str | None  # the best that the card and the bridges above it allow
    address: str | None


@dataclass(frozen=True)
class System:
    cpu: str | None
    cores: int | None
    ram_bytes: int | None
    os: str | None
    kernel: str | None
    virtual: bool
    gpu: GpuDescription | None
    software: dict[str, str]
    checks: tuple[Finding, ...]


@dataclass(frozen=True)
class Storage:
    name: str
    kind: Kind = "unknown"
    size_bytes: int | None = None
    link: str | None = None
    link_limit_bytes_per_s: float | None = None
    file_system: str | None = None  # "ext4", or "ext4 on LUKS"
    encrypted: bool = False
    temperature_file: Path | None = None  # holds thousandths of a degree Celsius


def _field(text: str, pattern: str) -> str | None:
    match = re.search(pattern, text, re.MULTILINE)
    return match and printable(match[1].strip())


def _gpu(host: Host) -> GpuDescription | None:
    with suppress(UnknownError):
        card = cards(host)[0]
        link = str(path.allowed) if (path := card_path(host, card)) else None
        return GpuDescription(card.name, card.vram_bytes, host.nvidia().driver, link, card.address)
    return None


def describe_system(models: Path | None = None, host: Host | None = None) -> System:
    """`models` is a model or its folder, where O_DIRECT is tried."""
    host = host or LiveHost(models=models)
    software, ram_bytes = dict[str, str](), None
    with suppress(UnknownError):
        software |= {"Python": host.software().python, **host.software().packages}
        if cuda := host.nvidia().cuda:
            software["CUDA driver"] = cuda_name(cuda)
    with suppress(UnknownError):
        ram_bytes = memory_bytes(host, "MemTotal")
    processors = host.hint("/proc/cpuinfo")
    return System(
        cpu=_field(processors, r"^model name\s*:(.*)"),
        cores=len(re.findall(r"(?m)^processor\s*:", processors)) or None,
        ram_bytes=ram_bytes,
        os=_field(host.hint("/etc/os-release"), r'^PRETTY_NAME="?([^"\n]*)'),
        kernel=_field(host.hint("/proc/sys/kernel/osrelease"), r"(.+)"),
        virtual=is_virtual(host),
        gpu=_gpu(host),
        software=software,
        checks=findings(host),
    )


def _temperature_file(host: Host, device_folder: str) -> Path | None:
    for folder in (device_folder, f"{device_folder}/hwmon", f"{device_folder}/device/hwmon"):
        for name in host.folder(folder):
            if re.fullmatch(r"hwmon\d+", name) and host.exists(f"{folder}/{name}/temp1_input"):
                return Path(f"{folder}/{name}/temp1_input")
    return None


def _kind(host: Host, model: str) -> Kind:
    """In a virtual machine, even a drive with a maker's name may be cached by the hypervisor."""
    return "virtual" if is_virtual(host) or _VIRTUAL_MODELS.search(model) else "physical"


def _nvme(host: Host, address: str) -> Storage:
    drive = read_drive(host, address)
    emulated = host.hint(f"{pci.DEVICES}/{address}/vendor") == _QEMU_VENDOR or "QEMU" in drive.model
    kind: Kind = "emulated" if emulated else _kind(host, drive.model)
    path = pci.pcie_path(host, address) if kind == "physical" else None
    return Storage(
        drive.model, kind, drive.size_bytes or None,
        link=str(path.allowed) if path else None,
        link_limit_bytes_per_s=path.allowed.bytes_per_s if path else None,
        temperature_file=_temperature_file(host, controller_folder(drive)) if drive.controller else None,
    )  # fmt: skip


def _disk(host: Host, name: str) -> Storage:
    for drive in list_drives(host):
        if any(namespace.name == name for namespace in drive.namespaces):
            return _nvme(host, drive.address)
    folder, place = f"{BLOCK}/{name}", host.target(f"{BLOCK}/{name}") or ""
    size_bytes = host.number(f"{folder}/size") * 512
    if not (model := printable(host.hint(f"{folder}/device/model"))):
        kind: Kind = "virtual" if "virtio" in place or is_virtual(host) else "unknown"
        label = "virtio disk" if "virtio" in place else f"{name.rstrip('0123456789')} device"
        return Storage(label, kind, size_bytes)
    temperature_file = _temperature_file(host, f"{folder}/device")
    disk = Storage(model, _kind(host, model), size_bytes, temperature_file=temperature_file)
    is_sata = disk.kind == "physical" and re.search(r"/ata\d+/", place)
    return replace(disk, link="SATA", link_limit_bytes_per_s=_SATA_BYTES_PER_S) if is_sata else disk


def _whole_disk(host: Host, name: str) -> str:
    is_partition = host.exists(f"{BLOCK}/{name}/partition")
    return (host.target(f"{BLOCK}/{name}") or "").split("/")[-2] if is_partition else name


def _disks_beneath(host: Host, name: str) -> Iterator[str]:
    name = _whole_disk(host, name)
    lower = host.folder(f"{BLOCK}/{name}/slaves")
    yield from (disk for device in lower for disk in _disks_beneath(host, device)) if lower else [name]


def _encryptions(host: Host, names: Iterable[str]) -> Iterator[str]:
    """How these block devices, and those beneath them, are encrypted."""
    for name in names:
        if found := re.match(r"CRYPT-(LUKS|PLAIN|TCRYPT|BITLK)", host.hint(f"{BLOCK}/{name}/dm/uuid")):
            yield "LUKS" if found[1] == "LUKS" else "dm-crypt"
        yield from _encryptions(host, host.folder(f"{BLOCK}/{_whole_disk(host, name)}/slaves"))


def _devices_of(host: Host, table: MountTable, mount: Mount) -> list[str]:
    if mount.layers and (upper := table.holding(mount.layers[-1])) and not upper.layers:
        mount = upper
    name = host.target_name(f"/sys/dev/block/{mount.device}")
    if not name and mount.source.startswith("/dev/"):
        name = host.target_name(mount.source)
    return list(btrfs_members(host, name) or [name]) if name else []


def _together(disks: list[Storage]) -> Storage:
    limits = [disk.link_limit_bytes_per_s or 0 for disk in disks]
    return replace(
        disks[0],
        name=" + ".join(disk.name for disk in disks),
        size_bytes=sum(disk.size_bytes or 0 for disk in disks) or None,
        link=" + ".join(str(disk.link) for disk in disks) if all(limits) else None,
        link_limit_bytes_per_s=sum(limits) if all(limits) else None,
    )


def describe_storage(place: Path | str, host: Host | None = None) -> Storage:
    """The storage that holds a file, or the NVMe drive at a PCI address. An array counts as one drive."""
    host = host or LiveHost()
    storage = Storage("unknown drive", "virtual" if is_virtual(host) else "unknown")
    with suppress(UnknownError):
        if isinstance(place, str):
            return _nvme(host, place)
        table = MountTable(host.require(MOUNTINFO))
        if mount := table.holding(os.path.realpath(place)):
            storage = replace(storage, file_system=mount.file_system)
            devices = _devices_of(host, table, mount)
            if encryption := next(_encryptions(host, devices), None):
                storage = replace(storage, file_system=f"{mount.file_system} on {encryption}", encrypted=True)
            if names := {disk for device in devices for disk in _disks_beneath(host, device)}:
                disks = [_disk(host, name) for name in sorted(names)]
                return replace(_together(disks), file_system=storage.file_system, encrypted=storage.encrypted)
    return storage
