"""Flipped bits and damaged manifests: each is found, or does no harm."""

import hashlib
import json
import os
import re
import struct
import time
import zlib
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ntbench.common.errors import InputError, MismatchError, NtbenchError
from ntbench.common.progress import silent
from ntbench.common.sizes import MIB
from ntbench.common.staged_drive import MAGIC
from ntbench.engine.staging.catalog import staged_models
from ntbench.engine.staging.search import Survey, check_fresh
from ntbench.engine.staging.verifier import damaged_spares, damaged_tensors
from ntbench.engine.staging.volume import MANIFEST_OFFSETS, read_volume
from ntbench.engine.staging.writer import stage_model
from tests.engine.staging.images import Images, flip_bit, models_on


@pytest.fixture(scope="module")
def device(tmp_path_factory, model):
    with Images(tmp_path_factory.mktemp("images")) as images:
        device = images.new()
        stage_model(model, [device], [device])
        yield device


@contextmanager
def overwritten(device, offsets, content):
    earlier = {offset: os.pread(device.descriptor, len(content), offset) for offset in offsets}
    try:
        for offset in offsets:
            os.pwrite(device.descriptor, content, offset)
        yield
    finally:
        for offset, saved in earlier.items():
            os.pwrite(device.descriptor, saved, offset)


@contextmanager
def flipped(device, offset, bit):
    flip_bit(device.name, offset, bit)
    try:
        yield
    finally:
        flip_bit(device.name, offset, bit)


def sealed(text):
    """A manifest whose checksum is right, whatever it says."""
    return hashlib.sha256(text).digest() + struct.pack("<I", len(text)) + text


def peak_bytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def use_as_every_command_does(device, model):
    """Any error is ours, and comes soon and cheaply."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    began_s, began_bytes = time.process_time(), peak_bytes()
    with suppress(NtbenchError):
        volume = read_volume(device)
        for staged in staged_models([volume]):
            assert staged.staging.title.isprintable()
            if staged.complete:
                damaged_tensors(staged, silent)
        check_fresh(model, Survey([volume]).find(model, "drive", "").staging)
    assert peak_bytes() - began_bytes < 400e6
    assert time.process_time() - began_s < 5


@settings(max_examples=30)
@given(data=st.data(), bit=st.integers(0, 7))
def test_a_flipped_bit_in_a_tensor_or_its_padding_is_found_and_named(device, data, bit):
    [staged] = models_on(device)
    tensor, position = data.draw(st.sampled_from(staged.staging.positions()))
    offset = staged.parts[0].start + position + data.draw(st.integers(0, tensor.padded_bytes - 1))
    with flipped(device, offset, bit):
        assert damaged_tensors(staged, silent) == [tensor.name]


@given(copy=st.sampled_from(MANIFEST_OFFSETS), where=st.floats(0, 1, exclude_max=True), bit=st.integers(0, 7))
def test_a_flipped_bit_in_one_manifest_is_found_and_loses_nothing(device, copy, where, bit):
    manifest = read_volume(device).manifest
    with flipped(device, copy + int(where * len(manifest.encode().rstrip(b"\0"))), bit):
        volume = read_volume(device)
        assert volume.manifest == manifest
        assert damaged_spares(volume) == ["one copy of the manifest"]


@given(
    offset=st.integers(512, 512 + 91) | st.integers(1024, 1024 + 16383) | st.integers(MIB, MIB + 4095),
    bit=st.integers(0, 7),
)
def test_a_flipped_bit_in_the_partition_table_or_the_label_is_refused(device, offset, bit):
    with flipped(device, offset, bit), pytest.raises(MismatchError, match="damaged"):
        read_volume(device)


def test_a_flipped_bit_in_the_backup_table_is_found(device):
    with flipped(device, device.size_bytes - 500, 0):
        assert damaged_spares(read_volume(device)) == ["the backup partition table"]


def test_a_newer_layout_is_refused_as_such(device):
    label = MAGIC + struct.pack("<I", 2)
    with (
        overwritten(device, [MIB], label + struct.pack("<I", zlib.crc32(label))),
        pytest.raises(InputError, match="version 2 of the staged layout"),
    ):
        read_volume(device)


@given(noise=st.binary(min_size=40, max_size=400), seal=st.booleans())
def test_two_manifests_of_noise_are_refused(device, noise, seal):
    with (
        overwritten(device, MANIFEST_OFFSETS, sealed(noise) if seal else noise),
        pytest.raises(MismatchError, match="both copies"),
    ):
        read_volume(device)


def places_in(node):
    keys = node if isinstance(node, dict) else range(min(len(node), 2)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from places_in(node[key])


ODD_NUMBERS = (-4096, 0, 1, 4096, 10 * MIB, 2**31, 2**40, 2**62, 2**63 - 1, 2**64, 0.5, float("inf"))
ODD_VALUES = (None, True, "", "\x1b[2J", "../" * 9, "a" * 5000, "ab", [], {}, [4096] * 300, [4096, 2**62])


@settings(max_examples=150)
@given(data=st.data())
def test_a_manifest_with_a_true_checksum_and_false_content_does_no_harm(device, model, data):
    document = json.loads(read_volume(device).manifest.model_dump_json())
    for _ in range(data.draw(st.integers(1, 2))):
        node, key = data.draw(st.sampled_from(list(places_in(document))))
        change = data.draw(st.sampled_from(["number", "number", "value", "delete", "repeat"]))
        if change == "delete":
            del node[key]
        elif change == "repeat" and isinstance(node, list):
            node.append(node[key])
        else:
            odd = data.draw(st.sampled_from(ODD_NUMBERS if change == "number" else ODD_VALUES))
            node[key] = json.loads(json.dumps(odd))
    with overwritten(device, MANIFEST_OFFSETS, sealed(json.dumps(document).encode())):
        use_as_every_command_does(device, model)


@pytest.mark.parametrize(
    "text",
    [b"[" * 4_000_000, b'{"generation":1,"parts":[' + b"{}," * 1_300_000 + b"{}]}", b"1" * 4_000_000],
    ids=["nesting", "a million faults", "a long number"],
)
def test_a_manifest_that_is_costly_to_parse_is_refused_quickly(device, model, text):
    with overwritten(device, MANIFEST_OFFSETS, sealed(text)):
        use_as_every_command_does(device, model)
        with pytest.raises(MismatchError, match="both copies"):
            read_volume(device)
