"""libblkid, which `mount` and udev use to recognise file systems, RAID members and partition tables."""

import ctypes
import errno
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_char_p, c_int, c_int64, c_void_p
from dataclasses import dataclass
from functools import cache

from ntbench.hostprep.host.facts import Signature, UnknownError

BLKID_SUBLKS_LABEL, BLKID_SUBLKS_UUID, BLKID_SUBLKS_TYPE = 1 << 1, 1 << 3, 1 << 5
BLKID_SUBLKS_MAGIC, BLKID_SUBLKS_BADCSUM = 1 << 9, 1 << 10
BLKID_PARTS_FORCE_GPT, BLKID_PARTS_MAGIC = 1 << 1, 1 << 3
_SECTOR_BYTES = 512  # the unit of a partition's start and size, whatever the drive's block size
_MOST_SIGNATURES = 512

_PROTOTYPES = {
    "blkid_new_probe": (c_void_p,),
    "blkid_free_probe": (None, c_void_p),
    "blkid_probe_set_device": (c_int, c_void_p, c_int, c_int64, c_int64),
    "blkid_probe_set_superblocks_flags": (c_int, c_void_p, c_int),
    "blkid_probe_enable_partitions": (c_int, c_void_p, c_int),
    "blkid_probe_set_partitions_flags": (c_int, c_void_p, c_int),
    "blkid_do_probe": (c_int, c_void_p),
    "blkid_do_wipe": (c_int, c_void_p, c_int),
    "blkid_probe_lookup_value": (c_int, c_void_p, c_char_p, ctypes.POINTER(c_char_p), c_void_p),
    "blkid_probe_get_partitions": (c_void_p, c_void_p),
    "blkid_partlist_numof_partitions": (c_int, c_void_p),
    "blkid_partlist_get_partition": (c_void_p, c_void_p, c_int),
    "blkid_partition_get_partno": (c_int, c_void_p),
    "blkid_partition_get_start": (c_int64, c_void_p),
    "blkid_partition_get_size": (c_int64, c_void_p),
    "blkid_partition_get_type": (c_int, c_void_p),
    "blkid_partition_get_type_string": (c_char_p, c_void_p),
    "blkid_partition_get_uuid": (c_char_p, c_void_p),
    "blkid_partition_get_name": (c_char_p, c_void_p),
}


@dataclass(frozen=True)
class PartitionEntry:
    number: int
    start_bytes: int
    size_bytes: int  # clipped to the drive: a table copied from a larger one reaches past the end
    kind: str
    uuid: str
    label: str


@cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libblkid.so.1", use_errno=True)
    except OSError as error:
        raise UnknownError("util-linux's libblkid, which reads signatures, is not installed") from error
    for name, (result, *arguments) in _PROTOTYPES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def _checked(status: int) -> int:
    if status < 0:
        raise OSError(errno.EIO, "the search for signatures failed")
    return status


@contextmanager
def _probe(descriptor: int, start_bytes: int, size_bytes: int) -> Iterator[int]:
    library = _library()
    probe = library.blkid_new_probe()
    try:
        _checked(library.blkid_probe_set_device(probe, descriptor, start_bytes, size_bytes) if probe else -1)
        # A signature with a bad checksum may still belong to somebody's data.
        wanted = BLKID_SUBLKS_TYPE | BLKID_SUBLKS_UUID | BLKID_SUBLKS_LABEL | BLKID_SUBLKS_BADCSUM
        library.blkid_probe_set_superblocks_flags(probe, wanted | BLKID_SUBLKS_MAGIC)
        library.blkid_probe_enable_partitions(probe, 1)
        library.blkid_probe_set_partitions_flags(probe, BLKID_PARTS_FORCE_GPT | BLKID_PARTS_MAGIC)
        yield probe
    finally:
        library.blkid_free_probe(probe)


def _text(value: bytes | None) -> str:
    return (value or b"").decode(errors="replace")


def _value(probe: int, name: bytes) -> str:
    value = c_char_p()
    _library().blkid_probe_lookup_value(probe, name, ctypes.byref(value), None)
    return _text(value.value)


def signatures(
    descriptor: int, start_bytes: int, size_bytes: int, *, wipe: bool = False
) -> tuple[Signature, ...]:
    """Every signature in the range, also those that another one hides. `wipe` zeroes each."""
    found: list[Signature] = []
    with _probe(descriptor, start_bytes, size_bytes) as probe:
        while len(found) < _MOST_SIGNATURES and _checked(_library().blkid_do_probe(probe)) == 0:
            if kind := _value(probe, b"TYPE") or _value(probe, b"PTTYPE"):
                found.append(Signature(kind, _value(probe, b"UUID"), _value(probe, b"LABEL")))
                # A dry run hides the signature in memory only, so that the search goes on behind it.
                _checked(_library().blkid_do_wipe(probe, not wipe))
    return tuple(dict.fromkeys(found))


def _entry(partition: int, drive_bytes: int) -> PartitionEntry:
    library = _library()
    start_bytes = library.blkid_partition_get_start(partition) * _SECTOR_BYTES
    size_bytes = library.blkid_partition_get_size(partition) * _SECTOR_BYTES
    return PartitionEntry(
        number=library.blkid_partition_get_partno(partition),
        start_bytes=start_bytes,
        size_bytes=max(0, min(size_bytes, drive_bytes - start_bytes)),
        kind=_text(library.blkid_partition_get_type_string(partition))
        or hex(library.blkid_partition_get_type(partition)),
        uuid=_text(library.blkid_partition_get_uuid(partition)),
        label=_text(library.blkid_partition_get_name(partition)),
    )


def partition_table(descriptor: int, size_bytes: int) -> tuple[PartitionEntry, ...]:
    """The table as it is on the drive, which the kernel may not have read yet."""
    library = _library()
    with _probe(descriptor, 0, size_bytes) as probe:
        table = library.blkid_probe_get_partitions(probe)
        count = library.blkid_partlist_numof_partitions(table) if table else 0
        return tuple(_entry(library.blkid_partlist_get_partition(table, i), size_bytes) for i in range(count))
