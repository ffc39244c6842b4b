"""Finds everything that is stacked on a drive: mounts, swap, device-mapper, RAID, loop devices and pools.

Opening with O_EXCL detects most uses. This module names them for the user, and works without root.
"""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from ntbench.hostprep.drives.inventory import BLOCK, Drive, partitions_of
from ntbench.hostprep.drives.volumes import btrfs_members, signatures_of
from ntbench.hostprep.host.mounts import MOUNTINFO, Mount, MountTable, unescape
from ntbench.hostprep.host.view import Host

BOOT_POINTS = frozenset({"/", "/boot", "/boot/efi", "/efi", "/usr", "/home", "/var", "/sysroot"})


@dataclass(frozen=True)
class Use:
    chain: tuple[str, ...]  # ("nvme0n1p3", "LUKS cryptroot", "LVM vg0/root", "mounted at /")
    fix: str
    boots: bool = False

    def __str__(self) -> str:
        return " → ".join(self.chain)


def _command(*words: str) -> str:
    return shlex.join(("sudo", *words))


def _mapped(host: Host, name: str) -> tuple[str, str]:
    """What a device-mapper device is, and the command that closes it."""
    label, owner = host.hint(f"{BLOCK}/{name}/dm/name") or name, host.hint(f"{BLOCK}/{name}/dm/uuid")
    if owner.startswith("LVM-"):
        volume = re.sub(r"(?<!-)-(?!-)", "/", label, count=1).replace("--", "-")
        return f"LVM {volume}", _command("lvchange", "-an", volume)
    if owner.startswith("CRYPT-"):
        kind = "LUKS" if owner.startswith("CRYPT-LUKS") else "dm-crypt"
        return f"{kind} {label}", _command("cryptsetup", "close", label)
    if owner.startswith("mpath-"):
        return f"dm-multipath {label}", _command("multipath", "-f", label)
    return f"device-mapper {label}", _command("dmsetup", "remove", label)


def _holder(host: Host, name: str) -> tuple[str, str]:
    if name.startswith("dm-"):
        return _mapped(host, name)
    if name.startswith("md"):
        return f"RAID {name}", _command("mdadm", "--stop", f"/dev/{name}")
    if name.startswith("bcache"):
        return f"bcache {name}", f"echo 1 | sudo tee /sys/block/{name}/bcache/stop"
    if name.startswith("loop"):
        return f"loop device {name}", _command("losetup", "-d", f"/dev/{name}")
    return name, ""


class _Walk:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._table = MountTable(host.require(MOUNTINFO))
        self._overlays = {m: {*map(self._table.holding, m.layers)} for m in self._table.mounts if m.layers}
        swaps = (host.read("/proc/swaps") or "").splitlines()[1:]
        self._swaps = [unescape(line.split()[0]) for line in swaps if line.strip()]
        loops = (name for name in host.folder(BLOCK) if re.fullmatch(r"loop\d+", name))
        files = ((name, host.read(f"{BLOCK}/{name}/loop/backing_file")) for name in loops)
        self._loops = {name: file.removesuffix("\n") for name, file in files if file}
        self._visited: set[str | Mount] = set()

    def _is_node_of(self, path: str, name: str) -> bool:
        return path.startswith("/dev/") and self._host.target(path) == f"/dev/{name}"

    def _zfs_pool(self, name: str) -> str | None:
        """The imported pool that the device belongs to. A member's label is its pool's name."""
        imported = self._host.folder("/proc/spl/kstat/zfs")
        found = signatures_of(self._host, name) if imported else ()
        return next((s.label for s in found if s.kind == "zfs_member" and s.label in imported), None)

    def _mounted(self, mount: Mount, chain: tuple[str, ...]) -> Iterator[Use]:
        if mount in self._visited:
            return
        self._visited.add(mount)
        here = (*chain, f"mounted at {mount.point}")
        for path in self._swaps:
            if self._table.holding(path) == mount:
                yield Use((*here, f"swap file {path}"), _command("swapoff", path))
        for loop, path in self._loops.items():
            if self._table.holding(path) == mount:
                yield from self._held_by(loop, (*here, path))
        for overlay, beneath in self._overlays.items():
            if mount in beneath:
                yield from self._mounted(overlay, (*here, "overlay"))
        yield Use(here, _command("umount", mount.point), boots=mount.point in BOOT_POINTS)

    def _held_by(self, holder: str, chain: tuple[str, ...]) -> Iterator[Use]:
        label, fix = _holder(self._host, holder)
        yield from list(self.uses(holder, (*chain, label))) or [Use((*chain, label), fix)]

    def _file_systems(self, name: str, chain: tuple[str, ...]) -> Iterator[Use]:
        number, members = self._host.hint(f"{BLOCK}/{name}/dev"), btrfs_members(self._host, name)
        for mount in self._table.mounts:
            if mount.device == number or any(self._is_node_of(s, name) for s in mount.source.split(":")):
                yield from self._mounted(mount, chain)
            elif any(self._is_node_of(mount.source, member) for member in members):
                yield from self._mounted(mount, (*chain, "btrfs member"))
        if pool := self._zfs_pool(name):
            chain = (*chain, f"ZFS pool {pool}")
            datasets = (
                m for m in self._table.mounts if m.file_system == "zfs" and m.source.split("/")[0] == pool
            )
            uses = [use for mount in datasets for use in self._mounted(mount, chain)]
            yield from uses or [Use(chain, _command("zpool", "export", pool))]

    def uses(self, name: str, chain: tuple[str, ...]) -> Iterator[Use]:
        if name in self._visited:
            return
        self._visited.add(name)
        for partition in partitions_of(self._host, name):
            yield from self.uses(partition, (partition,) if chain == (name,) else (*chain, partition))
        yield from self._file_systems(name, chain)
        for path in self._swaps:
            if self._is_node_of(path, name):
                yield Use((*chain, "active swap"), _command("swapoff", path))
        loops = [loop for loop, path in self._loops.items() if self._is_node_of(path, name)]
        for holder in (*self._host.folder(f"{BLOCK}/{name}/holders"), *loops):
            yield from self._held_by(holder, chain)


def uses_of(drive: Drive, host: Host) -> list[Use]:
    walk = _Walk(host)
    return [use for namespace in drive.namespaces for use in walk.uses(namespace.name, (namespace.name,))]
