"""Builds folders that stand for a host: sysfs, procfs and /etc, laid out as the kernel lays them out."""

import itertools
import os
from pathlib import Path

from ntbench.hostprep.host.facts import Contents, DirectRead, Nvidia, NvmlGpu, Process, Software, UnknownError
from ntbench.hostprep.host.view import LiveHost

GIB = 2**30
RTX_3090 = NvmlGpu("NVIDIA GeForce RTX 3090", "0000:01:00.0", 24 * GIB, 256 * 2**20, 86, 4, 16, 16)
ROOT_USER = Process(is_root=True, container="", memlock_bytes=None, has_vfio_groups=())


class Tree:
    """An Intel workstation with its IOMMU on, and no drive yet."""

    def __init__(self, root, iommu=True):
        self.root = Path(root)
        self._numbers = itertools.count(1)
        self._blocks = {}
        self.facts = {
            ("process", ""): ROOT_USER,
            ("openers", ""): (),
            ("nvidia", ""): Nvidia("575.57.08", 12090, (RTX_3090,)),
            ("software", ""): Software("3.12.3", "2.39", {"cupy-cuda12x": "14.2.0"}, (12,), (13,)),
            ("direct_read", ""): DirectRead("ext4", reached_drive=True),
        }
        self.write("/proc/cmdline", "BOOT_IMAGE=/vmlinuz root=/dev/sda2 ro quiet\n")
        self.write("/proc/self/mountinfo", "")
        self.write("/proc/swaps", "Filename Type Size Used Priority\n")
        self.write("/proc/meminfo", "MemTotal:       49152000 kB\nMemAvailable:   45056000 kB\n")
        self.write("/proc/cpuinfo", "processor\t: 0\nvendor_id\t: GenuineIntel\nmodel name\t: Core i7\n")
        self.write("/proc/sys/kernel/osrelease", "6.8.0-45-generic\n")
        self.write("/sys/firmware/acpi/tables/DMAR", "")
        self.write("/usr/bin/setfacl", "")
        for folder in ("/run", "/etc", "/var/lib"):
            self.path(folder).mkdir(parents=True)
        if iommu:
            self.write("/sys/class/iommu/dmar0/uevent", "")

    def path(self, path):
        return self.root / path.lstrip("/")

    def write(self, path, text):
        self.path(path).parent.mkdir(parents=True, exist_ok=True)
        self.path(path).write_bytes(text if isinstance(text, bytes) else text.encode())

    def append(self, path, text):
        self.write(path, self.path(path).read_bytes() + text.encode())

    def link(self, path, target):
        self.path(path).parent.mkdir(parents=True, exist_ok=True)
        self.path(path).symlink_to(os.path.relpath(self.path(target), self.path(path).parent.resolve()))

    def attributes(self, folder, **values):
        for name, value in values.items():
            self.write(f"{folder}/{name}", f"{value}\n")

    def pci(self, address, kind, above=(), best=(16, 4), now=None, driver=None):
        """`best` and `now` are a link's GT/s and width."""
        folder = "/".join(("/sys/devices/pci0000:00", *above, address))
        self.attributes(folder, **{"class": kind}, vendor="0x144d", driver_override="(null)")
        for which, (speed, width) in (("max", best), ("current", now or best)):
            self.attributes(
                folder, **{f"{which}_link_speed": f"{speed:.1f} GT/s PCIe", f"{which}_link_width": width}
            )
        group = f"/sys/kernel/iommu_groups/{next(self._numbers)}"
        self.link(f"/sys/bus/pci/devices/{address}", folder)
        self.link(f"{group}/devices/{address}", folder)
        self.link(f"{folder}/iommu_group", group)
        if driver:
            self.link(f"/sys/bus/pci/drivers/{driver}/{address}", folder)
            self.link(f"{folder}/driver", f"/sys/bus/pci/drivers/{driver}")
        return folder

    def block(self, name, parent="/sys/devices/virtual/block", **values):
        self._blocks[name] = folder = f"{parent}/{name}"
        number = f"259:{next(self._numbers)}"
        self.attributes(folder, dev=number, **values)
        self.link(f"/sys/class/block/{name}", folder)
        self.link(f"/sys/dev/block/{number}", folder)
        self.write(f"/dev/{name}", "")

    def drive(self, index=0, contents=None, serial="S7KHNJ0W123456X", address=None, **link):
        address, name = address or f"0000:0{index + 2}:00.0", f"nvme{index}n1"
        folder = f"{self.pci(address, '0x010802', driver='nvme', **link)}/nvme/nvme{index}"
        self.attributes(
            folder, model="Samsung SSD 990 PRO 2TB", serial=serial, state="live", dev=f"240:{index}"
        )
        self.write(f"{folder}/hwmon{index}/temp1_input", "41850\n")
        self.write(f"/dev/nvme{index}", "")
        self.block(name, folder, size=3907029168, nsid=1, **{"queue/logical_block_size": 512})
        contents = contents or Contents()
        for partition in contents.partitions:
            self.block(f"{name}p{partition.number}", self._blocks[name], partition=partition.number)
        self.facts |= {("contents", f"/dev/{name}"): contents, ("busy", f"/dev/{name}"): False}
        return address

    def stack(self, lower, upper, **values):
        if upper not in self._blocks:
            self.block(upper, **{f"dm/{name}": value for name, value in values.items()})
        self.link(f"{self._blocks[lower]}/holders/{upper}", self._blocks[upper])
        self.link(f"{self._blocks[upper]}/slaves/{lower}", self._blocks[lower])

    def mount(self, source, point, file_system="ext4", options="rw"):
        """btrfs, ZFS and overlays have anonymous device numbers."""
        name = source.removeprefix("/dev/")
        is_plain = name in self._blocks and file_system != "btrfs"
        number = self.path(f"{self._blocks[name]}/dev").read_text().strip() if is_plain else "0:42"
        self.append(
            "/proc/self/mountinfo",
            f"30 1 {number} / {point} rw shared:1 - {file_system} {source} {options}\n",
        )

    def without_root(self):
        """As a plain user sees it."""
        self.facts["process", ""] = Process(False, "", 8 * 2**20, ())
        for question, subject in self.facts:
            if question in ("contents", "busy", "openers"):
                self.facts[question, subject] = UnknownError(f"{subject} cannot be read: Permission denied")

    def host(self):
        host = LiveHost(self.root)
        host.answers |= self.facts
        return host
