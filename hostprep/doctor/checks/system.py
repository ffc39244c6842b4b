"""The kernel, memory, and the file system that holds the models."""

import re

from ntbench.common.limits import cgroup_cores, cgroup_memory
from ntbench.common.sizes import GIB, format_size
from ntbench.hostprep.doctor.checks.finding import Check, Rating, version_of
from ntbench.hostprep.host.facts import UnknownError
from ntbench.hostprep.host.view import Host

_OLDEST_KERNEL = (5, 4)
_LEAST_RAM_BYTES = 2 * GIB


def kernel_release(host: Host) -> str:
    return host.require("/proc/sys/kernel/osrelease")


def memory_bytes(host: Host, field: str) -> int:
    if not (match := re.search(rf"(?m)^{field}:\s*([0-9]{{1,15}}) kB", host.require("/proc/meminfo"))):
        raise UnknownError(f"/proc/meminfo has no {field}")
    return int(match[1]) * 1024


def is_virtual(host: Host) -> bool:
    return bool(re.search(r"(?m)^flags\s*:.*\bhypervisor\b", host.hint("/proc/cpuinfo")))


def secure_boot_is_on(host: Host) -> bool:
    return host.efi_variable("SecureBoot") == "\x01"


def kernel(host: Host) -> Rating:
    release = kernel_release(host)
    if "microsoft" in release.lower():
        return Rating(
            "warn", f"Linux {release}, under WSL: its drives are virtual", "Measure on Linux itself."
        )
    if version_of(release) < _OLDEST_KERNEL:
        return Rating("warn", f"Linux {release}", "Install a kernel of 5.4 or later.")
    return Rating("pass", f"Linux {release}")


def container(host: Host) -> Rating:
    if reason := host.process().container:
        return Rating("warn", reason, "Run `setup`, `stage` and `bind` on the host itself.")
    return Rating("pass", "not in a container")


def secure_boot(host: Host) -> Rating:
    if host.efi_variable("SecureBoot") is not None:
        return Rating("pass", "on" if secure_boot_is_on(host) else "off")
    if host.exists("/sys/firmware/efi") or host.process().container:
        raise UnknownError("the firmware's variables are not visible")
    return Rating("pass", "off: the host did not boot through UEFI")


def lockdown(host: Host) -> Rating:
    if match := re.search(r"\[(\w+)\]", host.read("/sys/kernel/security/lockdown") or ""):
        return Rating("pass", match[1])
    if host.folder("/sys/kernel/security"):
        return Rating("pass", "none: this kernel has no lockdown")
    raise UnknownError("securityfs is not mounted")


def ram(host: Host) -> Rating:
    total, available = memory_bytes(host, "MemTotal"), memory_bytes(host, "MemAvailable")
    seen = f"{format_size(available)} available of {format_size(total)}"
    if available < max(_LEAST_RAM_BYTES, total // 4):
        return Rating("warn", seen, "Close large programs: ps -eo rss,comm --sort=-rss | head")
    return Rating("pass", seen)


def cgroup(host: Host) -> Rating:
    memory, cores = cgroup_memory(host.hint), cgroup_cores(host.hint)
    quota = f"; a CPU quota of {cores} cores" if cores else ""
    if memory is None:
        return Rating("pass", f"no memory limit{quota}")
    seen = f"memory is limited to {format_size(memory.limit_bytes)}{quota}"
    if memory.limit_bytes < memory_bytes(host, "MemTotal") // 2:
        return Rating("warn", seen, "Raise the limit, as with `docker run --memory`, or run outside it.")
    return Rating("pass", seen)


def direct_io(host: Host) -> Rating:
    trial = host.direct_read()
    fix = "Keep the models on ext4 or XFS on a local drive, and check that folder: ntbench doctor FOLDER"
    if trial.error:
        return Rating("fail", f"O_DIRECT on {trial.file_system}: {trial.error}", fix)
    if trial.reached_drive is None:
        return Rating("unknown", f"{trial.file_system} takes O_DIRECT, but the kernel does not count reads")
    if not trial.reached_drive:
        if trial.file_system == "btrfs":  # which reads a compressed extent through the page cache
            fix = "Store it uncompressed: chattr +m FOLDER && cp --reflink=never MODEL FOLDER"
        return Rating("warn", f"{trial.file_system} takes O_DIRECT, but no read reached a drive", fix)
    return Rating("pass", f"a direct read on {trial.file_system} reached the drive")


CHECKS = (
    Check(
        "kernel", kernel, "The nvme source asks VFIO for usable address ranges, which came with Linux 5.4."
    ),
    Check("container", container, "A container does not see who else uses a drive."),
    Check("ram", ram, "What fits neither VRAM nor RAM is read from the drive for every token."),
    Check("cgroup", cgroup, "The RAM tier is budgeted from this limit, not from the host's memory."),
    Check(
        "direct_io", direct_io, "Without it the direct source cannot run, or times a cache and not the drive."
    ),
    Check(
        "secure_boot", secure_boot, "ntbench works either way. With it on, NVIDIA's module must be signed."
    ),
    Check("lockdown", lockdown, "ntbench works in every mode: it reaches a drive through VFIO alone."),
)
