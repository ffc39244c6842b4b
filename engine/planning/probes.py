"""Measures the bandwidths that a roofline is computed from."""

import time
import timeit
from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import replace
from itertools import cycle
from statistics import median

import numpy as np

from ntbench.common.errors import UnavailableError
from ntbench.common.progress import Progress, silent
from ntbench.common.sizes import MIB
from ntbench.engine.backends.base import WeightRows
from ntbench.engine.backends.cpu import kernels
from ntbench.engine.backends.cuda.sizes import CONTEXT_BYTES
from ntbench.engine.backends.device import PROBE_BYTES as VRAM_PROBE_BYTES
from ntbench.engine.backends.device import Device
from ntbench.engine.backends.memory import HostBuffer
from ntbench.engine.models import Model
from ntbench.engine.planning.bandwidth_cache import cache_gpu_bandwidths
from ntbench.engine.planning.budgets import resolve, usable_ram_bytes
from ntbench.engine.planning.machine import open_gpu
from ntbench.engine.planning.placement import smallest_ring_bytes
from ntbench.engine.planning.roofline import Bandwidths
from ntbench.engine.settings import Settings, SourceName
from ntbench.engine.sources.base import Source
from ntbench.engine.sources.direct import DirectSource
from ntbench.engine.sources.files import ModelFiles
from ntbench.engine.sources.registry import open_source
from ntbench.engine.weights.loading import fill_ram
from ntbench.engine.weights.piece import Piece
from ntbench.engine.weights.ring import Prefetcher

PROBE_BYTES = 256 * MIB
# Request sizes and depths. A drive's ceiling is the best of them.
_DRIVE_SETTINGS = ((4 * MIB, 8), (1 * MIB, 32), (8 * MIB, 16))
_DRIVE_PROBE_S = 0.7
_TRIALS = 3
_REPEATS = 5


def measure_bandwidths(model: Model, settings: Settings, progress: Progress = silent) -> Bandwidths:
    """Measure the drive that holds the model, the RAM and, on CUDA, PCIe and the VRAM."""
    # Probes keep to what is free, and not to the budgets: a small one would measure a cache.
    settings = resolve(replace(resolve(settings), vram_bytes=None))
    assert settings.threads
    task, steps = "Measuring this machine's bandwidths", len(_DRIVE_SETTINGS) + 2
    drive = drive_ceiling(model, lambda _, done, total: progress(task, done, steps))
    bandwidths = Bandwidths(
        drive_bytes_per_s=drive,
        ram_bytes_per_s=ram_bandwidth(settings.threads),
        cpu_bytes_per_s=cpu_bandwidth(model, settings.threads),
    )
    progress(task, steps - 1, steps)
    if settings.backend == "cuda":
        with open_gpu() as device:
            pcie = _pcie_within(settings, device)
            vram = device.measure_memory_bandwidth(_vram_probe_bytes(settings, VRAM_PROBE_BYTES))
        bandwidths = replace(bandwidths, link_bytes_per_s=pcie, vram_bytes_per_s=vram)
        cache_gpu_bandwidths(bandwidths)
    progress(task, steps, steps)
    return bandwidths


def drive_ceiling(model: Model, progress: Progress = silent) -> float | None:
    """The best of several ways to read the model's drive. None where its file system has no direct I/O."""
    task, best = "Measuring the drive", 0.0
    for step, (request_bytes, depth) in enumerate(_DRIVE_SETTINGS):
        progress(task, step, len(_DRIVE_SETTINGS))
        best = max(best, drive_bandwidth(model, _DRIVE_PROBE_S, request_bytes, depth) or 0.0)
    progress(task, len(_DRIVE_SETTINGS), len(_DRIVE_SETTINGS))
    return best or None


def probe_bytes(wanted_bytes: int) -> int:
    """Cut to half of the usable RAM, since a process that exceeds a cgroup's limit is killed unannounced."""
    return min(wanted_bytes, max(MIB, usable_ram_bytes() // 2))


def _vram_probe_bytes(settings: Settings, wanted_bytes: int) -> int:
    assert settings.vram_bytes is not None
    return min(wanted_bytes, max(MIB, settings.vram_bytes - CONTEXT_BYTES))


def _pcie_within(settings: Settings, device: Device) -> float:
    return pcie_bandwidth(device, HostBuffer(_vram_probe_bytes(settings, probe_bytes(PROBE_BYTES))))


def ram_bandwidth(threads: int) -> float:
    return kernels.measure_memory_bandwidth(threads, probe_bytes(kernels.PROBE_BYTES))


def drive_bandwidth(
    model: Model, duration_s: float, request_bytes: int = 4 * MIB, depth: int = 8
) -> float | None:
    """The bandwidth of direct reads of the model's weights, or None where the file system has none."""
    ring = probe_ring(model)
    with closing(ModelFiles(model.paths)) as files:
        try:
            source = DirectSource(files, ring, request_bytes=request_bytes, depth=depth)
        except UnavailableError:
            return None
        with source:
            return source_bandwidth(model, source, ring, duration_s)


def read_trials(model: Model, name: SourceName, progress: Progress = silent) -> tuple[list[float], float]:
    """Several measurements of a source's bandwidth with nothing computed, and its CPU seconds per GB."""
    ring, samples = probe_ring(model), []
    with closing(ModelFiles(model.paths)) as files, open_source(name, model, files, ring) as source:
        read_bytes, cpu_s = 0.0, time.process_time()
        for trial in range(_TRIALS):
            progress(f"Reading by {name}", trial, _TRIALS)
            began_s = time.perf_counter()
            samples.append(source_bandwidth(model, source, ring, _DRIVE_PROBE_S))
            read_bytes += samples[-1] * (time.perf_counter() - began_s)
        return samples, (time.process_time() - cpu_s) / read_bytes * 1e9


def probe_ring(model: Model) -> HostBuffer:
    tensors = model.stored_matrices(model.sublayers)
    wanted_bytes = min(probe_bytes(PROBE_BYTES), sum(tensor.size_bytes for tensor in tensors) // 2)
    ring = HostBuffer(max(wanted_bytes, smallest_ring_bytes(tensors)))
    ring.touch()
    return ring


def source_bandwidth(model: Model, source: Source, ring: HostBuffer, duration_s: float) -> float:
    """The speed at which a source delivers the model's weights when nothing else is done with them."""
    whole = (Piece(tensor, 0, tensor.rows, "drive") for tensor in model.stored_matrices(model.sublayers))
    pieces = cycle(part for piece in whole for part in piece.cut_for(ring.size_bytes))
    began_s = time.perf_counter()
    reads = Prefetcher(
        pieces, ring.size_bytes, lambda piece, offset: (piece, source.start(piece.extent, offset))
    )
    read_bytes = 0
    while True:
        piece, read = reads.take()
        read.wait()
        read_bytes += piece.size_bytes
        if time.perf_counter() - began_s > duration_s:
            break
        reads.release()
    for piece, read in reads.stop():
        read.wait()
        read_bytes += piece.size_bytes
    return read_bytes / (time.perf_counter() - began_s)


def pcie_bandwidth(device: Device, host: HostBuffer) -> float:
    """The bandwidth of uploads from this memory, pinned if it can be."""
    host.touch()
    with device.pin(host), device.allocate(host.size_bytes) as address:

        def upload_four_times() -> None:
            for _ in range(4):
                device.upload(address, host.address, host.size_bytes)
            device.record_event("upload").wait()

        return 4 * host.size_bytes / min(timeit.repeat(upload_four_times, number=1, repeat=_REPEATS))


def cpu_bandwidth(model: Model, threads: int) -> float:
    """The speed at which the CPU's kernels multiply one token by a sample of the model's weights."""
    pieces = _sample(model)
    with closing(ModelFiles(model.paths)) as files:
        _memory, addresses = fill_ram(pieces, files, lambda size_bytes: None)
    random = np.random.default_rng(0)
    inputs = {piece: random.standard_normal((1, piece.tensor.columns), np.float32) for piece in pieces}
    out = np.empty((1, max(piece.rows for piece in pieces)), np.float32)

    def matmul_all() -> None:
        for piece, address in addresses.items():
            weights = WeightRows(address, piece.tensor.format, piece.rows, piece.tensor.columns, 0)
            kernels.matmul(inputs[piece], [weights], out, threads)

    # No ceiling, but a forecast: where other programs share the RAM, the best time is a rare one.
    typical_s = median(timeit.repeat(matmul_all, number=1, repeat=_REPEATS))
    return sum(piece.size_bytes for piece in pieces) / typical_s


def _sample(model: Model) -> list[Piece]:
    """The commonest kind of matrix. No kind dominates a mixture, so there each has its share of a token."""
    used = [Piece(tensor, 0, tensor.rows, "ram") for tensor in model.reading_order(model.sublayers)]
    for layer in model.expert_layers(model.sublayers):
        config = layer.config
        used += [Piece(stack, 0, stack.rows // config.count * config.used, "ram") for stack in layer.tensors]
    by_kind: dict[tuple[str, int], list[Piece]] = defaultdict(list)
    for piece in used:
        by_kind[piece.tensor.format.name, piece.tensor.columns].append(piece)
    sizes = Counter({kind: sum(piece.size_bytes for piece in alike) for kind, alike in by_kind.items()})
    kinds = dict(sizes.most_common(None if model.config.experts else 1))
    share, sample = probe_bytes(PROBE_BYTES) / sum(kinds.values()), []
    for kind, size_bytes in kinds.items():
        left_bytes = round(share * size_bytes)
        for piece in by_kind[kind]:
            sample.append(piece.split(left_bytes)[0])
            left_bytes -= sample[-1].size_bytes
    return [piece for piece in sample if piece.rows]
