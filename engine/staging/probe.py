"""Measures the read bandwidth of the drives that a model is to be striped over."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

from ntbench.common.sizes import MIB
from ntbench.engine.backends.memory import HostBuffer
from ntbench.engine.staging.block_device import BlockDevice
from ntbench.engine.staging.volume import StagedVolume

_READ_BYTES = 4 * MIB
_READERS = 4
_SPAN_BYTES = 1024 * MIB
_DURATION_S = 1.0


def _write_sample(volume: StagedVolume[BlockDevice], stream_bytes: int) -> range:
    """Fill some free space, since a drive answers for unwritten blocks without reading its flash."""
    gap = max(volume.gaps(), key=len)
    step = min(_READ_BYTES, len(gap))
    span_bytes = min(max(stream_bytes, step), _SPAN_BYTES, len(gap))
    offsets = range(gap.start, gap.start + span_bytes // step * step, step)
    noise = os.urandom(step)
    for offset in offsets:
        volume.drive.write(offset, noise)
    volume.drive.flush()
    return offsets


def _reader_bandwidth(device: BlockDevice, offsets: range, reader: int) -> float:
    pages = HostBuffer(offsets.step).bytes.data
    places = cycle(offsets[reader::_READERS] or offsets)
    read_bytes, elapsed_s, start_s = 0, 0.0, time.perf_counter()
    while elapsed_s < _DURATION_S:
        device.read_into(next(places), pages)
        read_bytes += len(pages)
        elapsed_s = time.perf_counter() - start_s
    return read_bytes / elapsed_s


def measure_bandwidths(volumes: Sequence[StagedVolume[BlockDevice]], stream_bytes: int) -> list[float]:
    """Each drive's bytes per second. All are read at once, as in a run, since they may share a PCIe link."""
    samples = [(volume.drive, _write_sample(volume, stream_bytes)) for volume in volumes]
    with ThreadPoolExecutor(_READERS * len(volumes)) as pool:
        readers = [
            [pool.submit(_reader_bandwidth, device, offsets, reader) for reader in range(_READERS)]
            for device, offsets in samples
        ]
    return [sum(reader.result() for reader in drive) for drive in readers]
