"""Where a tensor is in a model's files."""

from dataclasses import dataclass

from ntbench.engine.gguf.formats import BlockFormat


@dataclass(frozen=True, slots=True)
class Extent:
    """A range of bytes in one of the model's files. It never crosses from one tensor into another."""

    shard: int
    offset: int
    size_bytes: int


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
    def row_bytes(self) -> int:
        return self.format.row_bytes(self.columns)

    @property
    def size_bytes(self) -> int:
        return self.rows * self.row_bytes
