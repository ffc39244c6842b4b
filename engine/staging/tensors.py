"""A model's tensors as they are staged: in which order, and read from its files with their padding."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from ntbench.common.errors import InputError
from ntbench.common.progress import Progress
from ntbench.common.sizes import MIB, round_up
from ntbench.engine.backends.memory import PAGE_BYTES, HostBuffer
from ntbench.engine.gguf.tensor import Tensor
from ntbench.engine.models.model import Model

CHUNK_BYTES = 8 * MIB

_THREADS = 6  # SHA-256 on one core is several times slower than a drive

_T = TypeVar("_T")


def staging_order(model: Model) -> tuple[Tensor, ...]:
    """The matrices as a pass reads them, then what is read only once."""
    vectors = (vector for layer in model.layers for vector in layer.vectors)
    every = (*model.reading_order(model.sublayers), model.embedding, model.output_norm, *vectors)
    return tuple({(tensor.shard, tensor.offset): tensor for tensor in every}.values())


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Check the file.") from error


def files_stamp(model: Model) -> str:
    """Changes with any write to the model's files. `touch` can set back a file's mtime, but not its ctime."""
    stamps = []
    for path in model.paths:
        with _explaining(path):
            status = path.stat()
        stamps.append(f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\n")
    return hashlib.sha256("".join(stamps).encode()).hexdigest()


def padded_chunks(model: Model, tensor: Tensor) -> Iterator[memoryview]:
    """The tensor from its file, with zeros up to a whole page. Each chunk lasts until the next is taken."""
    path = model.paths[tensor.shard]
    pages = HostBuffer(min(tensor.size_bytes, CHUNK_BYTES)).bytes.data
    with _explaining(path), path.open("rb") as file:
        file.seek(tensor.offset, os.SEEK_SET)
        for done_bytes in range(0, tensor.size_bytes, CHUNK_BYTES):
            size_bytes = min(CHUNK_BYTES, tensor.size_bytes - done_bytes)
            if file.readinto(pages[:size_bytes]) != size_bytes:
                raise InputError(f"{path} ends inside {tensor.name}.", "It has shrunk: fetch it again.")
            padded_bytes = round_up(size_bytes, PAGE_BYTES)
            pages[size_bytes:padded_bytes] = bytes(padded_bytes - size_bytes)
            yield pages[:padded_bytes]


def checksum(chunks: Iterable[memoryview]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def for_each_tensor(
    work: Callable[[int], _T], sizes_bytes: Sequence[int], task: str, progress: Progress
) -> list[_T]:
    """Call `work` with each tensor's index, on a few threads that have all ended when this does."""
    results = []
    done_bytes, total_bytes = 0, sum(sizes_bytes)
    pool = ThreadPoolExecutor(_THREADS)
    try:
        for result, size_bytes in zip(pool.map(work, range(len(sizes_bytes))), sizes_bytes, strict=True):
            results.append(result)
            done_bytes += size_bytes
            progress(task, done_bytes, total_bytes)
    finally:
        pool.shutdown(cancel_futures=True)
    return results
