"""Launches RoPE and attention, and packs the positions and the mask that both read."""

import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ntbench.engine.backends.base import AttentionConfig, Batch, Workload
from ntbench.engine.backends.cuda import variants
from ntbench.engine.backends.cuda.launcher import Grid, Launcher
from ntbench.engine.backends.cuda.sizes import MAX_SPLIT_TILES, Scratch, scratch_sizes
from ntbench.engine.backends.cuda.tensors import CudaKvCache, CudaMatrix
from ntbench.engine.backends.cuda.variants import QUERY_TILE, WARP, divide_up

_MAX_KV_SPLITS = 32


def pack_batch_info(batch: Batch) -> NDArray[np.int32]:
    """`BatchInfo` in kernels/attention.cuh."""
    if batch.mask is None:
        return np.concatenate(((batch.start, 0), batch.positions), dtype=np.int32)
    width = batch.mask.shape[1]
    bits = np.zeros((len(batch.mask), 4 * divide_up(width, 32)), np.uint8)
    bits[:, : divide_up(width, 8)] = np.packbits(batch.mask, axis=1, bitorder="little")
    mask_words = bits.view(np.int32).ravel()
    return np.concatenate(((batch.start, width), batch.positions, mask_words), dtype=np.int32)


class AttentionLauncher:
    def __init__(
        self, launcher: Launcher, workload: Workload, scratch: Scratch, config: AttentionConfig, inv_freq: int
    ) -> None:
        self._launcher = launcher
        self._scratch = scratch
        self._config = config
        self._inv_freq = inv_freq  # an address
        self._rope = variants.rope_for(config)
        self._attention = variants.attention_for(config, workload.exact)
        partial_tiles = scratch_sizes(workload).partials // variants.partial_tile_bytes(config)
        self._max_split_blocks = min(launcher.card.multiprocessors, partial_tiles, MAX_SPLIT_TILES)

    def run(
        self, qkv: CudaMatrix, cache: CudaKvCache, bias: int | None, qk_norms: Sequence[int]
    ) -> CudaMatrix:
        config, scratch, tokens = self._config, self._scratch, qkv.rows
        common = struct.pack("PPPPi4x", cache.keys, cache.values, scratch.batch_info, scratch.queries, tokens)

        vectors = (bias or 0, *(qk_norms or (0, 0)), self._inv_freq)
        blocks = divide_up(config.heads + 2 * config.kv_heads, self._rope.threads // WARP)
        arguments = struct.pack("PPPPPff", qkv.address, *vectors, config.norm_epsilon, config.score_scale)
        self._launcher.launch(self._rope, (blocks, tokens, 1), common + arguments)

        out = CudaMatrix(scratch.operand_f32, tokens, config.query_width)
        if self._attention.kernel == "attention_f32":
            grid, arguments = (config.heads, tokens, 1), struct.pack("P", out.address)
        else:
            grid, tile_warps = self._plan_grid(tokens)
            arguments = struct.pack("PPPi4x", out.address, scratch.partials, scratch.arrivals, tile_warps)
        self._launcher.launch(self._attention, grid, common + arguments)
        return out

    def _plan_grid(self, tokens: int) -> tuple[Grid, int]:
        """The grid, and how many warps share a tile of queries. Unneeded splits exit at once."""
        config, warps = self._config, self._attention.threads // WARP
        tiles = divide_up(tokens * config.heads // config.kv_heads, QUERY_TILE)
        if tiles * config.kv_heads >= warps * self._launcher.card.multiprocessors:
            return (divide_up(tiles, warps), config.kv_heads, 1), 1
        splits = min(_MAX_KV_SPLITS, self._max_split_blocks // (tiles * config.kv_heads))
        return (tiles, config.kv_heads, max(1, splits)), warps
