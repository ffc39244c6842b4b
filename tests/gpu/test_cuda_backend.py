"""The back-end contract, and the cases in which the GPU divides its work differently."""

from dataclasses import replace
from threading import Timer

import numpy as np
import pytest

from ntbench.common.sizes import KIB
from ntbench.engine.backends.base import ROW_STEP
from ntbench.engine.gguf.formats import FORMATS
from ntbench.engine.selftest import reference
from ntbench.engine.selftest.reference import causal, relative_error, tree
from tests.engine.backends import blocks
from tests.engine.backends.contract import BackendContract, each_format
from tests.engine.backends.rig import Rig, attention_layer
from tests.gpu.targets import target_on

pytestmark = pytest.mark.gpu

# The target and the shared memory of older cards. Their PTX runs on any later one.
OLDER_CARDS = {"turing": ("compute_75", 64 * KIB), "ampere": ("compute_86", 99 * KIB)}
FAST_TOLERANCE = 2e-3  # F16 has 11 bits


@pytest.fixture
def target(device):
    with target_on(device) as made:
        yield made


def matmul_error(target, name, rows, columns, token_counts):
    rig = Rig(target, hidden=columns, outputs=rows)
    data = blocks.random_blocks(name, rows, columns)
    weights, values = rig.weights(name, data), blocks.values_of(name, data)
    inputs = [rig.hidden(tokens) for tokens in token_counts]
    return np.max([relative_error(rig.logits(x, weights), rig.expected_normed(x) @ values.T) for x in inputs])


class TestContract(BackendContract):
    attention_tolerance = FAST_TOLERANCE

    def tolerance(self, name, exact):
        return self.float_tolerance if exact or name == "F32" else FAST_TOLERANCE


@each_format
def test_rows_longer_than_the_ring_agree_with_gguf(target, name):
    columns = 20 * KIB + max(32, FORMATS[name].block_weights)
    assert matmul_error(target, name, 37, columns, (1, 5, 40)) < FAST_TOLERANCE


@pytest.mark.parametrize("name", ["F32", "F16", "BF16"])
def test_unquantized_rows_of_any_length(target, name):
    assert matmul_error(target, name, 50, 101, (1, 9)) < 1e-5


@pytest.mark.parametrize("card", OLDER_CARDS)
def test_the_code_for_an_older_card_agrees(device, card):
    from ntbench.engine.backends.cuda.device import open_device

    name, shared_bytes = OLDER_CARDS[card]
    if shared_bytes > device.card.shared_bytes:
        pytest.skip("this card is older still")
    older = replace(device.card, target=name, shared_bytes=shared_bytes, supports_pdl=False)
    with open_device(older) as opened, target_on(opened) as target:
        for format_name in ("Q4_K", "Q6_K", "Q8_0", "F16"):
            assert matmul_error(target, format_name, 70, 28672, (1, 70)) < FAST_TOLERANCE
        layer = attention_layer(target, head_size=128, context=400, batch=300)
        assert layer.error(causal(0, 300)) < FAST_TOLERANCE
        assert layer.error(causal(300, 1)) < FAST_TOLERANCE


@pytest.mark.parametrize("tokens", [1, 12, 150])
def test_streamed_pieces_give_the_bits_of_the_whole_tensor(target, tokens):
    """The whole tensor gets split-K and large tiles. A piece alone gets small tiles."""
    rig, step = Rig(target, hidden=2048, outputs=8197), 13 * ROW_STEP
    data, hidden = blocks.random_blocks("Q6_K", 8197, 2048), rig.hidden(tokens)
    pieces = [rig.weights("Q6_K", data[row : row + step], row) for row in range(0, len(data), step)]
    operand = rig.normed(rig.begin(hidden))
    out = rig.ops.new_output(operand, 8197)
    for piece in pieces:
        rig.ops.matmul(operand, [piece], out, add=False)
    streamed = rig.ops.download(out)
    np.testing.assert_array_equal(rig.logits(hidden, rig.weights("Q6_K", data)), streamed)
    np.testing.assert_array_equal(rig.logits(hidden, *pieces), streamed)


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "Q8_0", "F16"])
def test_large_tiles_agree_with_gguf(target, name):
    assert matmul_error(target, name, 9001, 1024, (1, 3, 30, 160)) < FAST_TOLERANCE


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("spread", [1e-4, 1, 1e3])
def test_activations_beyond_the_range_of_f16_survive(target, tokens, spread):
    rig = Rig(target)
    gate_up = rig.project(rig.normed(rig.begin(rig.hidden(tokens))), rig.dense(rig.normal(192, 64) * spread))
    data = blocks.random_blocks("Q8_0", 200, 96)
    expected = reference.swiglu(rig.ops.download(gate_up)) @ blocks.values_of("Q8_0", data).T
    x = rig.ops.new_output(rig.normed(rig.begin(rig.hidden(tokens))), 200)
    operand = rig.ops.swiglu(gate_up)
    rig.ops.matmul(operand, [rig.weights("Q8_0", data)], x, add=False)
    assert relative_error(rig.ops.download(x), expected) < FAST_TOLERANCE


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size"), [(16, 1, 64), (9, 3, 128), (2, 2, 256), (2, 1, 100)]
)
def test_attention_split_over_a_long_context(target, heads, kv_heads, head_size):
    layer = attention_layer(
        target, heads=heads, kv_heads=kv_heads, head_size=head_size, context=1200, batch=560
    )
    parents = [-1, *(int(layer.rig.random.integers(token)) for token in range(1, 70))]
    for batch in (causal(0, 560), causal(560, 1), causal(561, 560), causal(1121, 1), tree(1122, parents)):
        assert layer.error(batch) < FAST_TOLERANCE, batch.start


def test_a_bias_is_added_to_every_row(target):
    rig = Rig(target)
    hidden, bias = rig.hidden(5), rig.normal(64)
    x = rig.begin(hidden)
    rig.ops.add_bias(x, rig.ops.vector(bias))
    np.testing.assert_array_equal(rig.ops.download(x), hidden + bias)


def test_a_shortlist_keeps_a_nan_wherever_it_stands(target):
    rig = Rig(target, hidden=40_000, outputs=40_000)
    logits = rig.normal(3, 40_000)
    logits[range(3), (0, 20_001, 39_999)] = np.nan
    assert np.isnan(rig.ops.download(rig.ops.shortlist(rig.begin(logits)))).sum(axis=1).tolist() == [1, 1, 1]


def test_the_cpus_share_of_a_matmul_lands_in_its_columns(target):
    rig = Rig(target)
    hidden, share = rig.hidden(2), rig.normal(2, 24)
    x = rig.begin(hidden)
    assert relative_error(rig.ops.download_operand(rig.normed(x)), rig.expected_normed(hidden)) < 1e-5
    for columns, add in ((range(24), False), (range(40, 64), True)):
        rig.ops.download_operand(rig.normed(x))
        inbox = rig.ops.open_inbox(2, 64)
        inbox.values[:] = np.nan

        def fill(inbox=inbox, columns=columns):
            inbox.values[:, columns], inbox.filled[0] = share, 1

        Timer(0.05, fill).start()  # long after the copy has been queued
        rig.ops.receive(inbox, [columns[:10], columns[10:]], x, add)
    np.testing.assert_array_equal(
        rig.ops.download(x), np.hstack([share, hidden[:, 24:40], hidden[:, 40:] + share])
    )


def test_downloads_that_are_kept_never_change(device):
    with target_on(device) as target:
        rig = Rig(target, hidden=16384, batch=150)
        inputs = [rig.hidden(tokens) for tokens in (4, 40, 4, 150, 150)]
        rig.ops.download(rig.begin(inputs[0]))
        kept = [rig.ops.download(rig.begin(hidden))[1:] for hidden in inputs]
    for values, hidden in zip(kept, inputs, strict=True):
        np.testing.assert_array_equal(values, hidden[1:])


def test_passes_stay_right_when_old_graphs_are_dropped(target):
    from ntbench.engine.backends.cuda.launcher import MAX_GRAPHS

    rig = Rig(target)
    weights = rig.weights("Q8_0", blocks.random_blocks("Q8_0", 200, 64))
    for tokens in [*np.repeat(range(1, MAX_GRAPHS + 3), 2), 1, 1, 1]:
        hidden = rig.hidden(tokens)
        x = rig.begin(hidden)
        replayed = rig.ops.download(rig.ops.replay("key", lambda x=x: rig.project(rig.normed(x), weights)))
        np.testing.assert_array_equal(replayed, rig.logits(hidden, weights))
