import errno
import os
import shutil
import zlib
from dataclasses import replace

import gguf
import numpy as np
import pytest

from ntbench.common.errors import NtbenchError
from ntbench.engine.assembly import open_engine
from ntbench.engine.gguf.formats import FORMATS
from ntbench.engine.models import open_model
from ntbench.engine.models.registry import tensor_shapes
from ntbench.engine.settings import Settings
from ntbench.engine.synth import output
from ntbench.engine.synth.recipes import SHAPES, synthetic_bytes, write_synthetic
from tests.models import tiny_model
from tests.reference.running import our_logits

SEVERAL_CHUNKS = {"quant": "q4_k_m", "layers": 2, "hidden": 1024, "feed_forward": 6144}


def matrices(path):
    tensors = (tensor for tensor in gguf.GGUFReader(path).tensors if len(tensor.shape) == 2)
    return {tensor.name: gguf.quants.dequantize(tensor.data, tensor.tensor_type) for tensor in tensors}


def greedy_tokens(path, count=24):
    with open_engine(open_model(path), Settings(backend="cpu", context=64, threads=1)) as engine:
        tokens = [1, 2, 3]
        for _ in range(count):
            logits = engine.sequence.prefill(tokens)
            tokens.append(int(logits.argmax()))
    return tokens[3:]


@pytest.mark.parametrize(
    ("size", "parameters"), [("1b", 1_235_814_400), ("8b", 8_030_261_248), ("70b", 70_553_706_496)]
)
def test_the_presets_have_the_parameters_of_llama_3(size, parameters):
    tensors = tensor_shapes(replace(SHAPES[size], rope_factors=()))
    assert sum(rows * columns for rows, columns, _ in tensors.values()) == parameters


def test_the_70b_has_the_size_of_a_real_q4_k_m():
    assert synthetic_bytes("70b", "Q4_K_M") == pytest.approx(42.52e9, abs=0.01e9)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_weights_of_every_type_are_centred_and_keep_the_size_of_their_input(tmp_path, name):
    weights = matrices(tiny_model(tmp_path / "model.gguf", name, layers=1))["blk.0.ffn_up.weight"]
    assert weights.std() == pytest.approx(256**-0.5, rel=0.15)
    assert abs(weights.mean()) < 0.02 * weights.std()


@pytest.mark.slow
def test_blocks_across_the_ends_of_chunks_are_tame_too(tmp_path):
    path = tiny_model(tmp_path / "model.gguf", **SEVERAL_CHUNKS)
    assert path.stat().st_size > 2 * output.CHUNK_BYTES
    for name, weights in matrices(path).items():
        assert np.abs(weights).max() < 12 * weights.std(), name


def test_the_file_is_fully_written_and_neither_compresses_nor_repeats(tmp_path):
    path = tiny_model(tmp_path / "model.gguf", **SEVERAL_CHUNKS)
    content = path.read_bytes()
    pages = [content[start : start + 4096] for start in range(0, len(content), 4096)]
    assert len(set(pages)) == len(pages)
    assert len(zlib.compress(content[-(2**21) :], 1)) > 0.98 * 2**21
    assert path.stat().st_blocks * 512 > 0.98 * len(content)


def test_the_seed_alone_decides_the_bytes_with_or_without_direct_io(tmp_path, monkeypatch):
    direct = tiny_model(tmp_path / "direct.gguf", **SEVERAL_CHUNKS).read_bytes()

    def refuse_direct_io(descriptor, command, flags=0):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return 0

    monkeypatch.setattr(output.fcntl, "fcntl", refuse_direct_io)
    assert tiny_model(tmp_path / "cached.gguf", **SEVERAL_CHUNKS).read_bytes() == direct
    assert tiny_model(tmp_path / "other.gguf", **SEVERAL_CHUNKS, seed=1).read_bytes() != direct


@pytest.mark.parametrize("options", [{}, {"tied": True}, {"architecture": "qwen2"}, {"layers": 80}])
def test_greedy_tokens_vary(tmp_path, options):
    assert len(set(greedy_tokens(tiny_model(tmp_path / "model.gguf", **options)))) >= 12


def test_logits_keep_their_size_through_80_layers(tmp_path):
    logits = our_logits(tiny_model(tmp_path / "model.gguf", "q4_k_m", layers=80), list(range(16)))
    assert 1.5 < logits.std() < 6


@pytest.mark.slow
def test_wrong_bytes_in_any_matrix_show_as_wrong_tokens(tmp_path):
    model = open_model(tiny_model(tmp_path / "model.gguf"))
    content, expected = model.paths[0].read_bytes(), greedy_tokens(model.paths[0])
    wrong = tiny_model(tmp_path / "wrong.gguf", seed=1).read_bytes()
    for tensor in model.reading_order(model.sublayers):
        start, end = tensor.offset, tensor.offset + tensor.size_bytes // 8
        model.paths[0].write_bytes(content[:start] + wrong[start:end] + content[end:])
        assert greedy_tokens(model.paths[0]) != expected, tensor.name


def test_checks_the_free_space_before_it_writes(tmp_path, monkeypatch):
    nearly_full = shutil.disk_usage(tmp_path)._replace(free=2**30)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: nearly_full)
    with pytest.raises(NtbenchError, match=r"needs 39\.6 GiB, and .* has 1 GiB free"):
        write_synthetic(tmp_path / "new" / "model.gguf", "70b", "Q4_K_M")
    assert not list(tmp_path.iterdir())


def test_a_disk_that_fills_up_leaves_the_earlier_file(tmp_path, monkeypatch):
    earlier = tiny_model(tmp_path / "model.gguf").read_bytes()

    def fill_up(descriptor, data, offset, real=os.pwrite):
        if offset:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", fill_up)
    with pytest.raises(NtbenchError, match="No space left"):
        tiny_model(tmp_path / "model.gguf", **SEVERAL_CHUNKS)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [earlier]
