"""Reasons to doubt a cell's figures. Each warning begins with its kind, and a cell keeps one of a kind."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from ntbench.bench.telemetry.sensors import Recorder
from ntbench.bench.workers.disturbance import Disturbance
from ntbench.bench.workers.repeat import Sample
from ntbench.common.sizes import MIB, format_rate, format_size
from ntbench.reports.result import Cell, DriveRecord

# The kinds that `of_cell` gives.
CELL_KINDS = ("Random weights", "Above the roofline", "Nothing to read", "Skip rounded")
FEWER_REPEATS = "Fewer repeats"
# The kinds that make a score invalid.
CACHED = ("No drive", "Served from the page cache", "Faster than the drive's link")
DISTURBED = ("Busy machine", "Busy drive", "Busy hypervisor", "Swapping", "CPU quota", "Placement changed")
DRIVE_TOLERANCE = 0.05
_BUSY_LEAST_BYTES = 64 * MIB  # above what an idle system writes to its logs
_BUSY_SHARE = 0.15
_STOLEN_SHARE = 0.33  # higher, since a hypervisor also takes time to serve our own reads
_BUSY_LEAST_S = 0.1  # the kernel counts in ticks of 10 ms
_CEILING_TOLERANCE = 1.1
_PLACEMENT_TOLERANCE = 0.02
_SKIP_TOLERANCE = 0.04
_LEAST_NEW_PAIRS = 0.5  # of neighbouring tokens; prose has over 0.8


def kind(warning: str) -> str:
    return warning.partition(":")[0]


def kinds(*cells: Cell) -> set[str]:
    return {kind(warning) for cell in cells for warning in cell.warnings}


def merged(earlier: Iterable[str], new: Iterable[str]) -> tuple[str, ...]:
    by_kind: dict[str, str] = {}
    for warning in (*earlier, *new):
        by_kind.setdefault(kind(warning), warning)
    return tuple(by_kind.values())


def of_repeat(cell: Cell, sample: Sample, recorder: Recorder) -> Iterator[str]:
    """`cell` is as it was before this repeat."""
    yield from sample.warnings
    yield from _drive_bytes(sample, recorder.drives)
    yield from _expert_caches(sample)
    yield from _machine(sample.disturbance)
    if load := sample.load:
        yield from _machine(load.disturbance)
        if load.counted_bytes < (1 - DRIVE_TOLERANCE) * load.planned_bytes:
            yield (
                f"Served from the page cache: {format_size(load.planned_bytes)} was loaded, and only "
                f"{format_size(load.counted_bytes)} came from a drive. "
                "Keep the model on a local ext4 or XFS drive."
            )
    yield from _sensors(sample, recorder)
    yield from _memory(cell, sample)


def of_cell(cell: Cell) -> Iterator[str]:
    if cell.draft and cell.model.synthetic:
        yield "Random weights: the draft's acceptance is simulated, and says nothing of a real model."
    if cell.roofline and (cell.roofline_fraction or 0) > _CEILING_TOLERANCE:
        yield (
            f"Above the roofline: it ran at {cell.roofline_fraction:.0%} of the {cell.roofline.bottleneck} "
            "ceiling. A cache served it, or the ceiling was measured at a busy moment."
        )
    if cell.tier_bytes and not cell.tier_bytes.drive and cell.source != "direct":
        yield f"Nothing to read: the model fits, so {cell.source} was never used. Set `placement: drive`."
    if cell.skip and (layers := cell.placement[:-1]):
        whole = sum(layer.vram + layer.ram + layer.cpu + layer.drive + layer.skipped for layer in layers)
        share = sum(layer.skipped for layer in layers) / whole
        if abs(share - cell.skip) > _SKIP_TOLERANCE:
            yield f"Skip rounded: with so few layers {share:.0%} was skipped, and not {cell.skip:.0%}."


def _drive_bytes(sample: Sample, drives: Sequence[DriveRecord]) -> Iterator[str]:
    planned, measured = sample.traffic.drive, sample.drive_bytes_per_pass
    if not planned:
        return
    wanted = "the caches missed" if sample.warming else "the plan has"
    counts = f"{format_size(measured)} a pass came from the drive, and {wanted} {format_size(planned)}"
    if measured < (1 - DRIVE_TOLERANCE) * planned:
        yield (
            f"Served from the page cache: only {counts}. This is not the drive's speed. "
            "Keep the model on a local ext4 or XFS drive, and close programs that have it open."
        )
    elif measured > (1 + DRIVE_TOLERANCE) * planned:
        yield f"Read more than planned: {counts}. Read-ahead, or the padding of small reads, adds the rest."
    limits = [drive.link_limit_bytes_per_s or 0 for drive in drives]
    rate = planned * len(sample.timed) / sample.decode_s
    if limits and all(limits) and rate > sum(limits):
        yield (
            f"Faster than the drive's link: {format_rate(rate)} over a link that carries "
            f"{format_rate(sum(limits))}. A cache served some of it."
        )


def _expert_caches(sample: Sample) -> Iterator[str]:
    if not sample.warming:
        return
    if not sample.warming.settled:
        yield (
            f"Caches not settled: the warm-up ended after {sample.warming.tokens} tokens, before the hit "
            "rates had levelled off. A long run may be faster. A larger `seconds` gives it more time."
        )
    pairs = list(pairwise(sample.token_ids))
    if len(set(pairs)) < _LEAST_NEW_PAIRS * len(pairs):
        yield "Repetitive text: the model looped, which flatters the caches. Set another `prompt`."


def _machine(seen: Disturbance) -> Iterator[str]:
    share = seen.others_cpu_s / seen.elapsed_s / seen.cores
    if share > _BUSY_SHARE and seen.others_cpu_s > _BUSY_LEAST_S:
        yield f"Busy machine: other work took {min(share, 1):.0%} of the CPU in a repeat. Close it."
    both_bytes = min(seen.own_io_bytes, seen.others_io_bytes)
    if both_bytes > _BUSY_LEAST_BYTES and seen.others_io_bytes > DRIVE_TOLERANCE * seen.own_io_bytes:
        moved = format_size(seen.others_io_bytes)
        yield f"Busy drive: other programs read or wrote {moved} in a repeat. Close them."
    stolen = seen.stolen_cpu_s / seen.elapsed_s / seen.cores
    if stolen > _STOLEN_SHARE and seen.stolen_cpu_s > _BUSY_LEAST_S:
        yield f"Busy hypervisor: it took {min(stolen, 1):.0%} of the CPU in a repeat. Measure on bare metal."
    if seen.swapped_bytes > MIB:
        yield f"Swapping: {format_size(seen.swapped_bytes)} moved during a repeat. Give a smaller --ram."
    if seen.thermal_events:
        yield "CPU throttling: it slowed down because of heat. Improve its cooling."
    if seen.quota_events:
        yield "CPU quota: the container's limit paused the test. Raise the limit, or give fewer --threads."


def _sensors(sample: Sample, recorder: Recorder) -> Iterator[str]:
    if causes := {cause for reading in recorder.during(sample) for cause in reading.gpu.slowdowns}:
        yield f"GPU throttling: it was slowed by {' and '.join(sorted(causes))}. Check cooling and power."
    if limit := recorder.drive_limit_c(sample):
        yield f"Drive throttling: it reached its warning temperature of {limit:.0f} °C. Give it a heat sink."


def _memory(cell: Cell, sample: Sample) -> Iterator[str]:
    budget = cell.settings.vram_bytes
    if budget and sample.vram_bytes and sample.vram_bytes > budget:
        yield f"Over the VRAM budget: it held {format_size(sample.vram_bytes)} of {format_size(budget)}."
    if cell.tier_bytes and cell.decode_tokens_per_s:
        plan, before = sample.plan, cell.tier_bytes
        moved = max(abs(plan.tier_bytes("vram") - before.vram), abs(plan.tier_bytes("drive") - before.drive))
        whole_bytes = plan.pass_bytes
        if experts := plan.experts:  # its tiers' bytes follow the hit rates, so compare the caches' sizes
            caches, whole_bytes = cell.expert_caches, experts.total_bytes
            vram, ram = (caches.vram_bytes, caches.ram_bytes) if caches else (0, 0)
            moved = max(abs(experts.vram_cache_bytes - vram), abs(experts.ram_cache_bytes - ram))
        if moved > _PLACEMENT_TOLERANCE * whole_bytes:
            yield (
                f"Placement changed: {format_size(moved)} was in another tier from one repeat to the next, "
                "since free memory changed. Fix the budgets with --vram and --ram."
            )
