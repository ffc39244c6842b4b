"""The signatures and identifiers of a drive's partitions, from the drive or, without root, from udev."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ntbench.hostprep.drives.inventory import BLOCK, Drive, NamespaceDevice, partitions_of
from ntbench.hostprep.host.facts import PARTITION_KINDS, Contents, PartitionContents, Signature, UnknownError
from ntbench.hostprep.host.view import Host

UDEV_DATA = "/run/udev/data"


@dataclass(frozen=True)
class ProbedVolume:
    """A namespace or a partition of one."""

    name: str
    signatures: tuple[Signature, ...]
    partition: PartitionContents | None = None


def _udev_properties(host: Host, name: str) -> dict[str, str]:
    record = host.hint(f"{UDEV_DATA}/b{host.hint(f'{BLOCK}/{name}/dev')}")
    return dict(re.findall(r"(?m)^E:(\w+)=(.*)$", record))


def _udev_signatures(properties: dict[str, str]) -> tuple[Signature, ...]:
    kind, uuid, label = (properties.get(f"ID_FS_{key}", "") for key in ("TYPE", "UUID", "LABEL"))
    return (Signature(kind, uuid, label),) if kind else ()


def _udev_partition(host: Host, name: str) -> PartitionContents:
    properties = _udev_properties(host, name)
    entry_type, uuid, label = (properties.get(f"ID_PART_ENTRY_{key}", "") for key in ("TYPE", "UUID", "NAME"))
    kind = PARTITION_KINDS.get(entry_type, "other")
    number = host.number(f"{BLOCK}/{name}/partition")
    return PartitionContents(number, kind, uuid, label, _udev_signatures(properties))


def _known_contents(host: Host, namespace: str) -> Contents:
    try:
        return host.contents(f"/dev/{namespace}")
    except UnknownError:  # the guard `foreign_bytes` refuses an unreadable drive
        partitions = tuple(_udev_partition(host, name) for name in partitions_of(host, namespace))
        return Contents(_udev_signatures(_udev_properties(host, namespace)), partitions)


def volumes(host: Host, namespace: NamespaceDevice) -> Iterator[ProbedVolume]:
    contents = _known_contents(host, namespace.name)
    yield ProbedVolume(namespace.name, contents.signatures)
    for partition in contents.partitions:
        yield ProbedVolume(f"{namespace.name}p{partition.number}", partition.signatures, partition)


def volumes_of(drive: Drive, host: Host) -> list[ProbedVolume]:
    return [volume for namespace in drive.namespaces for volume in volumes(host, namespace)]


def btrfs_members(host: Host, name: str) -> tuple[str, ...]:
    """All the devices of the mounted btrfs that the named device belongs to, if any."""
    groups = (host.folder(f"/sys/fs/btrfs/{uuid}/devices") for uuid in host.folder("/sys/fs/btrfs"))
    return next((members for members in groups if name in members), ())


def signatures_of(host: Host, name: str) -> tuple[Signature, ...]:
    """The signatures on any block device, NVMe or not."""
    if not (match := re.fullmatch(r"(nvme\d+n\d+)(?:p(\d+))?", name)):
        return _udev_signatures(_udev_properties(host, name))
    contents = _known_contents(host, match[1])
    if not match[2]:
        return contents.signatures
    return next((p.signatures for p in contents.partitions if str(p.number) == match[2]), ())
