"""The CUDA back end's matrices, operands and caches. Its vectors are plain addresses."""

import struct
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from ntbench.engine.backends.base import AttentionConfig

_RECIPE = struct.Struct("PPiiif")


class Matrix(NamedTuple):
    address: int
    rows: int
    columns: int


class LayerCache(NamedTuple):
    config: AttentionConfig
    keys: int
    values: int


class Step(IntEnum):
    COPY = 0
    RMS_NORM = 1
    SWIGLU = 2


@dataclass(slots=True)
class Operand:
    """How to compute an operand, as `Recipe` in kernels/recipe.cuh."""

    step: Step
    source: Matrix
    factors: int
    columns: int
    epsilon: float = 0.0
    has_floats: bool = False  # whether `Scratch.floats` holds it
    has_halves: bool = False  # whether `Scratch.halves` holds it

    @property
    def tokens(self) -> int:
        return self.source.rows

    def packed(self) -> bytes:
        source = self.source
        return _RECIPE.pack(
            source.address, self.factors, self.step, source.columns, self.columns, self.epsilon
        )

    def reads(self, matrix: Matrix) -> bool:
        return 0 <= self.source.address - matrix.address < 4 * matrix.rows * matrix.columns
