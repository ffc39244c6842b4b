"""PCI functions in sysfs: their drivers, IOMMU groups and links."""

import re
from dataclasses import dataclass

from ntbench.common.pcie import link_bytes_per_s
from ntbench.hostprep.host.view import Host

DEVICES = "/sys/bus/pci/devices"
ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
NVME_CLASS = "0x010802"
_BRIDGE_CLASS = "0x0604"
_GENERATIONS = {"2.5": 1, "5": 2, "8": 3, "16": 4, "32": 5, "64": 6}  # by GT/s


@dataclass(frozen=True)
class PcieLink:
    generation: int
    width: int

    @property
    def bytes_per_s(self) -> float:
        return link_bytes_per_s(self.generation, self.width)

    def __str__(self) -> str:
        return f"PCIe {self.generation}.0 x{self.width}"


@dataclass(frozen=True)
class PciePath:
    """The links from a device up to its root port."""

    capable: PcieLink  # the device alone
    allowed: PcieLink  # the slowest link on the way, at the best that both its ends can do
    current: PcieLink  # the slowest link on the way, now
    limited_by: str  # the upper end of the link that gives `allowed`


def normalise_address(text: str) -> str | None:
    """The address as sysfs writes it. lspci leaves the domain out, and nvidia-smi writes eight digits."""
    match = re.fullmatch(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])", text.strip().lower())
    return match and f"{int(match[1] or '0', 16):04x}:{match[2]}"


def is_bridge(host: Host, address: str) -> bool:
    return host.require(f"{DEVICES}/{address}/class").startswith(_BRIDGE_CLASS)


def is_behind_vmd(address: str) -> bool:
    """Intel's Volume Management Device numbers its own domains from 0x10000."""
    return address.find(":") > 4


def driver(host: Host, address: str) -> str | None:
    return host.target_name(f"{DEVICES}/{address}/driver")


def driver_override(host: Host, address: str) -> str:
    return host.require(f"{DEVICES}/{address}/driver_override").replace("(null)", "")


def iommu_group(host: Host, address: str) -> str | None:
    return host.target_name(f"{DEVICES}/{address}/iommu_group")


def group_mates(host: Host, address: str) -> list[str]:
    """The other functions in its IOMMU group, except bridges, which VFIO tolerates."""
    members = host.folder(f"{DEVICES}/{address}/iommu_group/devices")
    return [m for m in members if m != address and not (ADDRESS.fullmatch(m) and is_bridge(host, m))]


def has_iommu(host: Host) -> bool:
    return bool(host.folder("/sys/class/iommu"))


def _link(host: Host, address: str, which: str) -> PcieLink | None:
    speed = host.hint(f"{DEVICES}/{address}/{which}_link_speed").partition(" ")[0].removesuffix(".0")
    width = host.hint(f"{DEVICES}/{address}/{which}_link_width")
    known = speed in _GENERATIONS and width in ("1", "2", "4", "8", "12", "16", "32")
    return PcieLink(_GENERATIONS[speed], int(width)) if known else None


def pcie_path(host: Host, address: str) -> PciePath | None:
    sysfs_path = host.target(f"{DEVICES}/{address}") or ""
    upward = [part for part in reversed(sysfs_path.split("/")) if ADDRESS.fullmatch(part)]
    capable, current = _link(host, address, "max"), _link(host, address, "current")
    if not capable or not current:
        return None
    allowed, limited_by = capable, address
    # A link joins a device, or a switch's upstream port, to the port above it.
    for lower, upper in zip(upward[::2], upward[1::2], strict=False):
        if ends := [link for end in (lower, upper) if (link := _link(host, end, "max"))]:
            best = PcieLink(min(end.generation for end in ends), min(end.width for end in ends))
            if best.bytes_per_s < allowed.bytes_per_s:
                allowed, limited_by = best, upper
        if (now := _link(host, lower, "current")) and now.bytes_per_s < current.bytes_per_s:
            current = now
    return PciePath(capable, allowed, current, limited_by)
