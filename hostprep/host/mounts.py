"""Reads the kernel's list of mounts."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from ntbench.hostprep.host.facts import UnknownError

MOUNTINFO = "/proc/self/mountinfo"


@dataclass(frozen=True)
class Mount:
    device: str  # "259:1"; anonymous for btrfs and ZFS
    point: str
    file_system: str
    source: str
    layers: tuple[str, ...]  # the folders of an overlay


def unescape(field: str) -> str:
    """Mount tables write a space as \\040."""
    return re.sub(r"\\([0-3][0-7]{2})", lambda match: chr(int(match[1], 8)), field)


def _parse(line: str) -> Mount:
    head, _, tail = line.partition(" - ")
    try:
        _, _, device, _, point, *_ = head.split(" ")
        file_system, source, options, *_ = *tail.split(" "), ""
    except ValueError:
        raise UnknownError(f"{MOUNTINFO} has a line that cannot be understood") from None
    folders = ":".join(re.findall(r"(?:lower|upper)dir\+?=([^,]+)", options)).split(":")
    layers = tuple(unescape(folder) for folder in folders if folder)
    return Mount(device, unescape(point), file_system, unescape(source), layers)


class MountTable:
    def __init__(self, mountinfo: str) -> None:
        self.mounts = tuple(_parse(line) for line in mountinfo.split("\n") if line)
        self._visible = {mount.point: mount for mount in self.mounts}  # a later mount hides an earlier one

    def holding(self, path: str) -> Mount | None:
        points = map(str, (PurePosixPath(path), *PurePosixPath(path).parents))
        return next((self._visible[point] for point in points if point in self._visible), None)
