"""The computations that the kernel checks run. Each yields a back end's results beside float64's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from ntbench.engine.backends.base import AttentionConfig, Batch, ExpertsConfig, ExpertVectors
from ntbench.engine.backends.device import SHORTLIST_CLASSES, DeviceBackend
from ntbench.engine.backends.pointwise import Activation
from ntbench.engine.gguf.formats import FORMATS, BlockFormat
from ntbench.engine.selftest import reference
from ntbench.engine.selftest.reference import Array, causal, tree
from ntbench.engine.selftest.rig import RandomMatrix, Rig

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


def shortlists(rig: Rig) -> Results:
    for vocabulary in (301, 50_257):
        rig.start(hidden=vocabulary, widest=vocabulary, batch=3)
        logits = (4 * rig.normal(3, vocabulary)).round()  # with many ties
        assert isinstance(rig.ops, DeviceBackend)
        actual = rig.ops.download(rig.ops.shortlist(rig.begin(logits)))
        wrong = actual != reference.shortlist(logits, SHORTLIST_CLASSES)
        yield 1.0 + wrong, np.ones(wrong.shape)  # a token that is off by one is no small error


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
    """A prompt, single tokens and a tree, and then a token that follows one branch of that tree.

    With a window the prompt goes round the ring, and a second layer shares the cache. An indexer has no tree.
    """
    indexer, chunk, hidden, parents, branch = config.indexer, 130, 64, (-1, 0, 0, 1, 2, 2, 4), (0, 2, 4, 6)
    prompt = chunk * (6 if config.window else 2 if indexer else 1)
    width = config.first_index_query + ((indexer.heads + 1) * indexer.size if indexer else 0)
    start, context = prompt + 2, prompt + 2 + len(parents)
    rig.start(hidden, width, chunk, attentions=(config,), context=context, exact=exact)
    projection, cache = rig.matrix(FORMATS["F32"], width, hidden), rig.ops.new_cache(config)
    bias, sinks = (
        None if config.gated else rig.normal(width),
        rig.normal(config.heads) if config.window else None,
    )
    # Scores of a few units, whatever their scale.
    gain = np.float32((config.head_size**-0.5 / config.score_scale) ** 0.5)
    norms = [
        *gain * (1 + rig.normal(2, config.head_size) / 4),
        *(1 + rig.normal(2, indexer.size) / 4 if indexer else ()),
    ]
    own_bias, own_sinks = (None if values is None else rig.ops.vector(values) for values in (bias, sinks))
    own_norms, expected = (
        tuple(map(rig.ops.vector, norms)),
        reference.Attention(config, context, bias, norms, sinks),
    )

    def attend(batch: Batch, matrix: RandomMatrix = projection) -> tuple[Array, Array]:
        qkv = rig.project(rig.normed(rig.begin(rig.normal(len(batch.positions), hidden), batch)), matrix)
        wanted = expected(rig.ops.download(qkv), batch)
        return rig.download_operand(rig.ops.attention(qkv, cache, own_bias, own_norms, own_sinks)), wanted

    passes = [
        *(causal(first, chunk) for first in range(0, prompt, chunk)),
        causal(prompt, 1),
        causal(prompt + 1, 1),
    ]
    for index, batch in enumerate([*passes, causal(start, 7)] if indexer else passes):
        yield attend(replace(batch, read_slot=(index - 1) % 2, write_slot=index % 2))
    if indexer:
        return
    yield attend(tree(start, parents))
    rows = [start + node for node in branch]
    rig.ops.move_cache_rows([cache], rows, start)
    expected.move_rows(rows, start)
    yield attend(last := causal(start + len(branch), 1))
    if config.window:
        own_bias = expected.bias = None
        yield attend(last, rig.matrix(FORMATS["F32"], config.first_key, hidden))


def experts(config: ExpertsConfig, token_counts: Sequence[int], exact: bool, rig: Rig) -> Results:
    """Routing, and what the chosen experts add: resident, and then by address, as from a cache.

    Experts that are more than a softmax over plain SwiGLUs also get every one of the `ExpertVectors`.
    """
    count, sizes = config.count, (config.width, config.width, config.hidden)
    rig.start(
        config.hidden,
        count + 1,
        max(token_counts),
        longest_vector=count * sum(sizes),
        experts=(config,),
        exact=exact,
    )
    router = rig.matrix(FORMATS["F32"], count + 1, config.hidden)
    stacks = [
        (rig.matrix(block_format, count * rows, columns), rows)
        for block_format, rows, columns in zip(
            config.formats, sizes, (config.hidden, config.hidden, config.width), strict=True
        )
    ]
    first_slices = [stack.weights.address for stack, _ in stacks]
    bias, scales, biases, vectors = None, None, [], ExpertVectors()
    if config.sigmoid or config.activation != Activation.SILU:
        values: list[Array] = [
            rig.normal(count) / 4,
            rig.normal(count),
            *(4 * rig.normal(count, size) for size in sizes),
        ]
        bias, scales, *biases = values
        vectors = ExpertVectors(*map(rig.ops.vector, [*values[:2], np.concatenate(biases, axis=None)]))

    def matrices_of(expert: int) -> list[Array]:
        return [stack.values(expert * rows, rows) for stack, rows in stacks]

    for tokens, resident in product(token_counts, (True, False)):
        hidden = rig.normal(tokens, config.hidden)
        x = rig.begin(hidden)
        logits = rig.project(operand := rig.normed(x), router)
        # From the back end's own logits, since a near tie may round either way.
        chosen, weights = reference.route(rig.ops.download(logits), config, bias, scales)
        rig.ops.route(operand, logits, config, vectors)
        if resident:
            rig.ops.add_resident_experts(x, first_slices)
        else:
            used = np.unique(rig.ops.chosen_experts())
            slices = np.array(first_slices) + np.outer(used, config.slice_bytes)
            rig.ops.add_experts(x, used, slices.astype(np.uint64))
        normed = rig.expected_normed(hidden)
        yield (
            rig.ops.download(x) - hidden,
            reference.mix_experts(normed, chosen, weights, matrices_of, config.activation, biases),
        )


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
