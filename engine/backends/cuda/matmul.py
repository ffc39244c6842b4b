"""Launches matmuls. A lazy operand is computed in F32 or F16 only if the chosen kernel needs that."""

import math
import struct
from collections.abc import Sequence

from ntbench.engine.backends.base import WeightRows, Workload
from ntbench.engine.backends.cuda import variants
from ntbench.engine.backends.cuda.launcher import Grid, Launcher
from ntbench.engine.backends.cuda.sizes import Scratch, scratch_sizes
from ntbench.engine.backends.cuda.tensors import CudaMatrix, FusedOp, LazyOperand
from ntbench.engine.backends.cuda.variants import MAX_PIECES, Tiling, Variant, divide_up

MATMUL_PARAMS = struct.Struct("Pii" * MAX_PIECES + "Piiii" + "Pii")
_MIN_BLOCK_TILES = 4  # each block of the GEMV quantizes the whole operand


class MatmulLauncher:
    def __init__(self, launcher: Launcher, workload: Workload, scratch: Scratch) -> None:
        self._launcher = launcher
        self._exact = workload.exact
        self._scratch = scratch
        self._partial_bytes = scratch_sizes(workload).partials

    def run(self, operand: LazyOperand, weights: Sequence[WeightRows], out: CudaMatrix, add: bool) -> None:
        self.materialize_if_aliased(operand, out)
        by_format: dict[str, list[WeightRows]] = {}
        for rows in weights:
            by_format.setdefault(rows.format.name, []).append(rows)
        for alike in by_format.values():
            for first in range(0, len(alike), MAX_PIECES):
                self._launch(operand, alike[first : first + MAX_PIECES], out, add)

    def materialize_if_aliased(self, operand: LazyOperand, out: CudaMatrix) -> None:
        """Compute the operand now if writing `out` would overwrite its source."""
        if operand.reads(out):
            operand.source = self.as_f32(operand)
            operand.op, operand.factors = FusedOp.COPY, operand.source.address

    def as_f32(self, operand: LazyOperand) -> CudaMatrix:
        if not operand.has_f32:
            arguments = operand.packed() + struct.pack("PPP", self._scratch.operand_f32, 0, 0)
            self._launcher.launch(variants.PREPARE_F32, (operand.tokens, 1, 1), arguments)
            operand.has_f32 = True
        return CudaMatrix(self._scratch.operand_f32, operand.tokens, operand.columns)

    def _as_f16(self, operand: LazyOperand, prepare: Variant) -> bytes:
        """Compute the operand in F16, and return the arguments that say where it is."""
        addresses = struct.pack("PP", self._scratch.operand_f16, self._scratch.token_scales)
        if not operand.has_f16:
            arguments = operand.packed() + addresses + struct.pack("P", 0)
            self._launcher.launch(prepare, (operand.tokens, 1, 1), arguments)
            operand.has_f16 = True
        return addresses

    def _launch(self, operand: LazyOperand, pieces: Sequence[WeightRows], out: CudaMatrix, add: bool) -> None:
        card, block_format = self._launcher.card, pieces[0].format
        tokens, columns = operand.tokens, operand.columns
        tiling = variants.tiling_for(card, block_format, columns, tokens, self._exact)
        fields = [field for piece in pieces for field in (piece.address, piece.rows, piece.first_output)]
        unused = [0] * (3 * MAX_PIECES - len(fields))
        arguments = MATMUL_PARAMS.pack(
            *fields, *unused, out.address, out.columns, columns, tokens, add, 0, 0, 0
        )
        if tiling.variant.kernel == "gemv_quantized":
            row_tiles = _tiles(tiling, pieces, tokens)[1]
            grid = (min(card.multiprocessors, divide_up(row_tiles, _MIN_BLOCK_TILES)), 1, 1)
            arguments += operand.packed()
        elif prepare := variants.GEMM_OPERANDS.get(tiling.variant.kernel):
            tiling, grid = self._plan_gemm(tiling, pieces, (tokens, out.columns, columns))
            arguments += self._as_f16(operand, prepare)
            arguments += struct.pack("PP", self._scratch.partials, self._scratch.arrivals)
        else:
            token_tiles, row_tiles = _tiles(tiling, pieces, tokens)
            grid = (variants.f32_blocks(tiling, row_tiles), token_tiles, 1)
            if tokens == 1 and block_format.name == "F32" and operand.op == FusedOp.RMS_NORM:
                tiling = variants.f32_tiling(block_format, columns, tokens, FUSED_NORM=1)
                arguments += operand.packed()
            else:
                arguments += LazyOperand.of(self.as_f32(operand)).packed()
        self._launcher.launch(tiling.variant, grid, arguments)

    def _plan_gemm(
        self, tiling: Tiling, pieces: Sequence[WeightRows], shape: tuple[int, int, int]
    ) -> tuple[Tiling, Grid]:
        card, block_format, tokens = self._launcher.card, pieces[0].format, shape[0]
        splits = variants.split_k(card, tiling, block_format, shape, self._partial_bytes)
        if 2 * splits * math.prod(_tiles(tiling, pieces, tokens)) <= card.multiprocessors:
            tiling = variants.smaller_gemm_tiling(card, block_format, tokens)
        return tiling, (*_tiles(tiling, pieces, tokens), splits)


def _tiles(tiling: Tiling, pieces: Sequence[WeightRows], tokens: int) -> tuple[int, int]:
    """How many tiles cover the tokens, and how many the rows."""
    return divide_up(tokens, tiling.tokens), sum(divide_up(piece.rows, tiling.rows) for piece in pieces)
