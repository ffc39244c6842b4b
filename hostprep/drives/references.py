"""The block devices that the system's configuration names, and that the next boot therefore needs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ntbench.hostprep.drives.inventory import BLOCK
from ntbench.hostprep.drives.usage import BOOT_POINTS
from ntbench.hostprep.drives.volumes import ProbedVolume
from ntbench.hostprep.host.cmdline import running_arguments
from ntbench.hostprep.host.mounts import unescape
from ntbench.hostprep.host.view import Host

FSTAB, CRYPTTAB, RESUME_FILE = "/etc/fstab", "/etc/crypttab", "/etc/initramfs-tools/conf.d/resume"
UNITS = "/etc/systemd/system"
DEVICE_ARGUMENTS = ("root", "mount.usr", "resume", "cryptdevice", "rd.luks.uuid", "rd.luks.name")
_NVMET = "/sys/kernel/config/nvmet/subsystems"
_TAG = re.compile(r"(UUID|LABEL|PARTUUID|PARTLABEL|ID)=(.*)", re.IGNORECASE)
_TAG_LINK = re.compile(r"/dev/disk/by-(uuid|label|partuuid|partlabel)/(.*)")


@dataclass(frozen=True)
class Reference:
    spec: str  # "UUID=...", or a path
    place: str
    boots: bool = False


def table_rows(text: str) -> Iterator[list[str]]:
    for line in text.lstrip("\ufeff").splitlines():
        if (fields := re.findall(r"""(?:"[^"]*"|\S)+""", line)) and not fields[0].startswith("#"):
            yield fields


def crypttab_specs(row: list[str]) -> list[str]:
    """The device, then a key or a header that may lie on another device, as in /key:UUID=..."""
    return row[1:2] + re.split(r"[:,]|header=", ",".join(row[2:]))


def _in_tables(host: Host) -> Iterator[Reference]:
    for spec, *rest in table_rows(host.read(FSTAB) or ""):
        point = rest[0].rstrip("/") or "/" if rest else ""
        yield Reference(spec, FSTAB, boots=point in BOOT_POINTS)
    for row in table_rows(host.read(CRYPTTAB) or ""):
        yield from (Reference(spec, CRYPTTAB) for spec in crypttab_specs(row))


def _in_settings(host: Host) -> Iterator[Reference]:
    units = [f"{UNITS}/{name}" for name in host.folder(UNITS) if name.endswith((".mount", ".swap"))]
    for path in (RESUME_FILE, *units):
        for spec in re.findall(r"(?m)^\s*(?:RESUME|What)\s*=\s*(.*\S)", host.read(path) or ""):
            yield Reference(spec, path)
    if (number := host.hint("/sys/power/resume")) not in ("", "0:0"):
        yield Reference(number, "/sys/power/resume")
    for subsystem in host.folder(_NVMET):
        for namespace in host.folder(f"{_NVMET}/{subsystem}/namespaces"):
            path = host.require(f"{_NVMET}/{subsystem}/namespaces/{namespace}/device_path")
            yield Reference(path, "the kernel's NVMe target")


def _in_arguments(host: Host) -> Iterator[Reference]:
    for argument in running_arguments(host):
        name, _, spec = argument.replace('"', "").partition("=")
        if name.startswith("rd.luks."):
            spec = "UUID=" + spec.removeprefix("luks-").partition("=")[0]
        elif name == "cryptdevice":
            spec = spec.partition(":")[0]
        if name in DEVICE_ARGUMENTS:
            yield Reference(spec, f"the kernel argument {name}=", boots=name in ("root", "mount.usr"))


def references(host: Host) -> list[Reference]:
    return [*_in_tables(host), *_in_settings(host), *_in_arguments(host)]


def _tags(volume: ProbedVolume) -> set[tuple[str, str]]:
    tags = {(tag, value) for s in volume.signatures for tag, value in (("uuid", s.uuid), ("label", s.label))}
    if volume.partition:
        tags |= {("partuuid", volume.partition.uuid), ("partlabel", volume.partition.label)}
    return {(tag, value.lower()) for tag, value in tags if value}


def _parse(spec: str) -> tuple[tuple[str, str] | None, str]:
    """The tag and value that a spec gives, if any, and the spec as a path."""
    spec = re.sub(r"\\x([0-9a-f]{2})", lambda match: chr(int(match[1], 16)), unescape(spec)).strip("\"'")
    if match := _TAG.fullmatch(spec) or _TAG_LINK.fullmatch(spec):
        tag, value = match[1].lower(), match[2].strip("\"'")
        return (tag, value.partition("/PARTNROFF=")[0].lower()), f"/dev/disk/by-{tag}/{value}"
    return None, spec


def _is_device_path(path: str) -> bool:
    return path.startswith("/dev/") and "\0" not in path


def names(host: Host, spec: str, volume: ProbedVolume) -> bool:
    """Whether a spec refers to the volume. Case is ignored, since a near miss is reason enough to refuse."""
    tag, path = _parse(spec)
    if tag in _tags(volume):
        return True
    if _is_device_path(path):
        return f"/dev/{volume.name}" in (path, host.target(path))
    return bool(path) and path == host.hint(f"{BLOCK}/{volume.name}/dev")


def absent_devices(host: Host) -> list[Reference]:
    """The entries of fstab and crypttab that match no attached device."""
    return [
        reference
        for reference in _in_tables(host)
        if _is_device_path(path := _parse(reference.spec)[1]) and host.target(path) is None
    ]
