"""Puts models on drives and takes them off. The caller has run the guards and holds the drives.

Only free space is written until the manifest is committed, so a kill at any moment loses nothing.
"""

import time
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import accumulate

from ntbench.common.errors import InputError, MismatchError, RefusedError
from ntbench.common.progress import Progress, silent
from ntbench.common.sizes import format_size, round_up
from ntbench.engine.backends.memory import PAGE_BYTES
from ntbench.engine.gguf.tensor import Tensor
from ntbench.engine.models.model import Model
from ntbench.engine.staging.block_device import BlockDevice
from ntbench.engine.staging.catalog import StagedModel, choose_staging, staged_models
from ntbench.engine.staging.manifest import StagedPart, StagedTensor, Staging
from ntbench.engine.staging.probe import measure_bandwidths
from ntbench.engine.staging.striping import Striping, part_bytes, shares_for
from ntbench.engine.staging.tensors import (
    checksum,
    files_stamp,
    for_each_tensor,
    padded_chunks,
    staging_order,
)
from ntbench.engine.staging.verifier import damaged_tensors
from ntbench.engine.staging.volume import (
    StagedVolume,
    commit,
    create_volume,
    mend,
    read_volume,
    room_when_empty,
)


def stage_model(
    model: Model, devices: Sequence[BlockDevice], fresh: Collection[BlockDevice], progress: Progress = silent
) -> StagedModel[BlockDevice]:
    """Write the model, in place of an earlier copy. The `fresh` devices lose all that they hold."""
    check_room(model, devices, fresh)
    stamp, tensors, stream_bytes = files_stamp(model), staging_order(model), _stream_bytes(model)
    volumes = [_prepare(device, fresh=device in fresh) for device in devices]
    rates = measure_bandwidths(volumes, stream_bytes) if len(volumes) > 1 else [1.0]
    shares_bytes = shares_for(stream_bytes, rates)
    starts = [
        _allocate(volume, part_bytes(stream_bytes, shares_bytes, index))
        for index, volume in enumerate(volumes)
    ]
    staging = Staging(
        id=uuid.uuid4().hex,
        time_ns=time.time_ns(),
        name=model.name,
        quantization=model.quantization,
        fingerprint=model.fingerprint,
        files_stamp=stamp,
        shares_bytes=shares_bytes,
        tensors=_write_tensors(model, tensors, devices, Striping(shares_bytes, starts), progress),
    )
    parts = tuple(StagedPart(index=index, start=start, staging=staging) for index, start in enumerate(starts))
    staged = StagedModel(parts, tuple(devices))
    if damaged := damaged_tensors(staged, progress):
        raise MismatchError(
            f"{damaged[0]} did not read back as it was written, so the model was not staged.",
            "The drive or this machine's RAM is faulty: try another drive.",
        )
    if files_stamp(model) != stamp:
        raise InputError(f"{model.paths[0]} changed meanwhile, so it was not staged.", "Stage it again.")
    _publish(volumes, parts)
    return staged


def remove_named(devices: Sequence[BlockDevice], wanted: str, confirm: Callable[[str], None]) -> str:
    """Remove the model that `wanted` names, unless `confirm` raises when given its title. Return that."""
    volumes = [_staged_volume(device) for device in devices]
    staging = choose_staging([staged.staging for staged in staged_models(volumes)], wanted)
    confirm(staging.title)
    remove_model(volumes, staging.fingerprint)
    return staging.title


def remove_model(volumes: Sequence[StagedVolume[BlockDevice]], fingerprint: str) -> None:
    for volume in volumes:
        kept = [part for part in volume.manifest.parts if part.staging.fingerprint != fingerprint]
        if len(kept) < len(volume.manifest.parts):
            commit(volume, kept)


def _staged_volume(device: BlockDevice) -> StagedVolume[BlockDevice]:
    volume = read_volume(device)
    if volume is None:
        raise RefusedError(f"{device.name} is not a staged drive.", "Nothing was changed.")
    return volume


def _no_room(names: str, needed_bytes: int, room_bytes: int) -> InputError:
    return InputError(
        f"The model needs {format_size(needed_bytes)} on {names}, with room for {format_size(room_bytes)}.",
        "See what is there with `sudo ntbench stage --list`, and make room with --remove.",
    )


def _stream_bytes(model: Model) -> int:
    return sum(round_up(tensor.size_bytes, PAGE_BYTES) for tensor in staging_order(model))


def check_room(model: Model, devices: Sequence[BlockDevice], fresh: Collection[BlockDevice]) -> None:
    """Refuse what can be foreseen. Writes nothing."""
    stream_bytes, rooms_bytes = _stream_bytes(model), []
    for device in devices:
        if device.block_bytes > PAGE_BYTES:
            raise RefusedError(
                f"{device.name} has blocks of {device.block_bytes} bytes.", "Use 512 or 4096-byte blocks."
            )
        room_bytes = (
            room_when_empty(device) if device in fresh else max(map(len, _staged_volume(device).gaps()))
        )
        if not room_bytes:
            raise _no_room(device.name, stream_bytes // len(devices), 0)
        rooms_bytes.append(room_bytes)
    if sum(rooms_bytes) < stream_bytes:
        raise _no_room(" and ".join(device.name for device in devices), stream_bytes, sum(rooms_bytes))


def _prepare(device: BlockDevice, *, fresh: bool) -> StagedVolume[BlockDevice]:
    volume = create_volume(device) if fresh else mend(_staged_volume(device))
    device.reread_partitions()
    return volume


def _allocate(volume: StagedVolume[BlockDevice], size_bytes: int) -> int:
    gaps = volume.gaps()
    fitting = [gap for gap in gaps if len(gap) >= size_bytes]
    if not fitting:
        raise _no_room(volume.drive.name, size_bytes, max(map(len, gaps)))
    return min(fitting, key=len).start


def _write_tensors(
    model: Model,
    tensors: Sequence[Tensor],
    devices: Sequence[BlockDevice],
    striping: Striping,
    progress: Progress,
) -> tuple[StagedTensor, ...]:
    positions = list(accumulate((round_up(tensor.size_bytes, PAGE_BYTES) for tensor in tensors), initial=0))

    def written_chunks(tensor: Tensor, position: int) -> Iterator[memoryview]:
        for chunk in padded_chunks(model, tensor):
            for drive, offset, size_bytes, done_bytes in striping.runs(position, len(chunk)):
                devices[drive].write_from(offset, chunk[done_bytes : done_bytes + size_bytes])
            position += len(chunk)
            yield chunk

    def write(index: int) -> StagedTensor:
        tensor = tensors[index]
        return StagedTensor(
            name=tensor.name,
            shard=tensor.shard,
            offset=tensor.offset,
            size_bytes=tensor.size_bytes,
            sha256=checksum(written_chunks(tensor, positions[index])),
        )

    written = for_each_tensor(
        write, [tensor.size_bytes for tensor in tensors], f"Writing {model.name}", progress
    )
    for device in devices:
        device.flush()
    return tuple(written)


def _publish(volumes: Sequence[StagedVolume[BlockDevice]], parts: Sequence[StagedPart]) -> None:
    """An earlier copy goes only once the new one is on all of its drives."""
    volumes = [
        commit(volume, (*volume.manifest.parts, part)) for volume, part in zip(volumes, parts, strict=True)
    ]
    for volume, new in zip(volumes, parts, strict=True):
        others = [
            part for part in volume.manifest.parts if part.staging.fingerprint != new.staging.fingerprint
        ]
        if len(others) + 1 < len(volume.manifest.parts):
            commit(volume, (*others, new))
