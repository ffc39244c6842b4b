"""Stages models and removes them. The caller has run the guards and opened the drives exclusively.

Only free space is written until the manifest is committed, so a kill at any moment loses nothing.
"""

import time
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence

from ntbench.common.errors import InputError, MismatchError, RefusedError
from ntbench.common.progress import Progress, silent
from ntbench.common.sizes import format_size
from ntbench.engine.backends.memory import PAGE_BYTES
from ntbench.engine.gguf.tensor import Tensor
from ntbench.engine.models.model import Model
from ntbench.engine.staging.block_device import BlockDevice
from ntbench.engine.staging.catalog import StagedModel, choose_staging, staged_models
from ntbench.engine.staging.gpt import partition_end_bytes
from ntbench.engine.staging.manifest import StagedPart, StagedTensor, Staging, stream_positions
from ntbench.engine.staging.probe import measure_bandwidths
from ntbench.engine.staging.striping import Striping, part_bytes, shares_for
from ntbench.engine.staging.tensors import checksum, files_stamp, map_tensors, padded_chunks, staging_order
from ntbench.engine.staging.verifier import damaged_tensors
from ntbench.engine.staging.volume import DATA_START, StagedVolume, commit, create_volume, mend, read_volume


def staged_bytes(model: Model) -> int:
    """What the model takes on its drives, with the padding of its tensors."""
    return stream_positions(staging_order(model))[-1]


def stage_model(
    model: Model, devices: Sequence[BlockDevice], fresh: Collection[BlockDevice], progress: Progress = silent
) -> StagedModel[BlockDevice]:
    """Write the model, in place of an earlier copy. The `fresh` devices lose all that they hold."""
    check_room(model, devices, fresh)
    stamp, stream_bytes = files_stamp(model), staged_bytes(model)
    volumes = []
    for device in devices:
        volumes.append(create_volume(device) if device in fresh else mend(_staged_volume(device)))
        device.reread_partitions()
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
        tensors=_write_tensors(model, devices, Striping(shares_bytes, starts), progress),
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
    # An earlier copy is dropped only once the new one is committed on all of its drives.
    volumes = [commit(old, (*old.manifest.parts, part)) for old, part in zip(volumes, parts, strict=True)]
    remove_model(volumes, staging.fingerprint, keep_id=staging.id)
    return staged


def remove_named(devices: Sequence[BlockDevice], wanted: str, confirm: Callable[[str], bool]) -> str:
    """Remove the model that `wanted` names, if `confirm` accepts its title. Return that title."""
    volumes = [_staged_volume(device) for device in devices]
    staging = choose_staging([staged.staging for staged in staged_models(volumes)], wanted)
    if confirm(staging.title):
        remove_model(volumes, staging.fingerprint)
    return staging.title


def remove_model(volumes: Sequence[StagedVolume[BlockDevice]], fingerprint: str, keep_id: str = "") -> None:
    for volume in volumes:
        parts = volume.manifest.parts
        kept = [one for one in parts if one.staging.fingerprint != fingerprint or one.staging.id == keep_id]
        if len(kept) < len(parts):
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


def check_room(model: Model, devices: Sequence[BlockDevice], fresh: Collection[BlockDevice]) -> None:
    """Refuse drives that are too small or have an unsupported block size. Writes nothing."""
    stream_bytes, rooms_bytes = staged_bytes(model), []
    for device in devices:
        if device.block_bytes > PAGE_BYTES:
            raise RefusedError(
                f"{device.name} has blocks of {device.block_bytes} bytes.", "Use 512 or 4096-byte blocks."
            )
        empty = [range(DATA_START, partition_end_bytes(device))]
        room_bytes = max(map(len, empty if device in fresh else _staged_volume(device).gaps()))
        if not room_bytes:
            raise _no_room(device.name, stream_bytes // len(devices), 0)
        rooms_bytes.append(room_bytes)
    if sum(rooms_bytes) < stream_bytes:
        raise _no_room(" and ".join(device.name for device in devices), stream_bytes, sum(rooms_bytes))


def _allocate(volume: StagedVolume[BlockDevice], size_bytes: int) -> int:
    gaps = volume.gaps()
    fitting = [gap for gap in gaps if len(gap) >= size_bytes]
    if not fitting:
        raise _no_room(volume.drive.name, size_bytes, max(map(len, gaps)))
    return min(fitting, key=len).start


def _write_tensors(
    model: Model, devices: Sequence[BlockDevice], striping: Striping, progress: Progress
) -> tuple[StagedTensor, ...]:
    def written_chunks(tensor: Tensor, position: int) -> Iterator[memoryview]:
        for chunk in padded_chunks(model, tensor):
            for drive, offset, size_bytes, done_bytes in striping.ranges(position, len(chunk)):
                devices[drive].write_from(offset, chunk[done_bytes : done_bytes + size_bytes])
            position += len(chunk)
            yield chunk

    def write(tensor: Tensor, position: int) -> StagedTensor:
        return StagedTensor(
            name=tensor.name,
            shard=tensor.shard,
            offset=tensor.offset,
            size_bytes=tensor.size_bytes,
            sha256=checksum(written_chunks(tensor, position)),
        )

    written = map_tensors(write, staging_order(model), f"Writing {model.name}", progress)
    for device in devices:
        device.flush()
    return tuple(written)
