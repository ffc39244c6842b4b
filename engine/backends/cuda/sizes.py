"""How much VRAM the CUDA back end takes. The planner reads this, so it needs neither CuPy nor a GPU."""

from typing import NamedTuple

from ntbench.common.sizes import MIB, round_up
from ntbench.engine.backends.base import Workload
from ntbench.engine.backends.device import SHORTLIST_CLASSES
from ntbench.engine.backends.mailbox import MAILBOX

CONTEXT_BYTES = 448 * MIB
"""An allowance for the CUDA context, the loaded kernels and the captured graphs."""

ALLOCATION_STEP = 2 * MIB
"""The driver hands out VRAM in pages of this size."""

ALIGNMENT = 256
GEMM_K_STEP = 128
"""The GEMM reads its F16 operand this many columns at a time."""

MAX_SPLIT_TILES = 1024
_MAX_PARTIAL_BYTES = 24 * MIB
_MOST_EXPERT_ROWS = 4096
INDEX_TOKENS = 256
"""The indexer scores this many tokens at a time."""


class Scratch(NamedTuple):
    """The parts of a back end's one working allocation: their sizes, or their addresses."""

    batch_info: int  # the positions and the mask, as `BatchInfo` in kernels/batch.cuh
    residual: int
    output: int  # of a matmul
    queries: int  # after RoPE
    operand_f32: int  # and at the end of a pass, the shortlists
    operand_f16: int  # each token is scaled into F16's range
    token_scales: int  # what undoes that scaling
    partials: int  # split-K and split-KV results of the blocks that share an output tile
    arrivals: int  # for each such tile, how many of its blocks have finished
    spares: int  # one after another
    index_scores: int
    index_chosen: int  # for each token, a bit for each block of rows
    # The rest but the last are for experts. A choice is one token's use of one expert.
    choices: (
        int  # each one's expert, its weight, its row when they are sorted by expert, and each row's expert
    )
    choice_tokens: int  # the token of each such row
    groups: int  # as `Group` in kernels/groups.cuh
    relay: int  # as `Relay` in kernels/mailbox.cuh
    expert_uses: int
    expert_operand: int
    expert_scales: int
    expert_gate_up: int
    expert_output: int
    vectors: int  # norms, biases and RoPE's inv_freq


def most_choices(workload: Workload) -> int:
    return workload.most_tokens * max((config.used for config in workload.experts), default=0)


def expert_rows(workload: Workload) -> int:
    """The most choices that are multiplied in one launch."""
    return min(most_choices(workload), _MOST_EXPERT_ROWS)


def spare_sizes(workload: Workload) -> list[int]:
    return [round_up(4 * workload.most_tokens * width, ALIGNMENT) for width in workload.spare_widths]


def scratch_sizes(workload: Workload) -> Scratch:
    batch, attentions = workload.most_tokens, set(workload.attentions)
    choices, rows = most_choices(workload), expert_rows(workload)
    width = max((config.width for config in workload.experts), default=0)
    hidden = max((config.hidden for config in workload.experts), default=0)
    blocks = max((one.indexer.blocks(workload.context) for one in attentions if one.indexer), default=0)
    shortlist_floats = 2 * min(SHORTLIST_CLASSES, workload.widest_output)
    vector_lengths = (*workload.vector_lengths, *(config.head_size for config in attentions))
    sizes = Scratch(
        batch_info=4 * (4 + 2 * batch + workload.batch * -(-workload.context // 32)),
        residual=4 * batch * workload.hidden,
        output=4 * workload.output_floats,
        queries=4 * batch * max((config.query_width for config in attentions), default=0),
        operand_f32=4 * max(batch * workload.widest_input, workload.batch * shortlist_floats),
        operand_f16=2 * batch * round_up(workload.widest_input, GEMM_K_STEP),
        token_scales=4 * batch,
        partials=min(_MAX_PARTIAL_BYTES, 2 * MIB + 64 * batch * workload.hidden),
        arrivals=4 * MAX_SPLIT_TILES,
        spares=sum(spare_sizes(workload)),
        index_scores=4 * min(batch, INDEX_TOKENS) * blocks,
        index_chosen=batch * blocks // 8,
        choices=4 * 4 * choices,
        choice_tokens=4 * choices,
        groups=32 * rows,
        relay=MAILBOX.itemsize if choices else 0,
        expert_uses=4 * max((config.count for config in workload.experts), default=0),
        expert_operand=4 * rows * round_up(max(hidden, width), GEMM_K_STEP),
        expert_scales=4 * rows,
        expert_gate_up=4 * rows * 2 * width,
        expert_output=4 * rows * hidden,
        vectors=sum(round_up(4 * length, ALIGNMENT) for length in vector_lengths),
    )
    return Scratch(*(round_up(size, ALIGNMENT) for size in sizes))


def working_bytes(workload: Workload) -> int:
    """All the VRAM that a back end holds, apart from the weights and the KV cache."""
    cache_waste = sum(map(_waste_bytes, workload.cache_sizes))
    return round_up(sum(scratch_sizes(workload)) + cache_waste, ALLOCATION_STEP) + ALLOCATION_STEP


def _waste_bytes(size_bytes: int) -> int:
    """What an allocation takes beyond its size. Small ones share a page."""
    sharers = max(1, ALLOCATION_STEP // round_up(size_bytes, 512))
    return round_up(size_bytes, ALLOCATION_STEP) // sharers - size_bytes
