"""A GUID Partition Table with one partition, in the names of chapter 5 of the UEFI specification."""

import struct
import uuid
import zlib
from dataclasses import dataclass
from typing import NamedTuple

from ntbench.common.sizes import MIB
from ntbench.common.staged_drive import PARTITION_NAME, PARTITION_START_BYTES, PARTITION_TYPE
from ntbench.engine.staging.block_device import BlockReader

_SIGNATURE = b"EFI PART"
_REVISION = 0x00010000
_HEADER = struct.Struct("<8sIII4xQQQQ16sQIII")
_ENTRY = struct.Struct("<16s16sQQQ72s")  # type, unique GUID, first and last LBA, attributes, name
_ENTRY_COUNT = 128
_ARRAY_BYTES = _ENTRY_COUNT * _ENTRY.size
_MBR_RECORD = struct.Struct("<B3sB3sII")
_MBR_RECORD_OFFSET = 446
_GPT_PROTECTIVE = 0xEE


class _GptHeader(NamedTuple):
    signature: bytes
    revision: int
    header_size: int
    header_crc32: int
    my_lba: int
    alternate_lba: int
    first_usable_lba: int
    last_usable_lba: int
    disk_guid: bytes
    partition_entry_lba: int
    number_of_partition_entries: int
    size_of_partition_entry: int
    partition_entry_array_crc32: int

    def checksum(self) -> int:
        return zlib.crc32(_HEADER.pack(*self._replace(header_crc32=0)))

    def block(self, block_bytes: int) -> bytes:
        return _HEADER.pack(*self._replace(header_crc32=self.checksum())).ljust(block_bytes, b"\0")


@dataclass(frozen=True)
class PartitionTable:
    block_bytes: int
    header: _GptHeader
    entries: bytes

    @property
    def end_bytes(self) -> int:
        """Where our partition ends."""
        return int(_ENTRY.unpack_from(self.entries)[3] + 1) * self.block_bytes

    def primary(self) -> bytes:
        """The protective MBR and the primary GPT, padded up to the start of the partition."""
        mbr = bytearray(self.block_bytes)
        blocks = min(self.header.alternate_lba, 0xFFFFFFFF)
        _MBR_RECORD.pack_into(mbr, _MBR_RECORD_OFFSET, 0, b"\0\2\0", _GPT_PROTECTIVE, b"\xff" * 3, 1, blocks)
        mbr[510:512] = b"\x55\xaa"
        content = bytes(mbr) + self.header.block(self.block_bytes) + self.entries
        return content.ljust(PARTITION_START_BYTES, b"\0")

    @property
    def backup_offset(self) -> int:
        return self.header.alternate_lba * self.block_bytes - _ARRAY_BYTES

    def backup(self) -> bytes:
        header = self.header._replace(
            my_lba=self.header.alternate_lba,
            alternate_lba=1,
            partition_entry_lba=self.backup_offset // self.block_bytes,
        )
        return self.entries + header.block(self.block_bytes)


def partition_end_bytes(drive: BlockReader) -> int:
    """Where a new partition ends: 1 MiB or more from the end, where other formats put signatures."""
    return (drive.size_bytes // MIB - 1) * MIB


def new_table(drive: BlockReader) -> PartitionTable:
    block_bytes = drive.block_bytes
    entries = _ENTRY.pack(
        PARTITION_TYPE.bytes_le,
        uuid.uuid4().bytes_le,
        PARTITION_START_BYTES // block_bytes,
        partition_end_bytes(drive) // block_bytes - 1,
        0,
        PARTITION_NAME.encode("utf-16-le"),
    ).ljust(_ARRAY_BYTES, b"\0")
    last_lba = drive.size_bytes // block_bytes - 1
    array_blocks = _ARRAY_BYTES // block_bytes
    header = _GptHeader(
        signature=_SIGNATURE,
        revision=_REVISION,
        header_size=_HEADER.size,
        header_crc32=0,
        my_lba=1,
        alternate_lba=last_lba,
        first_usable_lba=2 + array_blocks,
        last_usable_lba=last_lba - array_blocks - 1,
        disk_guid=uuid.uuid4().bytes_le,
        partition_entry_lba=2,
        number_of_partition_entries=_ENTRY_COUNT,
        size_of_partition_entry=_ENTRY.size,
        partition_entry_array_crc32=zlib.crc32(entries),
    )
    return PartitionTable(block_bytes, header, entries)


def read_table(drive: BlockReader) -> PartitionTable | None:
    """The primary table, if it is intact, fits the drive, and holds our partition and no other."""
    block_bytes = drive.block_bytes
    content = drive.read(block_bytes, block_bytes + _ARRAY_BYTES)
    header = _GptHeader(*_HEADER.unpack_from(content))
    table = PartitionTable(block_bytes, header, bytes(content[block_bytes:]))
    partition_type, _, first_lba, *_ = _ENTRY.unpack_from(table.entries)
    ours = (
        header.signature == _SIGNATURE
        and header.header_crc32 == header.checksum()
        and header.partition_entry_array_crc32 == zlib.crc32(table.entries)
        and partition_type == PARTITION_TYPE.bytes_le
        and first_lba * block_bytes == PARTITION_START_BYTES
        and not any(table.entries[_ENTRY.size :])
        and table.end_bytes <= table.backup_offset
        and header.alternate_lba < drive.size_bytes // block_bytes
    )
    return table if ours else None


def table_without_backup(drive: BlockReader) -> PartitionTable | None:
    """The primary table, if its backup is missing or damaged."""
    table = read_table(drive)
    if table and drive.read(table.backup_offset, len(table.backup())) != table.backup():
        return table
    return None
