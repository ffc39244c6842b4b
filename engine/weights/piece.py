"""A run of a tensor's rows, which is the unit that is placed in a tier and streamed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from ntbench.engine.backends.base import ROW_STEP
from ntbench.engine.gguf.tensor import Extent, Tensor

# "cpu" is RAM that the CPU multiplies in place beside a GPU. Without a GPU, "ram" is the resident tier.
Tier = Literal["vram", "ram", "cpu", "drive"]

_PIECES_IN_RING = 8


@dataclass(frozen=True, slots=True)
class Piece:
    tensor: Tensor
    first_row: int
    rows: int
    tier: Tier

    @property
    def size_bytes(self) -> int:
        return self.rows * self.tensor.row_bytes

    @property
    def extent(self) -> Extent:
        return Extent(
            self.tensor.shard, self.tensor.offset + self.first_row * self.tensor.row_bytes, self.size_bytes
        )

    def split(self, size_bytes: float) -> tuple["Piece", "Piece"]:
        """The most rows that fit a size, and the rest. Either may have no rows."""
        rows = (
            self.rows
            if size_bytes >= self.size_bytes
            else int(size_bytes) // self.tensor.row_bytes // ROW_STEP * ROW_STEP
        )
        return replace(self, rows=rows), replace(self, first_row=self.first_row + rows, rows=self.rows - rows)

    def cut_for(self, ring_bytes: int) -> Iterator["Piece"]:
        """Parts that are small enough for several to be in a ring at once."""
        limit = max(ring_bytes // _PIECES_IN_RING, ROW_STEP * self.tensor.row_bytes)
        rest = self
        while rest.rows:
            part, rest = rest.split(limit)
            yield part
