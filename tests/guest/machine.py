"""Describes an emulated machine, and turns the description into QEMU's arguments."""

from dataclasses import dataclass
from pathlib import Path

MIB = 2**20


@dataclass(frozen=True)
class Drive:
    """An emulated NVMe drive. Its serial number is also its device id in QMP."""

    serial: str
    size_mib: int = 64
    block_size: int = 512
    mdts: int = 7  # the largest transfer is 4 KiB * 2**mdts
    namespaces: int = 1
    metadata_bytes: int = 0
    multipath: bool = False  # in a subsystem, so that the kernel's native multipath takes it
    shares_group: bool = False  # all such drives sit behind one PCI bridge, in one IOMMU group
    blkdebug: str = ""  # the text of a blkdebug configuration, for the first namespace
    options: str = ""  # more properties of QEMU's nvme device, such as "max_ioqpairs=1"

    def backend(self, namespace=1):
        """The name of a namespace's block back end in QMP."""
        return f"{self.serial}-n{namespace}"


@dataclass(frozen=True)
class Machine:
    drives: tuple[Drive, ...] = ()
    iommu: bool = True
    memory_mib: int = 1024
    cpus: int = 1
    scratch_mib: int = 0  # an ext4 file system at /scratch that anybody may write, on /dev/vda
    visible: tuple[Path, ...] = ()  # files and folders that the guest may read, at the same paths
    preload: tuple[str, ...] = ()  # modules that the jobs' parent imports once

    def drive(self, serial):
        return next(drive for drive in self.drives if drive.serial == serial)


def quoted(path):
    return str(path).replace(",", ",,")


def _image(folder, name, size_mib):
    path = folder / f"{name}.img"
    with path.open("wb") as file:
        file.truncate(size_mib * MIB)
    return f"if=none,id={name},format=raw,cache=unsafe,discard=unmap", quoted(path)


def nvme_device(drive, bus):
    subsystem = f",subsys={drive.serial}-subsystem" if drive.multipath else ""
    return (
        f"nvme,id={drive.serial},serial={drive.serial},bus={bus},mdts={drive.mdts}{subsystem},{drive.options}"
    )


def _drive_arguments(drive, number, folder):
    if drive.shares_group:
        bus = f"bridge,addr={number}"
    else:
        bus = f"{drive.serial}-port"
        yield from ("-device", f"pcie-root-port,id={bus},chassis={number}")
    if drive.multipath:
        yield from ("-device", f"nvme-subsys,id={drive.serial}-subsystem,nqn={drive.serial}")
    yield from ("-device", nvme_device(drive, bus).rstrip(","))
    for namespace in range(1, drive.namespaces + 1):
        options, path = _image(folder, drive.backend(namespace), drive.size_mib)
        file = f"file={path}"
        if drive.blkdebug and namespace == 1:
            rules = folder / f"{drive.serial}.blkdebug"
            rules.write_text(drive.blkdebug)
            file = f"file.driver=blkdebug,file.config={quoted(rules)},file.image.filename={path}"
        yield from ("-drive", f"{options},{file}")
        yield "-device"
        yield (
            f"nvme-ns,bus={drive.serial},drive={drive.backend(namespace)},nsid={namespace},"
            f"logical_block_size={drive.block_size},physical_block_size={drive.block_size},"
            f"ms={drive.metadata_bytes}"
        )


def hardware_arguments(machine, folder):
    """QEMU's arguments for the machine. Creates its blank drive images in `folder`."""
    # The oldest processor that numpy runs on. Emulating a newer one's features takes twice as long.
    yield from ("-machine", "q35,sata=off,smbus=off", "-accel", "tcg", "-cpu", "Nehalem")
    yield from ("-m", str(machine.memory_mib), "-smp", str(machine.cpus))
    yield from ("-nodefaults", "-display", "none", "-nic", "none", "-no-reboot")
    if machine.iommu:
        yield from ("-device", "intel-iommu,intremap=on")  # VFIO refuses to open without remapping
    if any(drive.shares_group for drive in machine.drives):
        yield from ("-device", "pcie-pci-bridge,id=bridge")
    for number, drive in enumerate(machine.drives, 1):
        yield from _drive_arguments(drive, number, folder)
    if machine.scratch_mib:
        options, path = _image(folder, "scratch", machine.scratch_mib)
        yield from ("-drive", f"{options},file={path}", "-device", "virtio-blk-pci,drive=scratch")
