"""Chooses the kernel and its tile sizes for an operation on a given GPU. It needs no CuPy.

Only `split_k` affects the order of a sum. It sees the whole matmul's shape, never a streamed piece's.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache

from ntbench.common.sizes import KIB
from ntbench.engine.backends.base import AttentionConfig
from ntbench.engine.backends.cuda.sizes import GEMM_K_STEP, MAX_SPLIT_TILES
from ntbench.engine.backends.pointwise import Activation, Pointwise
from ntbench.engine.backends.recurrent import ConvolutionConfig, DeltaRuleConfig
from ntbench.engine.gguf.formats import BlockFormat

WARP = 32
UNIT = 32  # the weights that a lane decodes at once
MAX_PIECES = 4  # in one launch
QUERY_TILE = 16
_RESERVED_SHARED_BYTES = 2 * KIB  # for the kernels' small static arrays
# Over half of the largest shared memory. If two blocks fitted a multiprocessor, a kernel started early by
# PDL would crowd onto the multiprocessors that come free first, and take a fifth longer.
_RING_BYTES = 150 * KIB
_RING_SHAPES = ((16, 2), (16, 1), (8, 1), (4, 1))  # warps and the rows that each takes, best first
_GEMM_TILES = ((8, 128), (4, 64), (2, 32))  # warps and the most tokens, best first
_WGMMA_TOKENS = 128  # with half as many in a tile, the compiler makes each product wait for the last
_WGMMA_MOST_STAGES = 4
_MAX_BLOCKS_PER_SM = 4  # for the GEMM; more would only add partial sums
_VALUE_SLICE = 128
_POINTWISE_SLICE = 512


@dataclass(frozen=True)
class DeviceProperties:
    target: str  # as NVRTC names it
    multiprocessors: int
    shared_bytes: int  # the most that a block may ask for
    supports_pdl: bool  # programmatic dependent launch: a kernel starts before the previous one ends


@dataclass(frozen=True)
class Variant:
    """One build of the function `kernel` in kernels/<kernel>.cu."""

    kernel: str
    threads: int
    macros: tuple[tuple[str, int | str], ...] = ()
    shared_bytes: int = 0

    @property
    def build(self) -> Hashable:
        """What decides its machine code."""
        return self.kernel, self.macros


@dataclass(frozen=True)
class Tiling:
    """A matmul kernel, and the rows and tokens of its tile."""

    variant: Variant
    rows: int
    tokens: int


STRIDED_COPY = Variant("strided_copy", 256)
MOVE_CACHE_ROWS = Variant("move_cache_rows", 128)
READ_MEMORY = Variant("read_memory", 256)
PREPARE_F32 = Variant("prepare_operand", 1024, (("WARPS", 32), ("TO_F16", 0)))
PREPARE_F16 = Variant("prepare_operand", 1024, (("WARPS", 32), ("TO_F16", 1)))
PREPARE_SLABS = Variant("prepare_operand", 1024, (("WARPS", 32), ("TO_F16", 1), ("IN_SLABS", 1)))
SHORTLIST = Variant("shortlist", 512, (("WARPS", 16),))
# What prepares each GEMM's operand. The token count alone chooses between them, so an operand needs only one.
GEMM_OPERANDS = {"gemm_f16": PREPARE_F16, "gemm_wgmma": PREPARE_SLABS}


def divide_up(value: int, step: int) -> int:
    return -(-value // step)


def variant_of(kernel: str, warps: int, shared_bytes: int = 0, **macros: int | str) -> Variant:
    return Variant(kernel, warps * WARP, (("WARPS", warps), *macros.items()), shared_bytes)


@cache
def tiling_for(
    card: DeviceProperties, block_format: BlockFormat, columns: int, tokens: int, exact: bool
) -> Tiling:
    if not exact and block_format.name != "F32" and columns % UNIT == 0:
        if _takes_wgmma(card, tokens):
            return _wgmma_tiling(card, block_format, warps=8)
        if tokens > 1:
            return gemm_tiling(card, block_format, tokens, _GEMM_TILES)
        if block_format.block_weights > 1 and (tiling := gemv_tiling(card, block_format, columns)):
            return tiling
    return f32_tiling(block_format, columns, tokens)


@cache
def f32_tiling(block_format: BlockFormat, columns: int, tokens: int, **macros: int) -> Tiling:
    span = UNIT if block_format.block_weights > 1 else 1 if columns % 8 else 8
    warps, tile_tokens = 4, 1 if tokens == 1 else 8
    rows = 4 if tokens > 1 and span < UNIT else 1  # as many as fit the registers
    variant = variant_of(
        "matmul_f32", warps, FORMAT=block_format.name, SPAN=span, ROWS=rows, TOKENS=tile_tokens, **macros
    )
    return Tiling(variant, rows, tile_tokens)


def f32_blocks(tiling: Tiling, row_tiles: int) -> int:
    """In that kernel a tile is a warp's."""
    return divide_up(row_tiles, tiling.variant.threads // WARP)


def gemv_tiling(
    card: DeviceProperties, block_format: BlockFormat, columns: int, **macros: int
) -> Tiling | None:
    """None if the operand and the smallest ring do not fit in shared memory."""
    stage_columns = 2 * UNIT * WARP
    operand_bytes = divide_up(columns, stage_columns) * (8 * 16 * (WARP + 1) + 24 * WARP)  # QuantizedOperand
    static_bytes = _RESERVED_SHARED_BYTES + 4 * block_format.grid_entries
    ring_bytes = min(_RING_BYTES, card.shared_bytes - static_bytes - operand_bytes)
    for warps, rows in _RING_SHAPES:
        stage_bytes = warps * rows * (block_format.row_bytes(stage_columns) + 16)
        stages = ring_bytes // stage_bytes
        if stages >= 2:
            shared_bytes = stages * stage_bytes + operand_bytes
            variant = variant_of(
                "gemv_quantized",
                warps,
                shared_bytes,
                FORMAT=block_format.name,
                STAGES=stages,
                ROWS=rows,
                **macros,
            )
            return Tiling(variant, rows, 1)
    return None


def _chunk_columns(block_format: BlockFormat) -> int:
    return max(GEMM_K_STEP, block_format.block_weights)


@cache
def smaller_gemm_tiling(card: DeviceProperties, block_format: BlockFormat, tokens: int) -> Tiling:
    """For a launch with too few rows to fill the GPU, such as one streamed piece. It gives the same bits."""
    if _takes_wgmma(card, tokens):
        return _wgmma_tiling(card, block_format, warps=4)
    return gemm_tiling(card, block_format, tokens, _GEMM_TILES[1:])


def _takes_wgmma(card: DeviceProperties, tokens: int) -> bool:
    """Neither earlier nor later cards have Hopper's asynchronous tensor cores."""
    return card.target == "sm_90" and 2 * tokens > _WGMMA_TOKENS


def _weight_buffers_bytes(block_format: BlockFormat, warps: int) -> int:
    skew = 14 if block_format.block_weights > 1 and block_format.block_bytes % 16 else 0
    row_pitch = 16 * (divide_up(block_format.row_bytes(_chunk_columns(block_format)) + skew, 16) | 1)
    return 2 * warps * WARP * row_pitch


def _wgmma_tiling(card: DeviceProperties, block_format: BlockFormat, warps: int) -> Tiling:
    fixed_bytes = _weight_buffers_bytes(block_format, warps) + KIB  # the stages are aligned to that
    stage_bytes = _WGMMA_TOKENS * 2 * GEMM_K_STEP
    stages = min(_WGMMA_MOST_STAGES, (card.shared_bytes - KIB - fixed_bytes) // stage_bytes)
    macros: dict[str, int | str] = {"FORMAT": block_format.name, "TOKENS": _WGMMA_TOKENS, "STAGES": stages}
    variant = variant_of("gemm_wgmma", warps, fixed_bytes + stages * stage_bytes, **macros)
    return Tiling(variant, warps * WARP, _WGMMA_TOKENS)


def gemm_tiling(
    card: DeviceProperties,
    block_format: BlockFormat,
    tokens: int,
    tiles: Sequence[tuple[int, int]],
    **macros: int,
) -> Tiling:
    """The largest useful tile that fits: each weight is decoded once for a tile's tokens."""
    enough_tokens = max(8, 1 << (tokens - 1).bit_length())
    for warps, max_tokens in tiles:
        tile_tokens = min(max_tokens, enough_tokens)
        shared_bytes = _weight_buffers_bytes(block_format, warps) + 2 * tile_tokens * 2 * GEMM_K_STEP
        if shared_bytes <= card.shared_bytes - _RESERVED_SHARED_BYTES:
            break
    variant = variant_of(
        "gemm_f16", warps, shared_bytes, FORMAT=block_format.name, TOKENS=tile_tokens, **macros
    )
    return Tiling(variant, warps * WARP, tile_tokens)


def split_k(
    card: DeviceProperties,
    tiling: Tiling,
    block_format: BlockFormat,
    shape: tuple[int, int, int],
    partial_bytes: int,
) -> int:
    """How many blocks share a GEMM tile's columns, so that the whole matmul would fill the GPU.

    `shape` is that matmul's tokens, width and columns.
    """
    tokens, width, columns = shape
    token_tiles, row_tiles = divide_up(tokens, tiling.tokens), divide_up(width, tiling.rows)
    max_tiles = token_tiles * (row_tiles + MAX_PIECES)  # each piece may end in part of a tile
    if max_tiles > MAX_SPLIT_TILES:
        return 1
    blocks_per_sm = max(1, min(_MAX_BLOCKS_PER_SM, card.shared_bytes // (tiling.variant.shared_bytes + KIB)))
    useful = card.multiprocessors * blocks_per_sm // (token_tiles * row_tiles)
    fitting = partial_bytes // (max_tiles * 4 * tiling.rows * tiling.tokens)
    return max(1, min(16, useful, fitting, columns // _chunk_columns(block_format) // 2))


def _head_macros(config: AttentionConfig) -> dict[str, int]:
    return {
        "HEADS": config.heads,
        "KV_HEADS": config.kv_heads,
        "HEAD_SIZE": config.head_size,
        "WINDOW": config.window,
        "GATED": int(config.gated),
        "INDEX_BLOCK": config.indexer.block if config.indexer else 0,
        "QUANTIZED": int(config.quantized),
    }


def _rope_macros(config: AttentionConfig) -> dict[str, int]:
    return {"INTERLEAVED": int(config.rope_style == "interleaved"), "ROPE_PAIRS": len(config.inv_freq)}


def rope_for(config: AttentionConfig) -> Variant:
    return variant_of(
        "rope",
        4,
        VALUES_ARE_KEYS=int(config.values_are_keys),
        NORMALIZES_VALUES=int(config.normalizes_values),
        **_rope_macros(config),
        **_head_macros(config),
    )


def value_size(config: AttentionConfig) -> int:
    """The elements of a value that one block of flash attention sums."""
    return config.head_size if config.head_size % _VALUE_SLICE else _VALUE_SLICE


def partial_tile_bytes(config: AttentionConfig) -> int:
    """The size of a tile of `Partial` in flash_attention_f16.cu."""
    return QUERY_TILE * 4 * (value_size(config) + 4)


def attention_for(config: AttentionConfig, exact: bool) -> Variant:
    size = value_size(config)
    if exact or size % 8 or size > 256 or config.head_size > 512:
        return variant_of("attention_f32", 1, **_head_macros(config))
    warps = 4 if size <= 128 else 2
    shared_bytes = warps * partial_tile_bytes(config)
    return variant_of("flash_attention_f16", warps, shared_bytes, VALUE_SIZE=size, **_head_macros(config))


def indexer_for(config: AttentionConfig) -> tuple[Variant, Variant, Variant]:
    """The kernels that prepare the queries and keys, score the blocks, and choose among them."""
    indexer = config.indexer
    assert indexer
    sizes = {"HEADS": indexer.heads, "SIZE": indexer.size, "BLOCK": indexer.block, "TOP": indexer.top}
    return (
        variant_of("index_rope", divide_up(indexer.size, WARP), 0, **sizes, **_rope_macros(config)),
        variant_of("index_scores", 4, 0, **sizes),
        variant_of("index_choose", 16, 0, **sizes),
    )


def convolution_for(config: ConvolutionConfig) -> Variant:
    return variant_of("convolve", 8, TAPS=config.taps, DILATION=config.dilation)


def delta_rule_for(config: DeltaRuleConfig, tokens: int) -> Variant:
    heads = {"KEY_HEADS": config.key_heads, "VALUE_HEADS": config.value_heads, "SIZE": config.size}
    return variant_of("delta_rule", 8, 0, GROUPED_HEADS=int(config.grouped), CHUNKED=int(tokens > 1), **heads)


@cache
def pointwise_for(config: Pointwise) -> tuple[Variant, int]:
    """The kernel, and how many blocks share a group."""
    needs_sum = config.epsilon is not None or config.activation == Activation.SIGMOID_OF_ROOT_SUM
    size = config.size if needs_sum else _POINTWISE_SLICE
    variant = variant_of(
        "pointwise",
        min(WARP, divide_up(size, 2 * WARP)),
        SLICE=size,
        ACTIVATION=int(config.activation),
        NORMALIZES=int(config.epsilon is not None),
        SUMMED_GROUPS=config.groups if config.sums_groups else 1,
    )
    return variant, divide_up(config.size, size)
