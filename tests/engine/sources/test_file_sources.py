import errno
import os
import random
from contextlib import closing

import pytest

from ntbench.common.errors import NtbenchError, UnavailableError
from ntbench.common.sizes import MIB
from ntbench.engine.backends.memory import PAGE_BYTES, HostBuffer
from ntbench.engine.gguf.tensor import Extent
from ntbench.engine.sources.aio import AioQueue
from ntbench.engine.sources.base import room_for
from ntbench.engine.sources.direct import DirectSource
from ntbench.engine.sources.files import ModelFiles
from ntbench.engine.sources.mmap import MmapSource

CONTENT = random.Random(0).randbytes(12 * MIB + 1234)
SOURCES = {
    "direct": DirectSource,
    "mmap": lambda files, buffer: MmapSource(files, buffer, advised=False),
    "mmap-advised": lambda files, buffer: MmapSource(files, buffer, advised=True),
}


@pytest.fixture
def files(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(CONTENT)
    with closing(ModelFiles([path])) as files:
        yield files


@pytest.fixture
def buffer():
    return HostBuffer(len(CONTENT) + 4 * PAGE_BYTES)


@pytest.fixture(params=SOURCES)
def source(request, files, buffer):
    with SOURCES[request.param](files, buffer) as source:
        yield source


def fetch(source, buffer, offset, size):
    first = source.start(Extent(0, offset, size), PAGE_BYTES).wait()
    return buffer.bytes[first : first + size].tobytes()


def test_any_range_arrives_whole_and_stays_inside_its_room(source, buffer):
    pick = random.Random(1)
    ranges = [(0, len(CONTENT)), (len(CONTENT) - 1, 1), (4095, 2), (4 * MIB, 4 * MIB)]
    ranges += [(pick.randrange(6 * MIB), pick.randrange(1, 2 ** pick.randint(1, 22))) for _ in range(20)]
    for offset, size in ranges:
        buffer.bytes[:] = 0xAA
        assert fetch(source, buffer, offset, size) == CONTENT[offset : offset + size]
        assert (buffer.bytes[:PAGE_BYTES] == 0xAA).all()
        assert (buffer.bytes[PAGE_BYTES + room_for(size) :] == 0xAA).all()


def test_a_file_that_shrinks_is_an_error_and_not_old_bytes(source, files, buffer):
    os.truncate(files.paths[0], MIB + 100)
    with pytest.raises(NtbenchError, match="weights changed or shrank"):
        fetch(source, buffer, MIB // 2, MIB)


def test_a_short_direct_read_is_continued(files, buffer, monkeypatch):
    preadv = os.preadv
    with DirectSource(files, buffer) as source:
        monkeypatch.setattr(os, "preadv", lambda *arguments: min(preadv(*arguments), 5 * PAGE_BYTES + 512))
        assert fetch(source, buffer, 100, 100_000) == CONTENT[100:100_100]


@pytest.mark.parametrize("has_aio", [True, False])
def test_awaited_reads_arrive_whole_however_many_are_in_flight(files, buffer, monkeypatch, has_aio):
    if not has_aio:
        monkeypatch.setattr(AioQueue, "open", lambda: None)
    pick = random.Random(2)
    extents = [Extent(0, pick.randrange(12 * MIB), pick.randint(1, 1234)) for _ in range(300)]
    extents.append(Extent(0, len(CONTENT) - 5, 5))
    with DirectSource(files, buffer) as source:
        reads = [source.start_awaited(extent, 2 * PAGE_BYTES * index) for index, extent in enumerate(extents)]
        for extent, read in reversed(list(zip(extents, reads, strict=True))):
            arrived = buffer.bytes[read.wait() :][: extent.size_bytes].tobytes()
            assert arrived == CONTENT[extent.offset :][: extent.size_bytes]


def test_an_awaited_read_that_comes_short_is_an_error(files, buffer):
    with DirectSource(files, buffer) as source:
        os.truncate(files.paths[0], MIB + 100)
        with pytest.raises(NtbenchError, match="weights changed or shrank"):
            source.start_awaited(Extent(0, MIB // 2, MIB), 0).wait()


def failing(number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_media_error_names_the_file(files, buffer, monkeypatch):
    with DirectSource(files, buffer) as source:
        monkeypatch.setattr(os, "preadv", failing(errno.ENODATA))
        with pytest.raises(NtbenchError, match=r"Reading .*weights failed"):
            fetch(source, buffer, 0, 100)


def test_a_file_system_that_fails_the_first_direct_read_is_named(files, buffer, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "preadv", failing(errno.EINVAL))
        with pytest.raises(
            UnavailableError, match=r"file system \((?!unknown)[\w.]+\) that cannot do direct I/O"
        ):
            DirectSource(files, buffer)
        buffered = DirectSource(files, buffer, or_buffered=True)
    with buffered:
        assert fetch(buffered, buffer, 7, 5000) == CONTENT[7:5007]


def test_a_file_that_is_replaced_keeps_its_old_weights(files, buffer, tmp_path):
    (tmp_path / "other").write_bytes(bytes(len(CONTENT)))
    (tmp_path / "other").replace(files.paths[0])
    with DirectSource(files, buffer) as source:
        assert fetch(source, buffer, 0, 1000) == CONTENT[:1000]
    files.check_unchanged()
