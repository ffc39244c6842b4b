"""What the nvme source needs: an IOMMU, VFIO, lockable memory, and drives on good links."""

import re
from collections.abc import Iterator

from ntbench.common.sizes import GIB, format_rate, format_size
from ntbench.hostprep.bind import vfio
from ntbench.hostprep.doctor.checks.finding import Check, Rating
from ntbench.hostprep.doctor.checks.system import is_virtual, kernel_release
from ntbench.hostprep.drives.inventory import list_drives
from ntbench.hostprep.host import pci
from ntbench.hostprep.host.cmdline import running_arguments
from ntbench.hostprep.host.facts import UnknownError
from ntbench.hostprep.host.view import Host
from ntbench.hostprep.setup.boot.arguments import blockers, concerns_iommu, firmware_vendor, needed_change
from ntbench.hostprep.setup.boot.loaders import Grub, Manual, find_loader

_ENOUGH_MEMLOCK_BYTES = GIB
_SETUP = "sudo ntbench setup --apply"
_FIRMWARE = "Turn on VT-d (Intel) or IOMMU (AMD) in the firmware's settings."


def iommu_firmware(host: Host) -> Rating:
    if vendor := firmware_vendor(host):
        return Rating("pass", f"the firmware announces an {vendor} IOMMU")
    if pci.has_iommu(host):
        return Rating("pass", "the kernel has found an IOMMU")
    if not host.folder("/sys/firmware/acpi/tables"):
        raise UnknownError("the firmware's tables are not visible")
    fix = "Give the virtual machine a virtual IOMMU." if is_virtual(host) else _FIRMWARE
    return Rating("warn", "the firmware announces no IOMMU", fix)


def iommu_kernel(host: Host) -> Rating:
    blocking = " ".join(blockers(running_arguments(host)))
    if pci.has_iommu(host):
        seen = f"on, but {blocking} hinders VFIO"
        return Rating("warn", seen, f"{_SETUP}; then reboot") if blocking else Rating("pass", "on")
    steps = [] if firmware_vendor(host) else [_FIRMWARE]
    if needed_change(host, running_arguments(host)):
        steps.append(f"{_SETUP}; then reboot")
    seen = f"turned off by {blocking}" if blocking else "off"
    return Rating("warn", seen, " ".join(steps) or "sudo dmesg | grep -i -e DMAR -e AMD-Vi")


def iommu_groups(host: Host) -> Rating:
    if not pci.has_iommu(host):
        raise UnknownError("there are none while the IOMMU is off")
    seen = f"{len(host.folder('/sys/kernel/iommu_groups'))} groups"
    if sharing := [drive.address for drive in list_drives(host) if pci.group_mates(host, drive.address)]:
        fix = "To bind such a drive, move it to a slot that is wired to the CPU."
        return Rating("warn", f"{seen}; not alone in theirs: {', '.join(sharing)}", fix)
    return Rating("pass", f"{seen}; no NVMe drive shares one")


def _relevant(arguments: list[str]) -> str:
    return " ".join(sorted(set(filter(concerns_iommu, arguments)))) or "none"


def kernel_arguments(host: Host) -> Rating:
    running, loader = running_arguments(host), find_loader(host)
    seen = f"for the IOMMU, running: {_relevant(running)}"
    if isinstance(loader, Manual):
        change = needed_change(host, running)
        seen += f"; the settings of {loader.name} are not read"
        return Rating("warn", seen, loader.instructions(change)) if change else Rating("unknown", seen)
    entries = loader.configured(host)
    seen += f"; configured in {loader.name}: {' | '.join(dict.fromkeys(map(_relevant, entries)))}"
    if any(needed_change(host, arguments) for arguments in entries):
        return Rating("warn", seen, _SETUP)
    if _relevant(running) not in map(_relevant, entries):
        by_hand = " (if you edited GRUB's settings yourself, run `sudo update-grub` first)"
        return Rating("warn", seen, "sudo reboot" + (by_hand if isinstance(loader, Grub) else ""))
    return Rating("pass", seen)


def _module_state(host: Host, module: str) -> str:
    if host.exists(f"/sys/module/{module}"):
        return "loaded"
    folder = f"/lib/modules/{kernel_release(host)}"
    if not host.exists(folder):
        raise UnknownError(f"{module} is not loaded, and this kernel's modules are not visible")
    pattern = f"/{module.replace('_', '[-_]')}\\.ko"
    if re.search(pattern, host.hint(f"{folder}/modules.builtin")):
        return "built in"
    return "installed" if re.search(pattern, host.hint(f"{folder}/modules.order")) else "missing"


def vfio_modules(host: Host) -> Rating:
    states = {module: _module_state(host, module) for module in vfio.MODULES}
    seen = ", ".join(f"{module} is {state}" for module, state in states.items())
    if "missing" in states.values():
        return Rating("warn", seen, "Install a kernel with VFIO; on Ubuntu: sudo apt install linux-generic")
    if states["vfio_iommu_type1"] == "installed" and any(d.driver == "vfio-pci" for d in list_drives(host)):
        return Rating("warn", seen, "sudo modprobe vfio_iommu_type1")
    return Rating("pass", seen + (" (`bind` loads them)" if "installed" in states.values() else ""))


def memlock(host: Host) -> Rating:
    if (limit := host.process().memlock_bytes) is None:
        return Rating("pass", "unlimited")
    if limit >= _ENOUGH_MEMLOCK_BYTES:
        return Rating("pass", format_size(limit))
    fix = "docker run --ulimit memlock=-1" if host.process().container else f"{_SETUP}; then log in again"
    return Rating("warn", format_size(limit), fix)


def drive_links(host: Host) -> Iterator[Rating]:
    for drive in list_drives(host):
        path = pci.pcie_path(host, drive.address)
        if (virtual := is_virtual(host)) or not path:
            why = "a virtual machine does not show the real link" if virtual else "no link is reported"
            yield Rating("unknown", f"{drive.model}: {why}", device=drive.address)
            continue
        rate = format_rate(path.current.bytes_per_s)
        seen = f"{drive.model}: capable of {path.capable}; {path.current} ({rate}) up to the root port"
        if path.current.bytes_per_s < path.allowed.bytes_per_s:
            fix = "Look again under load. If it stays so, reseat the drive and check the firmware."
            yield Rating("warn", seen, fix, drive.address)
        elif path.allowed.bytes_per_s < path.capable.bytes_per_s:
            fix = f"The port {path.limited_by} limits it. Move the drive to a faster slot, if there is one."
            yield Rating("warn", seen, fix, drive.address)
        else:
            yield Rating("pass", seen, device=drive.address)


_ONLY_NVME = "The other sources run without it."
CHECKS = (
    Check("drive_link", drive_links, "No source reads faster than the slowest link above its drive."),
    Check("iommu_firmware", iommu_firmware, f"The nvme source needs an IOMMU. {_ONLY_NVME}"),
    Check("iommu_kernel", iommu_kernel, f"It confines a bound drive's DMA to our buffer. {_ONLY_NVME}"),
    Check(
        "iommu_groups", iommu_groups, "VFIO takes a whole group, so only a drive that is alone can be bound."
    ),
    Check("kernel_arguments", kernel_arguments, "They decide whether the IOMMU is on after the next boot."),
    Check("vfio_modules", vfio_modules, f"The nvme source drives the SSD through VFIO. {_ONLY_NVME}"),
    Check("memlock", memlock, "The nvme source's ring counts as locked memory, and takes up to 516 MiB."),
)
