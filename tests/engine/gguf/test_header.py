import os
import struct

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ntbench.engine.gguf import header
from ntbench.engine.gguf.formats import FILE_TYPES, FORMATS
from ntbench.engine.gguf.header import read_header
from tests.engine.gguf.files import METADATA, ODD_VALUES, changed_model, refusal, use_or_refuse


def start(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def key(layout, *values):
    return start(keys=1) + struct.pack("<Q", 1) + b"k" + struct.pack("<" + layout, *values)


def test_our_tables_of_types_agree_with_gguf():
    for name, ours in FORMATS.items():
        assert gguf.GGMLQuantizationType[name] == ours.ggml_id
        assert gguf.GGML_QUANT_SIZES[ours.ggml_id] == (ours.block_weights, ours.block_bytes)
    for name, number in FILE_TYPES.items():
        assert gguf.LlamaFileType(number).name.partition("_")[2] == name


def test_reads_what_gguf_writes(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_custom_alignment(256)
    numbers = {"uint8": 200, "int8": -3, "uint16": 60000, "int16": -300, "uint32": 2**31, "int32": -5}
    numbers |= {"uint64": 2**63, "int64": -(2**40), "float32": 0.5, "float64": 0.1, "bool": True}
    for kind, value in numbers.items():
        getattr(writer, f"add_{kind}")(kind, value)
    writer.add_array("texts", ["é", "", "日本"])
    writer.add_array("floats", [1.5, -2.0])
    matrix = np.arange(15, dtype=np.float32).reshape(3, 5)
    writer.add_tensor("first", matrix[0])
    writer.add_tensor("second", matrix)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    read = read_header(tmp_path / "model.gguf")
    assert {kind: read.metadata[kind] for kind in numbers} == numbers
    assert read.metadata["texts"] == ["é", "", "日本"]
    assert read.metadata["floats"].tolist() == [1.5, -2.0]
    _, second = read.tensors(0)
    assert (second.rows, second.columns) == (3, 5)
    assert read.path.read_bytes()[second.offset :][: second.size_bytes] == matrix.tobytes()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"hello", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>", "web page"),
        (struct.pack("<Q", 99) + b'{"__metadata__"', "ntbench import"),
        (b"tjgg\3\0\0\0", "GGML"),
        (b"GGUF\3", "truncated"),
        (start(version=1), "version 1"),
        (start(version=4), "version 4"),
        (start(version=3 << 24), "big-endian"),
        (start(tensors=2**60), "tensors, and the limit is 16,384"),
        (start(keys=2**60), "keys, and the limit is 8,192"),
        (start(keys=1) + struct.pack("<Q", 2**40), "bytes in a name"),
        (start(tensors=1) + struct.pack("<QI", 0, 5), "dimensions"),
        (key("I", 13), "unknown value type 13"),
        (key("IQ", header.STRING, 2**40), "bytes in a string"),
        (key("IIQ", header.ARRAY, header.STRING, 2**40), "strings, and the limit"),
        (key("IIQ", header.ARRAY, 4, 2**62), "bytes of header, and the limit is 33,554,432"),
        (key("IIQ", header.ARRAY, header.ARRAY, 1), "nested arrays"),
        (start(keys=2) + 2 * key("IB", 0, 0)[len(start()) :], "'k' appears twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_says_what_is_wrong_with_a_header(tmp_path, content, words):
    (tmp_path / "model.gguf").write_bytes(content)
    assert words in refusal(tmp_path / "model.gguf")


def test_refuses_what_is_not_a_readable_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "dangling").symlink_to("gone")
    (tmp_path / "loop").symlink_to("loop")
    assert "No such file" in refusal(tmp_path / "absent.gguf")
    assert "not a regular file" in refusal(tmp_path / "pipe")
    assert "link to gone" in refusal(tmp_path / "dangling")
    assert "symbolic links" in refusal(tmp_path / "loop")
    assert "too long" in refusal(tmp_path / ("x" * 300))


def test_refuses_a_file_cut_at_any_place(tmp_path):
    path = changed_model(tmp_path)
    whole = read_header(path)
    for size in (whole.file_bytes - 1, *range(whole.header_bytes + 64, 3, -23)):
        os.truncate(path, size)
        assert "truncated" in refusal(path)


@pytest.mark.parametrize(
    ("offset", "words"), [(0, "overlap"), (2**20 + 4, "not aligned"), (2**63, "truncated")]
)
def test_refuses_a_misplaced_tensor(tmp_path, offset, words):
    path = changed_model(tmp_path)
    content = bytearray(path.read_bytes())
    struct.pack_into("<Q", content, read_header(path).header_bytes - 8, offset)
    path.write_bytes(content)
    assert words in refusal(path)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    path = changed_model(tmp_path_factory.mktemp("damage"))
    return path, path.read_bytes(), read_header(path).header_bytes


EDGES = [struct.pack("<I", n) for n in (0, 1, 8, 9, 2**31, 2**32 - 1)] + [b"\xff" * 8]


@pytest.mark.slow
@settings(max_examples=400)
@given(st.data())
def test_damaged_bytes_give_a_model_or_a_message(sound, data):
    path, content, header_bytes = sound
    damaged = bytearray(content)
    for _ in range(data.draw(st.integers(1, 3))):
        place = data.draw(st.integers(0, header_bytes))
        patch = data.draw(st.sampled_from(EDGES) | st.binary(min_size=1, max_size=8))
        damaged[place : place + data.draw(st.sampled_from([len(patch)] * 5 + [0]))] = patch
    path.write_bytes(damaged)
    use_or_refuse(path)


OPTIONAL_KEYS = [
    *(f"general.{name}" for name in ("name", "type", "alignment", "file_type")),
    *(
        f"llama.rope.{name}"
        for name in ("scaling.type", "scaling.factor", "scaling.attn_factor", "scale_linear")
    ),
    *(f"llama.{name}" for name in ("expert_count", "attention.causal", "attention.sliding_window")),
    *(
        f"tokenizer.ggml.{name}"
        for name in ("scores", "eot_token_id", "unknown_token_id", "add_space_prefix")
    ),
    "split.count",
    "ntbench.synthetic",
]


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("tokenizer", ["gpt2", "llama"])
def test_any_value_under_any_key_gives_a_model_or_a_message(tmp_path, tokenizer):
    for name in (*METADATA, *OPTIONAL_KEYS):
        if tokenizer == "gpt2" or name.startswith("tokenizer"):
            for value in ODD_VALUES:
                use_or_refuse(changed_model(tmp_path, {"tokenizer.ggml.model": tokenizer, name: value}))
