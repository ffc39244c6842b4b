"""What a namespace holds, and whether anything has claimed it."""

import errno
import os
from pathlib import Path

from ntbench.common.files import opened
from ntbench.common.sizes import KIB, MIB
from ntbench.common.staged_drive import MAGIC
from ntbench.hostprep.host.facts import PARTITION_KINDS, Contents, PartitionContents
from ntbench.hostprep.host.probes import blkid

_SAMPLE_BYTES = 4 * KIB
_MOST_SAMPLES = 512


def busy(path: Path) -> bool:
    try:
        with opened(path, os.O_RDONLY | os.O_EXCL):
            return False
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        return True


def sampled_ranges(size_bytes: int) -> list[tuple[int, int]]:
    """(start, size) of the two ends, where formats keep their headers, and of spots between them."""
    if size_bytes <= 3 * MIB:
        return [(0, size_bytes)]
    step_bytes = max(1, size_bytes // _MOST_SAMPLES // MIB) * MIB
    spots = ((start, _SAMPLE_BYTES) for start in range(2 * MIB, size_bytes - MIB, step_bytes))
    return [(0, 2 * MIB), *spots, (size_bytes - MIB, MIB)]


def _read(descriptor: int, start_bytes: int, size_bytes: int) -> bytes:
    if len(sample := os.pread(descriptor, size_bytes, start_bytes)) != size_bytes:
        raise OSError(errno.EIO, os.strerror(errno.EIO))
    return sample


def _is_blank(sample: bytes) -> bool:
    """NVMe lets a block that was never written read as all zeros or as all ones."""
    return sample in (bytes(len(sample)), b"\xff" * len(sample))


def _first_data(descriptor: int, size_bytes: int) -> int | None:
    for start, size in sampled_ranges(size_bytes):
        if not _is_blank(sample := _read(descriptor, start, size)):
            return start + size - len(sample.lstrip(b"\0"))
    return None


def _partition(descriptor: int, entry: blkid.PartitionEntry) -> PartitionContents:
    kind = PARTITION_KINDS.get(entry.kind, "other")
    if not (size_bytes := entry.size_bytes):
        return PartitionContents(entry.number, kind, entry.uuid, entry.label, foreign_start=True)
    start = _read(descriptor, entry.start_bytes, min(size_bytes, _SAMPLE_BYTES))
    signatures = blkid.signatures(descriptor, entry.start_bytes, size_bytes)
    foreign_start = not start.startswith(MAGIC) and not _is_blank(start)
    return PartitionContents(entry.number, kind, entry.uuid, entry.label, signatures, foreign_start)


def examine(path: Path) -> Contents:
    with opened(path, os.O_RDONLY) as descriptor:
        # The whole device's page cache is stale after a write through a partition's node.
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        size_bytes = os.lseek(descriptor, 0, os.SEEK_END)
        data_at_bytes = _first_data(descriptor, size_bytes)
        table = blkid.partition_table(descriptor, size_bytes)
        partitions = tuple(_partition(descriptor, entry) for entry in table)
        return Contents(blkid.signatures(descriptor, 0, size_bytes), partitions, data_at_bytes)


def erase(descriptor: int) -> None:
    """Zero all that `examine` would find. This is not a secure erase: most of the old bytes stay."""
    size_bytes = os.lseek(descriptor, 0, os.SEEK_END)
    for entry in blkid.partition_table(descriptor, size_bytes):
        if entry.size_bytes:
            blkid.signatures(descriptor, entry.start_bytes, entry.size_bytes, wipe=True)
    blkid.signatures(descriptor, 0, size_bytes, wipe=True)
    for start, size in sampled_ranges(size_bytes):
        os.pwrite(descriptor, bytes(size), start)
    os.fsync(descriptor)
