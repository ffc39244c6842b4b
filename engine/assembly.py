"""Puts an engine together: plans, memory, a source, a back end and the forward pass."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, field

from ntbench.common.progress import Progress, silent
from ntbench.common.sizes import format_size
from ntbench.engine.backends.cpu.backend import CpuBackend
from ntbench.engine.backends.device import Device
from ntbench.engine.backends.memory import HUGE_PAGE_BYTES, HostBuffer
from ntbench.engine.models import Model
from ntbench.engine.models.ops import Ops
from ntbench.engine.models.transformer import Transformer
from ntbench.engine.planning.budgets import leave_room_for_kv_cache, make_plans, resolve
from ntbench.engine.planning.machine import open_gpu
from ntbench.engine.planning.placement import Plan
from ntbench.engine.planning.probes import offload_bandwidths
from ntbench.engine.planning.roofline import Bandwidths
from ntbench.engine.sequence import TokenSequence
from ntbench.engine.settings import STAGED_SOURCES, Settings, SourceName
from ntbench.engine.sources.base import Source
from ntbench.engine.sources.files import ModelFiles, kernel_read_bytes, ram_disk_warning
from ntbench.engine.sources.registry import open_source
from ntbench.engine.weights.cpu_offload import CpuOffload
from ntbench.engine.weights.dense import DenseWeights, Stores
from ntbench.engine.weights.loading import fill_ram, fill_vram
from ntbench.engine.weights.lookup import Lookup
from ntbench.engine.weights.piece import Piece
from ntbench.engine.weights.pipeline import DevicePipeline, DriveReader, HostPipeline, Pipeline
from ntbench.engine.weights.timeline import Span, Timeline


@dataclass(frozen=True)
class Engine:
    model: Model
    settings: Settings  # resolved
    plan: Plan
    sequence: TokenSequence  # the plan has room for one KV cache
    draft: TokenSequence | None
    _device: Device | None = field(repr=False)
    _source: Source | None = field(repr=False)
    _timeline: Timeline = field(repr=False)

    def counted_drive_bytes(self) -> int:
        """A running count of the bytes that really came from a drive."""
        return self._source.counted_bytes() if self._source else kernel_read_bytes()

    def vram_held_bytes(self) -> int | None:
        return self._device.held_bytes() if self._device else None

    def warnings(self) -> Iterator[str]:
        """What makes this engine's speed unlike the hardware's. Each begins with its kind and a colon."""
        if self._device and self._device.unpinned_bytes:
            size = format_size(self._device.unpinned_bytes)
            yield (
                f"Unpinned memory: the driver would not pin {size} of RAM, so uploads from it are slower. "
                "WSL2 may pin less than 1 GiB in all; on native Linux, give a smaller RAM budget."
            )
        reads_the_file = self._source and self.settings.source not in STAGED_SOURCES
        if reads_the_file and (warning := ram_disk_warning(self.model.paths)):
            yield warning

    def timeline(self) -> AbstractContextManager[list[Span]]:
        return self._timeline.record()


@contextmanager
def open_engine(
    model: Model,
    settings: Settings,
    draft: Model | None = None,
    bandwidths: Bandwidths | None = None,
    progress: Progress = silent,
) -> Iterator[Engine]:
    settings = leave_room_for_kv_cache(model, resolve(settings), draft)
    with ExitStack() as stack:
        device = stack.enter_context(open_gpu()) if settings.backend == "cuda" else None
        if device and settings.offload == "auto" and bandwidths is None:
            bandwidths = offload_bandwidths(model, settings, device)
        plans = make_plans(model, settings, bandwidths, draft)
        if settings.source in STAGED_SOURCES and not plans.model.host_ring_bytes:
            _check_source(settings.source, model)
        assembly = _Assembly(settings, device, stack, progress)
        # The draft comes first: its staging buffer must be gone before the RAM tier takes the budget.
        drafter = assembly.load(draft, plans.draft, Timeline(device))[0] if draft and plans.draft else None
        timeline = Timeline(device)
        sequence, drive = assembly.load(model, plans.model, timeline)
        source = drive.source if drive else None
        yield Engine(model, settings, plans.model, sequence, drafter, device, source, timeline)


def _check_source(name: SourceName, model: Model) -> None:
    """A run that asks for a drive must not seem to work without it just because the model fits in memory."""
    with closing(ModelFiles(model.paths)) as files:
        open_source(name, model, files, HostBuffer(HUGE_PAGE_BYTES)).close()


@dataclass(frozen=True)
class _Assembly:
    """All that it makes is released by `stack`, in reverse: threads, then DMA, then memory."""

    settings: Settings
    device: Device | None
    stack: ExitStack
    progress: Progress

    def load(self, model: Model, plan: Plan, timeline: Timeline) -> tuple[TokenSequence, DriveReader | None]:
        settings = self.settings
        assert settings.threads
        files = self.stack.enter_context(closing(ModelFiles(model.paths)))
        workload = model.workload(settings.context, settings.batch, settings.exact)
        backend = self.device.backend(workload) if self.device else CpuBackend(workload, settings.threads)
        self.stack.callback(backend.close)
        # Before the long load, so that a source that cannot work says so at once. After the back end,
        # whose small buffer is the only one that must be pinned.
        drive = self._open_drive(model, plan, files, timeline) if plan.host_ring_bytes else None
        addresses, table = self._fill_tiers(model, plan, files)
        pipeline = self._open_pipeline(plan, addresses, drive, timeline)
        stores = Stores(files, plan.pieces, plan.resident_tier, addresses, pipeline, timeline)
        weights = DenseWeights(model, stores, backend, CpuOffload(settings.threads, settings.exact))
        lookup = Lookup(files, model.embedding, table)
        ops = Ops(backend, weights, model.vectors(plan.sublayers), lookup.vector)
        files.check_unchanged()
        return TokenSequence(Transformer(model, plan.sublayers, workload, ops, lookup.embed)), drive

    def _open_drive(self, model: Model, plan: Plan, files: ModelFiles, timeline: Timeline) -> DriveReader:
        ring = HostBuffer(plan.host_ring_bytes)
        ring.touch()
        self._keep(ring)
        return DriveReader(
            self.stack.enter_context(open_source(self.settings.source, model, files, ring, self.progress)),
            ring,
            timeline,
        )

    def _keep(self, memory: HostBuffer) -> None:
        """Hold host memory until the engine closes, pinned if there is a GPU that allows it."""
        self.stack.callback(lambda: memory)
        if self.device:
            self.stack.enter_context(self.device.pin(memory))

    def _fill_tiers(
        self, model: Model, plan: Plan, files: ModelFiles
    ) -> tuple[dict[Piece, int], memoryview | None]:
        """Return the address of each piece, and the embedding table if it is in RAM."""
        embedding = Piece(model.embedding, 0, model.embedding.rows, "ram")
        in_vram = [piece for piece in plan.pieces if piece.tier == "vram"]
        in_ram = [piece for piece in plan.pieces if piece.tier in ("ram", "cpu")]
        if plan.holds_embedding and embedding not in in_ram:
            in_ram.append(embedding)
        total_bytes, done_bytes = sum(piece.size_bytes for piece in in_vram + in_ram), 0

        def loaded(size_bytes: int) -> None:
            nonlocal done_bytes
            done_bytes += size_bytes
            self.progress(f"Loading {model.name}", done_bytes, total_bytes)

        addresses = {}
        if self.device:
            addresses = fill_vram(in_vram, files, self.device, plan.staging_bytes, self.stack, loaded)
        if not in_ram:
            return addresses, None
        memory, ram_addresses = fill_ram(in_ram, files, loaded)
        self._keep(memory)
        table = None
        if embedding in ram_addresses:
            table = memory.bytes.data[ram_addresses[embedding] - memory.address :][: embedding.size_bytes]
        return addresses | ram_addresses, table

    def _open_pipeline(
        self, plan: Plan, addresses: dict[Piece, int], drive: DriveReader | None, timeline: Timeline
    ) -> Pipeline | None:
        pipeline: Pipeline
        if self.device and plan.vram_ring_bytes:
            start = self.stack.enter_context(self.device.allocate(plan.vram_ring_bytes))
            ring = range(start, start + plan.vram_ring_bytes)
            pipeline = DevicePipeline(self.device, ring, addresses, drive, timeline)
        elif drive:
            pipeline = HostPipeline(drive)
        else:
            return None
        return self.stack.enter_context(closing(pipeline))
