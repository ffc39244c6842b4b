"""Image files that stand in for drives, and the checks that both sources share."""

import os
import random
import tarfile
from contextlib import ExitStack
from pathlib import Path

from ntbench.common.sizes import MIB
from ntbench.engine.gguf.tensor import Extent
from ntbench.engine.models import open_model
from ntbench.engine.sources.base import room_for
from ntbench.engine.staging.block_device import BlockDevice
from ntbench.engine.staging.catalog import staged_models
from ntbench.engine.staging.tensors import staging_order
from ntbench.engine.staging.volume import read_volume

POISON = 0xA5


class Image(BlockDevice):
    def flush(self):
        """Nothing here outlives the test, and a real flush would take most of its time."""


class Images(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder = folder

    def new(self, name="drive", size_bytes=32 * MIB, block_bytes=512):
        descriptor = os.open(self._folder / name, os.O_RDWR | os.O_CREAT | os.O_TRUNC)
        self.callback(os.close, descriptor)
        os.ftruncate(descriptor, size_bytes)
        return Image(str(self._folder / name), descriptor, block_bytes)


def frozen_sample(folder):
    """A model, and what layout version 1 wrote to each of its two drives, by their block sizes."""
    with tarfile.open(Path(__file__).with_name("layout-v1.tar.xz")) as sample:
        (folder / "model.gguf").write_bytes(sample.extractfile("model.gguf").read())
        contents = {size: sample.extractfile(f"blocks-{size}.img").read() for size in (4096, 512)}
    return open_model(folder / "model.gguf"), contents


def models_on(*devices):
    return staged_models(filter(None, map(read_volume, devices)))


def flip_bit(path, offset, bit=0):
    with open(path, "r+b") as file:  # noqa: PTH123
        (byte,) = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([byte ^ 1 << bit]), offset)


def some_extents(model, count, seed=0):
    """Every tensor whole, then ranges of rows at random."""
    choose = random.Random(seed)
    tensors = staging_order(model)
    extents = [Extent(tensor.shard, tensor.offset, tensor.size_bytes) for tensor in tensors]
    for tensor in choose.choices(tensors, k=count):
        first = choose.randrange(tensor.rows)
        rows = choose.randint(1, tensor.rows - first)
        extents.append(
            Extent(tensor.shard, tensor.offset + first * tensor.row_bytes, rows * tensor.row_bytes)
        )
    return extents


def check_reads(source, buffer, model, extents):
    """Fill the buffer with reads again and again. Each must bring the file's bytes and stay in its room."""
    files = [path.read_bytes() for path in model.paths]
    pending = list(extents)
    while pending:
        buffer.bytes[:] = POISON
        started, offset = [], 0
        while pending and offset + room_for(pending[-1].size_bytes) + 4096 <= buffer.size_bytes:
            extent = pending.pop()
            started.append((extent, offset + room_for(extent.size_bytes), source.start(extent, offset)))
            offset += room_for(extent.size_bytes) + 4096
        assert started, "the buffer is too small"
        for extent, _, read in started:
            content = buffer.bytes[read.wait() :][: extent.size_bytes].tobytes()
            assert content == files[extent.shard][extent.offset : extent.offset + extent.size_bytes], extent
        assert all((buffer.bytes[end : end + 4096] == POISON).all() for _, end, _ in started)
