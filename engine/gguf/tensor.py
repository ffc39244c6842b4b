"""Where a tensor is in a model's files."""

from dataclasses import dataclass
from typing import NamedTuple

from ntbench.engine.gguf.formats import BlockFormat


@dataclass(frozen=True, slots=True)
class Extent:
    """A range of bytes in one of the model's files. It never crosses from one tensor into another."""

    shard: int
    offset: int
    size_bytes: int


class TensorShape(NamedTuple):
    rows: int  # of all experts together
    columns: int
    experts: int = 0

    @property
    def dimensions(self) -> tuple[int, ...]:
        """In NumPy's order. GGUF stores them in reverse."""
        if self.experts:
            return self.experts, self.rows // self.experts, self.columns
        return (self.columns,) if self.rows == 1 else (self.rows, self.columns)

    def __str__(self) -> str:
        return " x ".join(map(str, self.dimensions if self.experts else (self.rows, self.columns)))


@dataclass(frozen=True, slots=True)
class Tensor:
    """A row-major matrix in one of the model's files. A vector has one row.

    A stack of experts is one tall matrix: `rows` counts the rows of all of them.
    """

    name: str
    format: BlockFormat
    rows: int
    columns: int
    shard: int
    offset: int  # from the start of the file
    experts: int = 0  # in a stack

    @property
    def shape(self) -> TensorShape:
        return TensorShape(self.rows, self.columns, self.experts)

    @property
    def row_bytes(self) -> int:
        return self.format.row_bytes(self.columns)

    @property
    def size_bytes(self) -> int:
        return self.rows * self.row_bytes
