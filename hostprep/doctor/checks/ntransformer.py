"""How the host differs from what ntransformer's own NVMe path asks for. ntbench needs none of it."""

from collections.abc import Callable
from dataclasses import dataclass

from ntbench.common.text import printable
from ntbench.hostprep.doctor.checks.finding import version_of
from ntbench.hostprep.doctor.checks.gpu import capability_name, cards, cuda_name
from ntbench.hostprep.doctor.checks.system import kernel_release, secure_boot, secure_boot_is_on
from ntbench.hostprep.host import pci
from ntbench.hostprep.host.facts import UnknownError
from ntbench.hostprep.host.view import Host

# The first release of each driver branch that no longer calls follow_pfn, which left Linux in 6.10.
_FIXED_DRIVERS = {535: (535, 247, 1), 550: (550, 163, 1), 570: (570, 133, 7)}
_FIXED_BRANCH = 575


@dataclass(frozen=True)
class Requirement:
    wants: str
    seen: str
    met: bool | None  # None: unknown


def _kernel(host: Host) -> tuple[str, bool]:
    return kernel_release(host), version_of(kernel_release(host)) >= (6, 17)


def _cuda(host: Host) -> tuple[str, bool]:
    if (version := host.nvidia().cuda) is None:
        raise UnknownError("no NVIDIA driver answers")
    return f"the driver runs up to {cuda_name(version)}", version >= 13010


def _gcc(host: Host) -> tuple[str, bool]:
    found = host.software().gcc
    return ", ".join(f"gcc {major}" for major in found) or "no gcc", 14 in found


def _capability(host: Host) -> tuple[str, bool]:
    card = cards(host)[0]
    return capability_name(card), (card.compute_capability or 0) >= 80


def _above_4g(host: Host) -> tuple[str, bool]:
    lines = host.require(f"{pci.DEVICES}/{cards(host)[0].address}/resource").splitlines()
    above = any(line[:10].strip("0x") for line in lines)  # the high half of a 64-bit start address
    return f"the GPU's memory is mapped {'above' if above else 'below'} 4 GiB", above


def _secure_boot_off(host: Host) -> tuple[str, bool]:
    return secure_boot(host).seen, not secure_boot_is_on(host)


def _no_iommu(host: Host) -> tuple[str, bool]:
    unsafe = host.hint("/sys/module/vfio/parameters/enable_unsafe_noiommu_mode") == "Y"
    seen = f"the IOMMU is {'on' if pci.has_iommu(host) else 'off'}, that mode is {'on' if unsafe else 'off'}"
    return seen, unsafe and not pci.has_iommu(host)


def _no_driver_patch(host: Host) -> tuple[str, bool]:
    if (driver := host.nvidia().driver) is None:
        raise UnknownError("no NVIDIA driver answers")
    version = version_of(driver)
    fixed = version >= _FIXED_DRIVERS.get(version[0], (_FIXED_BRANCH,))
    return f"driver {driver}", fixed or version_of(kernel_release(host)) < (6, 10)


def _no_header_patch(host: Host) -> tuple[str, bool]:
    return f"glibc {host.software().glibc}", version_of(host.software().glibc) < (2, 42)


_REQUIREMENTS: dict[str, Callable[[Host], tuple[str, bool]]] = {
    "Linux 6.17 or later": _kernel,
    "CUDA 13.1": _cuda,
    "gcc 14": _gcc,
    "compute capability 8.0 or more": _capability,
    "Above 4G Decoding on": _above_4g,
    "Secure Boot off": _secure_boot_off,
    "the IOMMU off, and VFIO's unsafe no-IOMMU mode": _no_iommu,
    "an NVIDIA driver without follow_pfn, or a patch to its source": _no_driver_patch,
    "glibc before 2.42, or a patch to a CUDA header": _no_header_patch,
}


def _requirement(wants: str, host: Host) -> Requirement:
    try:
        seen, met = _REQUIREMENTS[wants](host)
    except UnknownError as error:
        return Requirement(wants, printable(str(error)), None)
    return Requirement(wants, printable(seen), met)


def requirements(host: Host) -> tuple[Requirement, ...]:
    return tuple(_requirement(wants, host) for wants in _REQUIREMENTS)
