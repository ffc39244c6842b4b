"""Which build of a kernel does a job on a card, and how the work is divided. Pure: no CuPy.

Only `column_splits` decides the order of a sum, and it never learns how many rows a piece has.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from ntbench.common.sizes import KIB
from ntbench.engine.backends.base import AttentionConfig
from ntbench.engine.backends.cuda.sizes import HALF_COLUMN_STEP, MOST_SPLIT_TILES
from ntbench.engine.gguf.formats import BlockFormat

WARP = 32
UNIT = 32  # the weights that a lane decodes at once
MOST_PIECES = 4  # in one launch
QUERY_TILE = 16
_RESERVED_SHARED_BYTES = 2 * KIB  # for the kernels' small static arrays
# Over half of the largest shared memory. If two blocks fitted a multiprocessor, a kernel that starts early
# would crowd onto those that come free first, and take a fifth longer.
_RING_BYTES = 150 * KIB
_RING_SHAPES = ((16, 2), (16, 1), (8, 1), (4, 1))  # warps and the rows that each takes, best first
_HALF_TILES = ((8, 128), (4, 64), (2, 32))  # warps and the most tokens, best first
_MOST_SIDE_BY_SIDE = 4  # tensor-core blocks on a multiprocessor; more would only add partial sums


@dataclass(frozen=True)
class Card:
    target: str  # as NVRTC names it
    multiprocessors: int
    shared_bytes: int  # the most that a block may ask for
    overlaps_kernels: bool  # whether a kernel can start before the one before it has ended


@dataclass(frozen=True)
class Variant:
    """One build of the function `kernel` in kernels/<kernel>.cu."""

    kernel: str
    threads: int
    macros: tuple[tuple[str, int | str], ...] = ()
    shared_bytes: int = 0


@dataclass(frozen=True)
class Tiling:
    """A multiplying kernel, and the rows and tokens that it takes together."""

    variant: Variant
    rows: int
    tokens: int


PLACE = Variant("place", 256)
MOVE_ROWS = Variant("move_rows", 128)
READ_MEMORY = Variant("read_memory", 256)
PREPARE_FLOATS = Variant("prepare", 1024, (("HALVES", 0),))
PREPARE_HALVES = Variant("prepare", 1024, (("HALVES", 1),))


def divide_up(value: int, step: int) -> int:
    return -(-value // step)


def _variant(kernel: str, warps: int, shared_bytes: int = 0, **macros: int | str) -> Variant:
    return Variant(kernel, warps * WARP, (("WARPS", warps), *macros.items()), shared_bytes)


@cache
def tiling_for(card: Card, block_format: BlockFormat, columns: int, tokens: int, exact: bool) -> Tiling:
    if not exact and block_format.name != "F32" and columns % UNIT == 0:
        if tokens > 1:
            return _half_tiling(card, block_format, tokens, _HALF_TILES)
        if block_format.block_weights > 1 and (tiling := _integer_tiling(card, block_format, columns)):
            return tiling
    span = UNIT if block_format.block_weights > 1 else 1 if columns % 8 else 8
    warps, tile_tokens = 4, 1 if tokens == 1 else 8
    variant = _variant("multiply_floats", warps, FORMAT=block_format.name, SPAN=span, TOKENS=tile_tokens)
    return Tiling(variant, warps, tile_tokens)


def _integer_tiling(card: Card, block_format: BlockFormat, columns: int) -> Tiling | None:
    """None if the operand and the smallest ring do not fit in shared memory."""
    stage_columns = 2 * UNIT * WARP
    operand_bytes = divide_up(columns, stage_columns) * (8 * 16 * (WARP + 1) + 24 * WARP)  # QuantizedOperand
    ring_bytes = min(_RING_BYTES, card.shared_bytes - _RESERVED_SHARED_BYTES - operand_bytes)
    for warps, rows in _RING_SHAPES:
        stage_bytes = warps * rows * (block_format.row_bytes(stage_columns) + 16)
        stages = ring_bytes // stage_bytes
        if stages >= 2:
            shared_bytes = stages * stage_bytes + operand_bytes
            variant = _variant(
                "multiply_integers", warps, shared_bytes, FORMAT=block_format.name, STAGES=stages, ROWS=rows
            )
            return Tiling(variant, rows, 1)
    return None


def _chunk_columns(block_format: BlockFormat) -> int:
    return max(HALF_COLUMN_STEP, block_format.block_weights)


@cache
def smaller_half_tiling(card: Card, block_format: BlockFormat, tokens: int) -> Tiling:
    """For a launch with too few rows to fill the card, such as one streamed piece. It gives the same bits."""
    return _half_tiling(card, block_format, tokens, _HALF_TILES[1:])


def _half_tiling(
    card: Card, block_format: BlockFormat, tokens: int, tiles: Sequence[tuple[int, int]]
) -> Tiling:
    """The largest useful tile that fits: each weight is decoded once for a tile's tokens."""
    skew = 14 if block_format.block_weights > 1 and block_format.block_bytes % 16 else 0
    row_pitch = 16 * (divide_up(block_format.row_bytes(_chunk_columns(block_format)) + skew, 16) | 1)
    enough_tokens = max(8, 1 << (tokens - 1).bit_length())
    for warps, most_tokens in tiles:
        tile_tokens = min(most_tokens, enough_tokens)
        shared_bytes = 2 * (warps * WARP * row_pitch + tile_tokens * 2 * HALF_COLUMN_STEP)
        if shared_bytes <= card.shared_bytes - _RESERVED_SHARED_BYTES:
            break
    variant = _variant("multiply_halves", warps, shared_bytes, FORMAT=block_format.name, TOKENS=tile_tokens)
    return Tiling(variant, warps * WARP, tile_tokens)


def column_splits(
    card: Card, tiling: Tiling, block_format: BlockFormat, shape: tuple[int, int, int], partial_bytes: int
) -> int:
    """How many blocks share a tensor-core tile's columns, so that the whole product would fill the card.

    `shape` is that product's tokens, width and columns.
    """
    tokens, width, columns = shape
    token_tiles, row_tiles = divide_up(tokens, tiling.tokens), divide_up(width, tiling.rows)
    most_tiles = token_tiles * (row_tiles + MOST_PIECES)  # each piece may end in part of a tile
    if most_tiles > MOST_SPLIT_TILES:
        return 1
    side_by_side = max(1, min(_MOST_SIDE_BY_SIDE, card.shared_bytes // (tiling.variant.shared_bytes + KIB)))
    useful = card.multiprocessors * side_by_side // (token_tiles * row_tiles)
    fitting = partial_bytes // (most_tiles * 4 * tiling.rows * tiling.tokens)
    return max(1, min(16, useful, fitting, columns // _chunk_columns(block_format) // 2))


def _head_macros(config: AttentionConfig) -> dict[str, int]:
    return {"HEADS": config.heads, "KV_HEADS": config.kv_heads, "HEAD_SIZE": config.head_size}


def rotation_for(config: AttentionConfig) -> Variant:
    return _variant("rotate", 4, INTERLEAVED=int(config.rope_style == "interleaved"), **_head_macros(config))


def partial_tile_bytes(config: AttentionConfig) -> int:
    """The size of a tile of `Partial` in attend_halves.cu."""
    return QUERY_TILE * 4 * (config.head_size + 4)


def attention_for(config: AttentionConfig, exact: bool) -> Variant:
    if exact or config.head_size % 8 or config.head_size > 256:
        return _variant("attend_floats", 1, **_head_macros(config))
    warps = 4 if config.head_size <= 128 else 2
    return _variant("attend_halves", warps, warps * partial_tile_bytes(config), **_head_macros(config))
