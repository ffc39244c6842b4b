"""The computations that the kernel checks run. Each yields a back end's results beside float64's."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from ntbench.engine.backends.base import AttentionConfig, Batch, ExpertsConfig
from ntbench.engine.gguf.formats import FORMATS, BlockFormat
from ntbench.engine.selftest import reference
from ntbench.engine.selftest.reference import Array, causal, tree
from ntbench.engine.selftest.rig import Rig

Results = Iterator[tuple[Array, Array]]
Case = Callable[[Rig], Results]


class MatmulShape(NamedTuple):
    rows: int
    columns: int
    tokens: int
    exact: bool = False
    swiglu: bool = False  # whether the operand is a SwiGLU's output, and not a norm's


def copies(rig: Rig) -> Results:
    rig.start(hidden=1000, widest=1000, batch=5)
    hidden, bias = rig.normal(5, 1000), rig.normal(1000)
    x = rig.begin(hidden)
    yield rig.ops.download(x), hidden
    rig.ops.add_bias(x, rig.ops.vector(bias))
    yield rig.ops.download(x), hidden + bias


def norm_and_swiglu(rig: Rig) -> Results:
    rig.start(hidden=6000, widest=6000, batch=5, exact=True)
    hidden = rig.normal(5, 6000)
    x = rig.begin(hidden)
    yield rig.download_operand(rig.normed(x)), rig.expected_normed(hidden)
    yield rig.download_operand(rig.ops.swiglu(x)), reference.swiglu(hidden)


def matmuls(block_format: BlockFormat, shapes: Sequence[MatmulShape], rig: Rig) -> Results:
    for rows, columns, tokens, exact, swiglu in shapes:
        width = 2 * columns if swiglu else columns
        rig.start(hidden=width, widest=rows, batch=tokens, exact=exact)
        matrix, hidden = rig.matrix(block_format, rows, columns), rig.normal(tokens, width)
        x = rig.begin(hidden)
        out = rig.project(rig.ops.swiglu(x) if swiglu else rig.normed(x), matrix)
        operand = reference.swiglu(hidden) if swiglu else rig.expected_normed(hidden)
        yield rig.ops.download(out), matrix.times(operand)


def attention(config: AttentionConfig, exact: bool, rig: Rig) -> Results:
    """A prompt, single tokens and a tree, and then a token that follows one branch of that tree."""
    prompt, hidden, parents, branch = 130, 64, (-1, 0, 0, 1, 2, 2, 4), (0, 2, 4, 6)
    width, start = config.query_width + 2 * config.kv_width, prompt + 2
    context = start + len(parents)
    rig.start(hidden, width, prompt, attentions=(config,), context=context, exact=exact)
    projection, cache = rig.matrix(FORMATS["F32"], width, hidden), rig.ops.new_cache(config)
    bias, norms = rig.normal(width), 1 + rig.normal(2, config.head_size) / 4
    vectors = rig.ops.vector(bias), tuple(map(rig.ops.vector, norms))
    expected = reference.Attention(config, context, bias, norms)

    def attend(batch: Batch) -> tuple[Array, Array]:
        qkv = rig.project(rig.normed(rig.begin(rig.normal(len(batch.positions), hidden), batch)), projection)
        wanted = expected(rig.ops.download(qkv), batch)
        return rig.download_operand(rig.ops.attention(qkv, cache, *vectors)), wanted

    yield from map(
        attend, (causal(0, prompt), causal(prompt, 1), causal(prompt + 1, 1), tree(start, parents))
    )
    rows = [start + node for node in branch]
    rig.ops.move_cache_rows([cache], rows, start)
    expected.move_rows(rows, start)
    yield attend(causal(start + len(branch), 1))


def experts(config: ExpertsConfig, token_counts: Sequence[int], exact: bool, rig: Rig) -> Results:
    """Routing, and what the chosen experts add: resident, and then by address, as from a cache."""
    rig.start(config.hidden, config.count, max(token_counts), experts=(config,), exact=exact)
    router = rig.matrix(FORMATS["F32"], config.count, config.hidden)
    shapes = [(config.width, config.hidden)] * 2 + [(config.hidden, config.width)]
    stacks = [
        (rig.matrix(block_format, config.count * rows, columns), rows)
        for block_format, (rows, columns) in zip(config.formats, shapes, strict=True)
    ]
    first_slices = [stack.weights.address for stack, _ in stacks]

    def matrices_of(expert: int) -> list[Array]:
        return [stack.values(expert * rows, rows) for stack, rows in stacks]

    for tokens, resident in product(token_counts, (True, False)):
        hidden = rig.normal(tokens, config.hidden)
        x = rig.begin(hidden)
        logits = rig.project(operand := rig.normed(x), router)
        # From the back end's own logits, since a near tie may round either way.
        chosen, weights = reference.route(rig.ops.download(logits), config)
        rig.ops.route(operand, logits, config)
        if resident:
            rig.ops.add_resident_experts(x, first_slices)
        else:
            used = np.unique(rig.ops.chosen_experts())
            slices = np.array(first_slices) + np.outer(used, config.slice_bytes)
            rig.ops.add_experts(x, used, slices.astype(np.uint64))
        added = reference.mix_experts(rig.expected_normed(hidden), chosen, weights, matrices_of)
        yield rig.ops.download(x) - hidden, added


def replayed_feed_forward(rig: Rig) -> Results:
    """Kernels in a chain, with fused operands. A GPU captures the second pass, and replays the third."""
    hidden, inner = 2048, 5632
    rig.start(hidden, 2 * inner, batch=9)
    gate_up, down = rig.matrix(FORMATS["Q4_K"], 2 * inner, hidden), rig.matrix(FORMATS["Q6_K"], hidden, inner)

    def layers(x: Any) -> Any:
        for _ in range(2):
            rig.ops.matmul(rig.ops.swiglu(rig.project(rig.normed(x), gate_up)), [down.weights], x, add=True)
        return x

    for tokens in (1, 1, 1, 9, 9, 9):
        expected: Array = rig.normal(tokens, hidden)
        actual = rig.ops.download(rig.ops.replay("selftest", partial(layers, rig.begin(expected))))
        for _ in range(2):
            expected = expected + down.times(reference.swiglu(gate_up.times(rig.expected_normed(expected))))
        yield actual, expected
