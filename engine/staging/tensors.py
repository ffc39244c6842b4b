"""Reads and hashes a model's tensors in the order and with the padding in which they are staged."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ntbench.common.errors import InputError
from ntbench.common.progress import Progress
from ntbench.common.sizes import MIB, round_up
from ntbench.engine.backends.memory import PAGE_BYTES, HostBuffer
from ntbench.engine.gguf.header import reading
from ntbench.engine.gguf.tensor import Tensor
from ntbench.engine.models.model import Model
from ntbench.engine.staging.manifest import StagedTensor, stream_positions

CHUNK_BYTES = 8 * MIB

_THREADS = 6  # SHA-256 on one core is several times slower than a drive

_T = TypeVar("_T")
_TensorT = TypeVar("_TensorT", Tensor, StagedTensor)


def staging_order(model: Model) -> tuple[Tensor, ...]:
    """The matrices as a pass reads them, then the experts, then what is read only once."""
    vectors = (vector for layer in model.layers for vector in layer.vectors)
    stacks = (stack for layer in model.expert_layers(model.sublayers) for stack in layer.tensors)
    every = (*model.reading_order(model.sublayers), *stacks, model.embedding, model.output_norm, *vectors)
    return tuple({(tensor.shard, tensor.offset): tensor for tensor in every}.values())


def files_stamp(model: Model) -> str:
    """Changes with any write to the model's files. `touch` can set back a file's mtime, but not its ctime."""
    stamps = []
    for path in model.paths:
        with reading(path) as file:
            status = os.fstat(file.fileno())
        stamps.append(f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\n")
    return hashlib.sha256("".join(stamps).encode()).hexdigest()


def padded_chunks(model: Model, tensor: Tensor) -> Iterator[memoryview]:
    """The tensor from its file, zero-padded to a whole page. The chunks share one buffer."""
    path = model.paths[tensor.shard]
    pages = HostBuffer(min(tensor.size_bytes, CHUNK_BYTES)).bytes.data
    with reading(path) as file:
        file.seek(tensor.offset)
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


def map_tensors(
    work: Callable[[_TensorT, int], _T], tensors: Sequence[_TensorT], task: str, progress: Progress
) -> list[_T]:
    """Call `work` with each tensor and its position in the stream, on threads that end before this does."""
    results = []
    done_bytes, total_bytes = 0, sum(tensor.size_bytes for tensor in tensors)
    pool = ThreadPoolExecutor(_THREADS)
    try:
        for result, tensor in zip(pool.map(work, tensors, stream_positions(tensors)), tensors, strict=True):
            results.append(result)
            done_bytes += tensor.size_bytes
            progress(task, done_bytes, total_bytes)
    finally:
        pool.shutdown(cancel_futures=True)
    return results
