"""`ntbench plan`: the placement and the expected speed, without loading the model."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ntbench.cli import options
from ntbench.common.sizes import format_rate, format_size

if TYPE_CHECKING:
    from ntbench.engine.models import Model
    from ntbench.engine.planning import ExpertPlan, Forecast

_TIER_NAMES = {"vram": "VRAM", "ram": "RAM", "cpu": "RAM, on the CPU", "drive": "Drive"}
_STAGE_NAMES = {"drive": "the drive", "link": "the PCIe link", "vram": "VRAM", "ram": "RAM"}
_HITS = {"vram": "vram_hits", "ram": "ram_hits", "drive": "drive_reads"}


def command(
    model: options.Model,
    backend: options.Backend = None,
    threads: options.Threads = None,
    vram: options.Vram = None,
    ram: options.Ram = None,
    offload: options.Offload = None,
    context: options.Context = None,
    measure: Annotated[
        bool, typer.Option("--measure", help="Measure every bandwidth in full first.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Show where a model's weights would be kept, and how fast it should run."""
    from ntbench.cli import terminal
    from ntbench.engine.models import open_model
    from ntbench.engine.planning import make_forecast

    settings = options.settings(
        backend=backend, threads=threads, vram=vram, ram=ram, offload=offload, context=context
    )
    opened = open_model(model)
    with terminal.progress_bars() as progress:
        document = _document(opened, make_forecast(opened, settings, measure=measure, progress=progress))
    if as_json:
        terminal.print_json(document)
    else:
        _print(document)


def _document(model: "Model", forecast: "Forecast") -> dict[str, Any]:
    from ntbench.hostprep.doctor.description import describe_storage

    plan, settings, notes = forecast.plans.model, forecast.settings, list(forecast.notes)
    if plan.reads_the_drive and (storage := describe_storage(model.paths[0])).encrypted:
        notes.append(f"The model is on {storage.file_system}, so the drive's bandwidth includes decryption.")
    return {
        "model": model.name,
        "quantization": model.quantization,
        "synthetic": model.synthetic,
        "backend": settings.backend,
        "context": min(settings.context, model.config.context),
        "budget_bytes": {"vram": settings.vram_bytes, "ram": settings.ram_bytes},
        "tier_bytes": {tier: plan.kept_bytes(tier) for tier in ("vram", "ram", "cpu", "drive")},
        "ring_bytes": {"vram": plan.vram_ring_bytes, "ram": plan.host_ring_bytes},
        "reserved_vram_bytes": forecast.plans.reserved_vram_bytes,
        "rates": asdict(forecast.bandwidths),
        "stage_s": forecast.roofline.stage_s,
        "bottleneck": forecast.roofline.bottleneck,
        "roofline_tokens_per_s": 1 / forecast.roofline.pass_s,
        "predicted_tokens_per_s": 1 / forecast.predicted_pass_s,
        "on_ram_disk": forecast.on_ram_disk,
        "notes": notes,
    } | (_experts(plan.experts) if plan.experts else {})


def _experts(experts: "ExpertPlan") -> dict[str, Any]:
    return {
        "experts": dict(zip(_HITS.values(), experts.expected_hits, strict=True)),
        "expert_bytes": {"total": experts.total_bytes, "token": experts.token_bytes},
        "expert_cache_bytes": {"vram": experts.vram_cache_bytes, "ram": experts.ram_cache_bytes},
    }


def _print(plan: dict[str, Any]) -> None:
    from rich.table import Column, Table

    from ntbench.cli import terminal
    from ntbench.reports.wording import figure, plain

    tier_names, stage_names = dict(_TIER_NAMES), dict(_STAGE_NAMES)
    if plan["on_ram_disk"]:
        tier_names["drive"], stage_names["drive"] = "RAM disk", "the RAM disk"
    pass_bytes = sum(plan["tier_bytes"].values())
    experts = plan.get("experts")
    names = ("Weights", "Share", "Ring", "Budget", *(("Expert cache", "Hits, estimated") if experts else ()))
    headers = (Column(name, justify="right") for name in names)
    tiers = Table("Tier", *headers, box=None, pad_edge=False)
    for tier, size_bytes in plan["tier_bytes"].items():
        ring, budget = plan["ring_bytes"].get(tier), plan["budget_bytes"].get(tier)
        if size_bytes or budget is not None or tier == "drive":
            sizes = [format_size(size) if size else "" for size in (ring, budget)]
            if experts:
                cache = plan["expert_cache_bytes"].get(tier)
                sizes += [format_size(cache) if cache else "", f"{experts[_HITS[tier]]:.1%}"]
            tiers.add_row(tier_names[tier], format_size(size_bytes), f"{size_bytes / pass_bytes:.0%}", *sizes)
    headers = (Column(name, justify="right") for name in ("Bandwidth", "Time a token"))
    stages = Table("Stage", *headers, box=None, pad_edge=False)
    for stage, elapsed_s in plan["stage_s"].items():
        rate = format_rate(plan["rates"][f"{stage}_bytes_per_s"])
        stages.add_row(stage_names[stage].removeprefix("the "), rate, f"{elapsed_s * 1000:,.1f} ms")

    kind = plan["quantization"] + (", synthetic" if plan["synthetic"] else "")
    output = terminal.console()
    output.print(
        f"{plain(plan['model'])} ({kind}) on {plan['backend']}, with a context of {plan['context']} tokens"
    )
    output.print("", tiers, "", stages, "")
    if experts:
        used, total = (format_size(plan["expert_bytes"][key]) for key in ("token", "total"))
        output.print(f"A token uses {used} of the {total} of experts, and all the other weights.")
    if plan["reserved_vram_bytes"]:
        reserved = format_size(plan["reserved_vram_bytes"])
        output.print(f"The CUDA context, the KV cache and activations take {reserved} of the VRAM budget.")
    roofline, predicted = figure(plan["roofline_tokens_per_s"]), figure(plan["predicted_tokens_per_s"])
    output.print(f"Roofline: {roofline} tokens/s, bound by {stage_names[plan['bottleneck']]}.")
    output.print(f"Predicted: {predicted} tokens/s.")
    for note in plan["notes"]:
        output.print(note)
