"""One staged drive: its partition table, its label and the two copies of its manifest."""

import struct
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from ntbench.common.errors import InputError, MismatchError
from ntbench.common.sizes import MIB, format_size
from ntbench.common.staged_drive import MAGIC, PARTITION_START_BYTES
from ntbench.engine.backends.memory import PAGE_BYTES
from ntbench.engine.staging import gpt
from ntbench.engine.staging.block_device import BlockDevice, BlockReader
from ntbench.engine.staging.manifest import MANIFEST_LIMIT_BYTES, Manifest, StagedPart, read_manifest

LAYOUT_VERSION = 1
MANIFEST_OFFSETS = (2 * MIB, 2 * MIB + MANIFEST_LIMIT_BYTES)
DATA_START = MANIFEST_OFFSETS[-1] + MANIFEST_LIMIT_BYTES

_UINT32 = struct.Struct("<I")

ReaderT_co = TypeVar("ReaderT_co", bound=BlockReader, covariant=True)
_ReaderT = TypeVar("_ReaderT", bound=BlockReader)


@dataclass(frozen=True, eq=False)
class StagedVolume(Generic[ReaderT_co]):
    drive: ReaderT_co
    end_bytes: int  # of the partition
    manifest: Manifest
    copies: tuple[Manifest | None, ...]  # None: damaged

    def gaps(self) -> list[range]:
        """The ranges of the drive that no model takes."""
        return _gaps(self.manifest, self.end_bytes)


def _gaps(manifest: Manifest, end_bytes: int) -> list[range]:
    parts = sorted(manifest.parts, key=lambda part: part.start)
    starts = [DATA_START, *(part.end for part in parts)]
    ends = [*(part.start for part in parts), end_bytes]
    return [range(start, end) for start, end in zip(starts, ends, strict=True)]


def _label(version: int) -> bytes:
    content = MAGIC + _UINT32.pack(version)
    return (content + _UINT32.pack(zlib.crc32(content))).ljust(PAGE_BYTES, b"\0")


def _damaged(drive: BlockReader, what: str) -> MismatchError:
    return MismatchError(
        f"{drive.name} was staged, but {what}.",
        "To start afresh, which loses all that it holds: sudo ntbench stage MODEL DEVICE --erase SERIAL",
    )


def _read_copy(drive: BlockReader, offset: int, end_bytes: int) -> Manifest | None:
    manifest = read_manifest(drive, offset)
    fits = manifest is not None and all(gap.start <= gap.stop for gap in _gaps(manifest, end_bytes))
    return manifest if fits else None


def read_volume(drive: _ReaderT) -> StagedVolume[_ReaderT] | None:
    """None if the drive is not a staged one."""
    if drive.size_bytes < DATA_START:
        return None
    if table := gpt.read_table(drive):
        return read_partition(drive, table.end_bytes)
    if drive.read(PARTITION_START_BYTES, PAGE_BYTES)[: len(MAGIC)] == MAGIC:
        raise _damaged(drive, "its partition table has been changed or damaged")
    return None


def read_partition(drive: _ReaderT, end_bytes: int) -> StagedVolume[_ReaderT]:
    """Read the label and the manifests, and nothing outside the partition."""
    label = drive.read(PARTITION_START_BYTES, PAGE_BYTES)
    (version,) = _UINT32.unpack_from(label, len(MAGIC))
    if label != _label(version):
        raise _damaged(drive, "the label of its partition is damaged")
    if version != LAYOUT_VERSION:
        raise InputError(
            f"{drive.name} has version {version} of the staged layout; this ntbench reads {LAYOUT_VERSION}.",
            "Upgrade ntbench.",
        )
    copies = tuple(_read_copy(drive, offset, end_bytes) for offset in MANIFEST_OFFSETS)
    if not any(copies):
        raise _damaged(drive, "both copies of its manifest are damaged")
    return StagedVolume(drive, end_bytes, max(filter(None, copies), key=lambda copy: copy.generation), copies)


def _read_back(device: BlockDevice, manifest: Manifest) -> StagedVolume[BlockDevice]:
    volume = read_volume(device)
    if volume is None or any(copy != manifest for copy in volume.copies):
        raise MismatchError(
            f"{device.name} did not return the manifest that was written to it.", "Use another drive."
        )
    return volume


def create_volume(device: BlockDevice) -> StagedVolume[BlockDevice]:
    """Format the drive as an empty staged one, whatever it holds."""
    table = gpt.new_table(device)
    manifest = Manifest(generation=0, parts=())
    head = bytearray(DATA_START)
    copies = ((offset, manifest.encode()) for offset in MANIFEST_OFFSETS)
    for offset, content in ((0, table.primary()), (PARTITION_START_BYTES, _label(LAYOUT_VERSION)), *copies):
        head[offset : offset + len(content)] = content
    # One write, so that a kill leaves the drive either as it was or recognisably ours.
    device.write(0, head)
    device.write(table.end_bytes, table.backup().rjust(device.size_bytes - table.end_bytes, b"\0"))
    device.flush()
    return _read_back(device, manifest)


def commit(volume: StagedVolume[BlockDevice], parts: Iterable[StagedPart]) -> StagedVolume[BlockDevice]:
    """Replace the manifest. One intact copy, the old or the new, is on the drive at every moment."""
    device = volume.drive
    manifest = Manifest(generation=volume.manifest.generation + 1, parts=tuple(parts))
    content = manifest.encode()
    if len(content) > MANIFEST_LIMIT_BYTES:
        raise InputError(
            f"The manifest of {device.name} would be over its limit of {format_size(MANIFEST_LIMIT_BYTES)}.",
            f"Take a model off it: sudo ntbench stage --remove MODEL {device.name}",
        )
    first_is_the_only_current = volume.copies[0] == volume.manifest != volume.copies[1]
    for offset in reversed(MANIFEST_OFFSETS) if first_is_the_only_current else MANIFEST_OFFSETS:
        device.write(offset, content)
        device.flush()
    return _read_back(device, manifest)


def mend(volume: StagedVolume[BlockDevice]) -> StagedVolume[BlockDevice]:
    """Bring the spare copies up to date, so that no older manifest can point at space that is reused."""
    if table := gpt.table_without_backup(volume.drive):
        volume.drive.write(table.backup_offset, table.backup())
    if any(copy != volume.manifest for copy in volume.copies):
        return commit(volume, volume.manifest.parts)
    return volume
