"""A plan with its expected speed, for this machine or for one that is only described."""

from dataclasses import dataclass, replace

from ntbench.common.errors import NtbenchError, UnavailableError
from ntbench.common.progress import Progress, silent
from ntbench.common.sizes import format_size
from ntbench.engine.backends.cpu import kernels
from ntbench.engine.models import Model
from ntbench.engine.planning import machine
from ntbench.engine.planning.bandwidth_cache import cached_gpu_bandwidths
from ntbench.engine.planning.budgets import (
    DESKTOP_MARGIN_BYTES,
    Plans,
    leave_room_for_kv_cache,
    make_plans,
    resolve,
    usable_ram_bytes,
    usable_vram_bytes,
)
from ntbench.engine.planning.probes import (
    cpu_bandwidth,
    drive_bandwidth,
    measure_bandwidths,
    probe_bytes,
    ram_bandwidth,
)
from ntbench.engine.planning.roofline import Bandwidths, Roofline
from ntbench.engine.settings import Settings
from ntbench.engine.sources.files import ram_disk_warning

# What uploads and plain VRAM reads reach, on a card that has not been measured.
_SHARE_OF_RATED_PCIE = 0.85
_SHARE_OF_RATED_VRAM = 0.92
_RTX_3090 = machine.Gpu("RTX 3090 on PCIe 4.0 x16", 0, 0, 31.5e9, 936e9)
_QUICK_DRIVE_PROBE_S = 0.15
_BEST_CASE = (
    "With the CPU multiplying beside the GPU, the prediction is a best case: it leaves out the time to pass "
    "activations between them. `ntbench compare` measures the real speed."
)
_ESTIMATED_HITS = (
    "The hit rates, and so both speeds, are an estimate for warm caches, from the routing of {}. "
    "They vary with the model and the text; `ntbench run` and `ntbench compare` count the real ones."
)


@dataclass(frozen=True)
class Forecast:
    settings: Settings  # with the back end and the budgets filled in
    plans: Plans
    bandwidths: Bandwidths
    roofline: Roofline
    predicted_pass_s: float
    notes: tuple[str, ...]  # where the bandwidths come from, and what this machine lacks
    on_ram_disk: bool  # the model's file is, so the drive tier is no drive


def make_forecast(
    model: Model, settings: Settings, *, measure: bool, progress: Progress = silent
) -> Forecast:
    """Without `measure` this takes about a second, and makes no CUDA context.

    Budgets are taken as given, so that one can ask about hardware that is not here.
    """
    gpu = None if settings.backend == "cpu" else machine.find_gpu()
    asked = settings
    settings, notes = _fill_in(model, asked, gpu)
    make_plans(model, replace(settings, offload="stream"))  # refuses a budget before any probe runs
    if gpu or settings.backend == "cpu":
        notes += _refusals(model, asked)
    if measure:
        bandwidths = measure_bandwidths(model, settings, progress)
        notes.append("All bandwidths were measured just now.")
    else:
        gpu_bandwidths, origin = _gpu_bandwidths(settings, gpu)
        bandwidths = _probe_host(model, settings, gpu_bandwidths)
        notes.append(origin)
    plans = make_plans(model, settings, bandwidths)
    plan = plans.model
    if plan.traffic.drive and not bandwidths.drive_bytes_per_s:
        notes.append(
            "The model's file system has no direct I/O, so the speeds leave the drive out, "
            "and a run needs --source mmap."
        )
    if ram_disk := ram_disk_warning(model.paths):
        notes.append(ram_disk)
    if bandwidths.ram_bytes_per_s and probe_bytes(kernels.PROBE_BYTES) < kernels.PROBE_BYTES:
        notes.append("Little RAM is free, so the probes were small, and the CPU's caches may flatter them.")
    if plan.on_gpu and plan.traffic.ram:
        notes.append(_BEST_CASE)
    if plan.experts and not plan.experts.resident:
        notes.append(_ESTIMATED_HITS.format("synthetic models" if model.synthetic else "two real models"))
    predicted_s = plan.predicted_pass_s(bandwidths)
    roofline = plan.roofline(bandwidths)
    return Forecast(settings, plans, bandwidths, roofline, predicted_s, tuple(notes), bool(ram_disk))


def _refusals(model: Model, asked: Settings) -> list[str]:
    """What `open_engine` would say to these settings here and now."""
    try:
        make_plans(model, replace(leave_room_for_kv_cache(model, resolve(asked)), offload="stream"))
    except NtbenchError as error:
        return [f"A run would be refused here. {error.cause} {error.fix}"]
    return []


def _fill_in(model: Model, settings: Settings, gpu: machine.Gpu | None) -> tuple[Settings, list[str]]:
    on_gpu = gpu or settings.backend == "cuda" or settings.vram_bytes is not None
    if on_gpu and not gpu and settings.vram_bytes is None:
        raise machine.no_gpu_error("--backend cuda without --vram")
    free = {"RAM": usable_ram_bytes(), "VRAM": usable_vram_bytes(gpu) if gpu else None}
    if not on_gpu:
        try:
            whole = replace(settings, backend="cpu", ram_bytes=None)
            free["RAM"] = leave_room_for_kv_cache(model, whole).ram_bytes
        except NtbenchError:
            if settings.ram_bytes is None:  # a budget may describe another machine, and gets a note instead
                raise
    given = {"RAM": settings.ram_bytes, "VRAM": settings.vram_bytes}
    budgets = {memory: free[memory] if size is None else size for memory, size in given.items()}
    notes = [
        f"Only {format_size(usable)} of {memory} is usable here now; a run would keep to that."
        for memory, usable in free.items()
        if usable is not None and (budgets[memory] or 0) > usable
    ]
    if gpu and gpu.has_desktop:
        notes.append(
            f"A desktop runs on this card, so {format_size(DESKTOP_MARGIN_BYTES)} of VRAM stays free."
        )
    filled = replace(
        settings,
        backend="cuda" if on_gpu else "cpu",
        threads=settings.threads or machine.usable_cores(),
        vram_bytes=budgets["VRAM"],
        ram_bytes=budgets["RAM"],
    )
    return filled, notes


def _probe_host(model: Model, settings: Settings, bandwidths: Bandwidths) -> Bandwidths:
    """Add the bandwidths of the drive and the CPU, where the plan will use them."""
    assert settings.threads
    plan = make_plans(model, replace(settings, offload="stream")).model
    if plan.traffic.drive:
        bandwidths = replace(bandwidths, drive_bytes_per_s=drive_bandwidth(model, _QUICK_DRIVE_PROBE_S))
    if not plan.on_gpu or settings.offload != "stream":
        ram, cpu = ram_bandwidth(settings.threads), cpu_bandwidth(model, settings.threads)
        bandwidths = replace(bandwidths, ram_bytes_per_s=ram, cpu_bytes_per_s=cpu)
    return bandwidths


def _gpu_bandwidths(settings: Settings, gpu: machine.Gpu | None) -> tuple[Bandwidths, str]:
    """The PCIe and VRAM bandwidths, and where they come from."""
    if settings.backend == "cpu":
        return Bandwidths(), "The bandwidths come from short probes; --measure takes longer and is steadier."
    if gpu and (remembered := cached_gpu_bandwidths(gpu)):
        return remembered, "The PCIe and VRAM bandwidths were measured earlier; --measure times them again."
    card = gpu or _RTX_3090
    if not card.rated_pcie_bytes_per_s or not card.rated_vram_bytes_per_s:
        raise UnavailableError(f"The driver does not report the {card.name}'s bandwidths.", "Add --measure.")
    bandwidths = Bandwidths(
        link_bytes_per_s=_SHARE_OF_RATED_PCIE * card.rated_pcie_bytes_per_s,
        vram_bytes_per_s=_SHARE_OF_RATED_VRAM * card.rated_vram_bytes_per_s,
    )
    if gpu:
        origin = "PCIe and VRAM are estimated from the card's rating; --measure times them."
        if gpu.idle_lanes:
            origin += f" The link is only x{gpu.idle_lanes} while idle, and is taken to widen under load."
        return bandwidths, origin
    return bandwidths, f"There is no GPU here: the PCIe and VRAM bandwidths are assumed, for an {card.name}."
