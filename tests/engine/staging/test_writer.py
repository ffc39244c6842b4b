import json
import os
import shutil
import subprocess
from contextlib import suppress
from itertools import count
from pathlib import Path

import gguf
import pytest

from ntbench.common.errors import InputError, MismatchError, RefusedError
from ntbench.common.progress import silent
from ntbench.common.sizes import MIB
from ntbench.common.staged_drive import PARTITION_TYPE
from ntbench.engine.models import open_model
from ntbench.engine.staging import tensors
from ntbench.engine.staging.block_device import BlockDevice
from ntbench.engine.staging.verifier import damaged_spares, damaged_tensors
from ntbench.engine.staging.volume import DATA_START, MANIFEST_OFFSETS, read_volume
from ntbench.engine.staging.writer import remove_model, stage_model
from tests import needs
from tests.engine.staging.images import Image, flip_bit, models_on
from tests.models import tiny_model


def output_of(program, *arguments):
    return subprocess.run([needs.program(program), *arguments], capture_output=True, text=True, check=True)


def whole_models(*devices):
    """The fingerprints of the complete models, each of which must read back."""
    complete = [staged for staged in models_on(*devices) if staged.complete]
    assert not any(damaged_tensors(staged, silent) for staged in complete)
    return {staged.staging.fingerprint for staged in complete}


def test_tensors_lie_on_pages_in_reading_order(images, model):
    device = images.new()
    stage_model(model, [device], [device])
    image, file, position = Path(device.name).read_bytes(), model.paths[0].read_bytes(), DATA_START
    for tensor in model.reading_order(model.sublayers):
        assert image[position : position + tensor.size_bytes] == file[tensor.offset :][: tensor.size_bytes]
        position += -(-tensor.size_bytes // 4096) * 4096


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
def test_every_tensor_of_the_file_is_staged(tmp_path, architecture):
    path = tmp_path / "model.gguf"
    tiny_model(path, architecture=architecture, output_bias=architecture != "qwen2")
    staged = sorted(tensor.name for tensor in tensors.staging_order(open_model(path)))
    assert staged == sorted(tensor.name for tensor in gguf.GGUFReader(path).tensors)


def test_a_tensor_longer_than_a_chunk_is_staged_whole(images, model, bandwidths, monkeypatch):
    monkeypatch.setattr(tensors, "CHUNK_BYTES", 8192)
    devices = [images.new("a"), images.new("b")]
    stage_model(model, devices, devices)
    assert whole_models(*devices) == {model.fingerprint}


@pytest.mark.parametrize("size_bytes", [32 * MIB, 32 * MIB + 7 * 512, 3 * 2**40])
def test_partitioning_tools_see_one_sound_partition_of_our_type(images, model, size_bytes):
    device = images.new(size_bytes=size_bytes)
    stage_model(model, [device], [device])
    listing = output_of("sfdisk", "--json", device.name)
    [partition] = json.loads(listing.stdout)["partitiontable"]["partitions"]
    assert (partition["type"], partition["name"]) == (str(PARTITION_TYPE).upper(), "ntbench")
    assert (partition["start"], partition["size"]) == (2048, (size_bytes // MIB - 2) * 2048)
    assert not listing.stderr
    verdict = output_of("sgdisk", "--verify", device.name)
    assert "No problems found" in verdict.stdout
    assert not verdict.stderr


def test_partitioning_tools_read_a_table_of_4096_byte_blocks(images, model):
    device = images.new(block_bytes=4096)
    stage_model(model, [device], [device])
    listing = output_of(
        "fdisk", "--sector-size", "4096", "--list", "--output", "Start,Type-UUID", device.name
    )
    assert listing.stdout.split()[-2:] == ["256", str(PARTITION_TYPE).upper()]
    assert not listing.stderr


def test_a_drive_repartitioned_by_another_tool_is_not_trusted(images, model):
    device = images.new()
    stage_model(model, [device], [device])
    script = "label: gpt\nstart=2048, type=linux\n"
    subprocess.run(
        [needs.program("sfdisk"), "-q", "--no-tell-kernel", device.name], input=script, text=True, check=True
    )
    with pytest.raises(MismatchError, match="partition table has been changed"):
        read_volume(device)


def test_a_drive_holds_several_models_and_reuses_the_room_of_one_removed(images, model, other_model):
    device = images.new()
    stage_model(model, [device], [device])
    stage_model(other_model, [device], [])
    assert whole_models(device) == {model.fingerprint, other_model.fingerprint}
    remove_model([read_volume(device)], model.fingerprint)
    assert whole_models(device) == {other_model.fingerprint}
    assert stage_model(model, [device], []).parts[0].start == DATA_START
    assert whole_models(device) == {model.fingerprint, other_model.fingerprint}


def test_staging_again_replaces_the_earlier_copy(images, model):
    device = images.new()
    first = stage_model(model, [device], [device])
    flip_bit(device.name, first.parts[0].start)
    second = stage_model(model, [device], [])
    assert [staged.staging.id for staged in models_on(device)] == [second.staging.id]
    assert whole_models(device) == {model.fingerprint}


def test_drives_are_filled_in_proportion_to_their_bandwidths(images, model, bandwidths):
    devices = [images.new("fast"), images.new("slow", block_bytes=4096)]
    fast, slow = (part.end - part.start for part in stage_model(model, devices, devices).parts)
    assert fast / slow == pytest.approx(3, rel=0.15)
    assert whole_models(*reversed(devices)) == {model.fingerprint}
    assert whole_models(devices[0]) == set()


@pytest.mark.parametrize("size_bytes", [0, MIB, DATA_START + MIB])
def test_a_drive_that_is_too_small_is_refused_before_it_is_erased(images, model, size_bytes):
    device = images.new(size_bytes=size_bytes)
    with pytest.raises(InputError, match="with room for"):
        stage_model(model, [device], [device])
    assert Path(device.name).read_bytes() == bytes(size_bytes)


def test_a_foreign_drive_is_not_written_and_neither_is_its_companion(images, model):
    blank, foreign = images.new("blank"), images.new("foreign")
    with pytest.raises(RefusedError, match="not a staged drive"):
        stage_model(model, [blank, foreign], [blank])
    assert Path(blank.name).read_bytes() == Path(foreign.name).read_bytes() == bytes(32 * MIB)


def test_a_write_that_the_drive_spoils_is_caught_before_the_commit(images, model):
    device = images.new()

    def spoil(task, done, total):
        if task.startswith("Writing") and done == total:
            flip_bit(device.name, DATA_START + 5)

    with pytest.raises(MismatchError, match=r"blk\.0\.attn_q\.weight did not read back"):
        stage_model(model, [device], [device], spoil)
    assert models_on(device) == []


def test_a_file_that_changes_while_it_is_staged_is_not_committed(images, model, tmp_path):
    device = images.new()
    copy = open_model(Path(shutil.copy(model.paths[0], tmp_path)))
    with pytest.raises(InputError, match="changed meanwhile"):
        stage_model(copy, [device], [device], lambda *_: os.utime(copy.paths[0], (0, 0)))
    assert models_on(device) == []


def test_a_power_cut_cannot_reorder_the_tensors_and_the_copies_of_the_manifest(images, model, monkeypatch):
    device = images.new()
    stage_model(model, [device], [device])
    steps = []

    def write(device, offset, pages):
        steps.append("manifest" if offset in MANIFEST_OFFSETS else "tensor")
        BlockDevice.write_from(device, offset, pages)

    monkeypatch.setattr(Image, "write_from", write)
    monkeypatch.setattr(Image, "flush", lambda device: steps.append("flush"))
    stage_model(model, [device], [])
    assert steps[steps.count("tensor") :] == ["flush", *["manifest", "flush"] * 4]


class Killed(BaseException):
    pass


def killed_at_write(number, patch, *, torn):
    """Lets that many writes of metadata, or first writes of tensors, through. Nothing is written after."""
    write_from, allowed = BlockDevice.write_from, number

    def write(device, offset, pages):
        nonlocal allowed
        counts = offset < DATA_START or offset >= device.size_bytes - MIB or offset % (256 * 1024) == 0
        allowed -= counts
        if allowed >= 0:
            return write_from(device, offset, pages)
        if torn and allowed == -1 and offset in MANIFEST_OFFSETS:
            os.pwrite(device.descriptor, pages[:512], offset)
        raise Killed

    patch.setattr(BlockDevice, "write_from", write)


@pytest.mark.slow
@pytest.mark.parametrize("torn", [False, True])
def test_a_kill_at_any_write_leaves_earlier_models_whole(images, model, other_model, bandwidths, torn):
    """The model is staged a second time, so its earlier copy must last until the new one is whole."""
    for number in count():
        devices = [images.new("a", 16 * MIB), images.new("b", 16 * MIB)]
        stage_model(other_model, devices, devices)
        first = stage_model(model, devices, [])
        with pytest.MonkeyPatch.context() as patch, suppress(Killed):
            killed_at_write(number, patch, torn=torn)
            stage_model(model, devices, [])
            break
        assert whole_models(*devices) == {model.fingerprint, other_model.fingerprint}
    assert number > 8
    assert first.staging.id not in {staged.staging.id for staged in models_on(*devices)}


def test_a_first_staging_that_is_killed_is_invisible_and_can_be_repeated(images, model):
    for number in count():
        device = images.new(size_bytes=16 * MIB)
        with pytest.MonkeyPatch.context() as patch, suppress(Killed):
            killed_at_write(number, patch, torn=False)
            stage_model(model, [device], [device])
            break
        # Only the last write, of the manifest's second copy, comes after the model is visible.
        visible = whole_models(device)
        stage_model(model, [device], [] if read_volume(device) else [device])
        assert whole_models(device) == {model.fingerprint}
        assert damaged_spares(read_volume(device)) == []
        if visible:
            visible_from = number
    assert visible_from == number - 1 > 3


def test_an_old_manifest_cannot_come_back_after_its_room_was_reused(images, model, other_model):
    device = images.new()
    stage_model(model, [device], [device])
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        killed_at_write(1, patch, torn=False)
        remove_model([read_volume(device)], model.fingerprint)

    def die(task, done, total):
        raise Killed

    with pytest.raises(Killed):
        stage_model(other_model, [device], [], die)
    flip_bit(device.name, MANIFEST_OFFSETS[0] + 40)
    assert models_on(device) == []
