"""What a repeat adds to its cell about a mixture's experts."""

from typing import Any

from ntbench.bench.workers.repeat import Sample
from ntbench.engine.llm import ExpertCounts
from ntbench.reports.result import Cell, ColdStart, ExpertCaches, ExpertShares, Measure

_MOVED = ("read", "uploaded", "spilled", "wasted")


def expert_fields(cell: Cell, sample: Sample, done: int) -> dict[str, Any]:
    """Shares and bytes are means over this repeat and the `done` before it."""
    plan, counts, warming = sample.plan.experts, sample.experts, sample.warming
    if not plan or not counts or not counts.asked:
        return {}

    def mean(earlier: object, values: dict[str, float]) -> dict[str, Any]:
        return {key: (getattr(earlier, key, new) * done + new) / (done + 1) for key, new in values.items()}

    def shares(earlier: ExpertShares | None, counts: ExpertCounts) -> ExpertShares:
        return ExpertShares(**mean(earlier, counts.shares() or {}))

    if not warming:
        return {"experts": shares(cell.experts, counts)}
    caches = cell.expert_caches
    cold = caches.cold_start if caches else None
    first_token_s, speed, hits = (
        (cold.first_token_s, cold.tokens_per_s, cold.experts) if cold else (None,) * 3
    )
    moved = {
        f"{way}_bytes_per_token": getattr(counts, f"{way}_bytes") / sample.timed_tokens for way in _MOVED
    }
    return {
        "experts": shares(cell.experts, counts),
        "expert_caches": ExpertCaches(
            vram_bytes=plan.vram_cache_bytes,
            ram_bytes=plan.ram_cache_bytes,
            vram_share=plan.held.vram,
            ram_share=plan.held.ram,
            total_bytes=plan.total_bytes,
            used_bytes_per_token=plan.token_bytes,
            warm_up_tokens=(*(caches.warm_up_tokens if caches else ()), warming.tokens),
            cold_start=ColdStart(
                first_token_s=Measure.extended(first_token_s, warming.cold_first_token_s),
                tokens_per_s=Measure.extended(speed, warming.cold_tokens_per_s),
                experts=shares(hits, warming.cold_counts),
            ),
            **mean(caches, moved),
        ),
    }
