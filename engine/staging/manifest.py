"""The manifest, which lists the models on a staged drive, and its encoding."""

import hashlib
import struct
from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from ntbench.common.sizes import MIB, round_up
from ntbench.common.text import printable
from ntbench.engine.backends.memory import PAGE_BYTES
from ntbench.engine.gguf.tensor import Tensor
from ntbench.engine.staging.block_device import BlockReader
from ntbench.engine.staging.striping import part_bytes

MANIFEST_LIMIT_BYTES = 4 * MIB

_PREFIX = struct.Struct("<32sI")  # the SHA-256 and the length of the JSON that follows


_Text = Annotated[str, AfterValidator(lambda text: printable(text[:200], keep=""))]
_Hex = Annotated[str, Field(pattern="^[0-9a-f]{1,128}$")]
_Count = Annotated[int, Field(ge=0, lt=2**63)]
_Pages = Annotated[int, Field(gt=0, lt=2**63, multiple_of=PAGE_BYTES)]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True)


class StagedTensor(_Record):
    name: _Text
    shard: _Count
    offset: _Count  # in the GGUF file
    size_bytes: _Count
    sha256: _Hex  # of the tensor with its padding of zeros

    @property
    def padded_bytes(self) -> int:
        return round_up(self.size_bytes, PAGE_BYTES)


def stream_positions(tensors: Iterable[Tensor | StagedTensor]) -> list[int]:
    """Where each tensor starts in the stream, and then where the stream ends."""
    return list(accumulate((round_up(tensor.size_bytes, PAGE_BYTES) for tensor in tensors), initial=0))


class Staging(_Record):
    """What one run of `stage` wrote. Each of the model's drives stores the same record."""

    id: _Hex
    time_ns: _Count
    name: _Text
    quantization: _Text
    fingerprint: _Hex
    files_stamp: _Hex
    shares_bytes: Annotated[tuple[_Pages, ...], Field(min_length=1, max_length=256, fail_fast=True)]
    tensors: Annotated[tuple[StagedTensor, ...], Field(min_length=1, fail_fast=True)]

    @cached_property
    def stream_bytes(self) -> int:
        return stream_positions(self.tensors)[-1]

    def positions(self) -> list[tuple[StagedTensor, int]]:
        """Each tensor with its place in the stream."""
        return list(zip(self.tensors, stream_positions(self.tensors), strict=False))

    @property
    def title(self) -> str:
        return f"{self.name} {self.quantization} ({self.fingerprint[:12]})"


class StagedPart(_Record):
    """One drive's shares of a staged model."""

    index: _Count
    start: _Pages  # from the start of the drive
    staging: Staging

    @model_validator(mode="after")
    def _has_a_share(self) -> Self:
        if self.index >= len(self.staging.shares_bytes):
            raise ValueError("the part has no share")
        return self

    @property
    def end(self) -> int:
        return self.start + part_bytes(self.staging.stream_bytes, self.staging.shares_bytes, self.index)


class Manifest(_Record):
    generation: _Count
    parts: Annotated[tuple[StagedPart, ...], Field(fail_fast=True)]

    def encode(self) -> bytes:
        text = self.model_dump_json().encode()
        content = _PREFIX.pack(hashlib.sha256(text).digest(), len(text)) + text
        return content.ljust(round_up(len(content), PAGE_BYTES), b"\0")


def read_manifest(drive: BlockReader, offset: int) -> Manifest | None:
    """The copy that lies at `offset`, unless it is damaged."""
    digest, length = _PREFIX.unpack_from(drive.read(offset, PAGE_BYTES))
    end = _PREFIX.size + length
    if end > MANIFEST_LIMIT_BYTES:
        return None
    text = bytes(drive.read(offset, round_up(end, PAGE_BYTES))[_PREFIX.size : end])
    if hashlib.sha256(text).digest() != digest:
        return None
    try:
        return Manifest.model_validate_json(text)
    except ValidationError:
        return None
