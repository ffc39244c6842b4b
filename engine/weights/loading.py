"""Fills the VRAM and RAM tiers from the model's files, at the drive's rate."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import accumulate

from ntbench.common.sizes import round_up
from ntbench.engine.backends.device import Device
from ntbench.engine.backends.memory import HostBuffer
from ntbench.engine.sources.base import room_for
from ntbench.engine.sources.direct import DirectSource
from ntbench.engine.sources.files import ModelFiles
from ntbench.engine.weights.piece import Piece
from ntbench.engine.weights.ring import Prefetcher

Loaded = Callable[[int], None]
"""Called with the size of each part that has arrived."""

_VRAM_ALIGNMENT = 256


def fill_vram(
    pieces: Sequence[Piece],
    files: ModelFiles,
    device: Device,
    staging_bytes: int,
    stack: ExitStack,
    loaded: Loaded,
) -> dict[Piece, int]:
    """Return each piece's address. The memory lives as long as `stack`."""
    if not pieces:
        return {}
    *offsets, end = accumulate((round_up(piece.size_bytes, _VRAM_ALIGNMENT) for piece in pieces), initial=0)
    base = stack.enter_context(device.allocate(end + _VRAM_ALIGNMENT))
    addresses = {piece: base + offset for piece, offset in zip(pieces, offsets, strict=True)}
    parts = [(piece, part) for piece in pieces for part in piece.cut_for(staging_bytes)]
    staging = HostBuffer(staging_bytes)
    staging.touch()
    with device.pin(staging), DirectSource(files, staging, or_buffered=True) as source:
        reads = Prefetcher(
            (part for _, part in parts), staging_bytes, lambda part, offset: source.start(part.extent, offset)
        )
        for piece, part in parts:
            address = addresses[piece] + (part.first_row - piece.first_row) * piece.tensor.row_bytes
            device.upload(address, staging.address + reads.take().wait(), part.size_bytes)
            device.record_event("upload").wait()
            reads.release()
            loaded(part.size_bytes)
    return addresses


def fill_ram(
    pieces: Sequence[Piece], files: ModelFiles, loaded: Loaded
) -> tuple[HostBuffer, dict[Piece, int]]:
    """Read the pieces straight into their place, and return the memory and each one's address."""
    *offsets, end = accumulate((room_for(piece.size_bytes) for piece in pieces), initial=0)
    memory = HostBuffer(end)
    addresses = {}
    with DirectSource(files, memory, or_buffered=True) as source:
        reads = [source.start(piece.extent, offset) for piece, offset in zip(pieces, offsets, strict=True)]
        for piece, read in zip(pieces, reads, strict=True):
            addresses[piece] = memory.address + read.wait()
            loaded(piece.size_bytes)
    return memory, addresses
