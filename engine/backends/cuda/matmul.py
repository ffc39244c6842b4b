"""Multiplies operands by weights, computing each operand only in the forms that are asked for."""

import math
import struct
from collections.abc import Sequence

from ntbench.engine.backends.base import WeightRows, Workload
from ntbench.engine.backends.cuda import variants
from ntbench.engine.backends.cuda.launcher import Grid, Launcher
from ntbench.engine.backends.cuda.sizes import Scratch, scratch_sizes
from ntbench.engine.backends.cuda.values import Matrix, Operand, Step
from ntbench.engine.backends.cuda.variants import MOST_PIECES, Tiling, divide_up

_PRODUCT = struct.Struct("Pii" * MOST_PIECES + "Piiii")
_LEAST_BLOCK_TILES = 4  # each block of the integer kernel quantizes the whole operand


class Matmul:
    def __init__(self, launcher: Launcher, workload: Workload, scratch: Scratch) -> None:
        self._launcher = launcher
        self._exact = workload.exact
        self._scratch = scratch
        self._partial_bytes = scratch_sizes(workload).partials

    def run(self, operand: Operand, weights: Sequence[WeightRows], out: Matrix, add: bool) -> None:
        self.protect(operand, out)
        by_format: dict[str, list[WeightRows]] = {}
        for rows in weights:
            by_format.setdefault(rows.format.name, []).append(rows)
        for alike in by_format.values():
            for first in range(0, len(alike), MOST_PIECES):
                self._launch(operand, alike[first : first + MOST_PIECES], out, add)

    def protect(self, operand: Operand, changing: Matrix) -> None:
        """Compute the operand now if its source is about to change."""
        if operand.reads(changing):
            operand.source = self.floats(operand)
            operand.step, operand.factors = Step.COPY, operand.source.address

    def floats(self, operand: Operand) -> Matrix:
        if not operand.has_floats:
            arguments = operand.packed() + struct.pack("PP", self._scratch.floats, 0)
            self._launcher.launch(variants.PREPARE_FLOATS, (operand.tokens, 1, 1), arguments)
            operand.has_floats = True
        return Matrix(self._scratch.floats, operand.tokens, operand.columns)

    def _halves(self, operand: Operand) -> bytes:
        """Compute the operand in F16, and return the arguments that say where it is."""
        places = struct.pack("PP", self._scratch.halves, self._scratch.token_scales)
        if not operand.has_halves:
            self._launcher.launch(variants.PREPARE_HALVES, (operand.tokens, 1, 1), operand.packed() + places)
            operand.has_halves = True
        return places

    def _launch(self, operand: Operand, pieces: Sequence[WeightRows], out: Matrix, add: bool) -> None:
        card, block_format = self._launcher.card, pieces[0].format
        tokens, columns = operand.tokens, operand.columns
        tiling = variants.tiling_for(card, block_format, columns, tokens, self._exact)
        fields = [field for piece in pieces for field in (piece.address, piece.rows, piece.first_output)]
        unused = [0] * (3 * MOST_PIECES - len(fields))
        arguments = _PRODUCT.pack(*fields, *unused, out.address, out.columns, columns, tokens, add)
        if tiling.variant.kernel == "multiply_integers":
            row_tiles = _tiles(tiling, pieces, tokens)[1]
            grid = (min(card.multiprocessors, divide_up(row_tiles, _LEAST_BLOCK_TILES)), 1, 1)
            arguments += operand.packed()
        elif tiling.variant.kernel == "multiply_halves":
            tiling, grid = self._spread_halves(tiling, pieces, (tokens, out.columns, columns))
            arguments += self._halves(operand)
            arguments += struct.pack("PP", self._scratch.partials, self._scratch.arrivals)
        else:
            rows = sum(piece.rows for piece in pieces)
            grid = (divide_up(rows, tiling.rows), divide_up(tokens, tiling.tokens), 1)
            arguments += struct.pack("P", self.floats(operand).address)
        self._launcher.launch(tiling.variant, grid, arguments)

    def _spread_halves(
        self, tiling: Tiling, pieces: Sequence[WeightRows], shape: tuple[int, int, int]
    ) -> tuple[Tiling, Grid]:
        card, block_format, tokens = self._launcher.card, pieces[0].format, shape[0]
        splits = variants.column_splits(card, tiling, block_format, shape, self._partial_bytes)
        if 2 * splits * math.prod(_tiles(tiling, pieces, tokens)) <= card.multiprocessors:
            tiling = variants.smaller_half_tiling(card, block_format, tokens)
        return tiling, (*_tiles(tiling, pieces, tokens), splits)


def _tiles(tiling: Tiling, pieces: Sequence[WeightRows], tokens: int) -> tuple[int, int]:
    """How many tiles cover the tokens, and how many the rows."""
    return divide_up(tokens, tiling.tokens), sum(divide_up(piece.rows, tiling.rows) for piece in pieces)
