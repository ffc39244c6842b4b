"""Sizes the expert caches. Every token needs all the other weights, so those are placed first."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ntbench.engine.backends.memory import PAGE_BYTES
from ntbench.engine.gguf.tensor import Tensor
from ntbench.engine.models.ops import ExpertStacks
from ntbench.engine.planning.hit_rates import hit_rate
from ntbench.engine.planning.roofline import Traffic
from ntbench.engine.weights.experts.cache import FEWEST_SLOTS
from ntbench.engine.weights.experts.pool import PoolPlan


class TierShares(NamedTuple):
    """Shares of the experts, each in the fastest tier that has it."""

    vram: float
    ram: float
    drive: float


@dataclass(frozen=True)
class ExpertPlan:
    layers: tuple[ExpertStacks, ...]
    on_gpu: bool
    synthetic: bool
    pools: tuple[PoolPlan, ...] = ()  # none if every expert is resident
    cpu_share: float = 0.0  # of the misses in VRAM, which the CPU multiplies in place of an upload

    @property
    def resident(self) -> bool:
        return not self.pools

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for layer in self.layers for tensor in layer.tensors]

    @property
    def total_bytes(self) -> int:
        return sum(tensor.size_bytes for tensor in self.tensors)

    @property
    def token_bytes(self) -> int:
        """Of the experts that one token uses."""
        return sum(layer.config.used * layer.expert_bytes for layer in self.layers)

    @property
    def vram_cache_bytes(self) -> int:
        return sum(pool.vram_slots * pool.slot_bytes for pool in self.pools)

    @property
    def ram_cache_bytes(self) -> int:
        return sum(pool.ram_slots * pool.slot_bytes for pool in self.pools)

    @property
    def reads_the_drive(self) -> bool:
        """Whether it still does once RAM has been filled."""
        return any(pool.ram_slots < pool.experts for pool in self.pools)

    @property
    def held(self) -> TierShares:
        """Where RAM cannot hold every expert, it holds other ones than VRAM does."""
        if self.resident:
            return TierShares(float(self.on_gpu), float(not self.on_gpu), 0.0)
        count = sum(pool.experts for pool in self.pools)
        vram = sum(pool.vram_slots for pool in self.pools)
        either = sum(min(pool.experts, pool.vram_slots + pool.ram_slots) for pool in self.pools)
        return TierShares(min(1.0, vram / count), max(0, either - vram) / count, 1 - either / count)

    @property
    def expected_hits(self) -> TierShares:
        """An estimate of where a token finds its experts, once the caches are warm."""
        held, used_share = self.held, self.token_bytes / self.total_bytes
        vram, either = (hit_rate(share, used_share, self.synthetic) for share in (held.vram, 1 - held.drive))
        return TierShares(vram, max(0.0, either - vram), 1 - either)

    @property
    def expected_traffic(self) -> Traffic:
        hits, size = self.expected_hits, self.token_bytes
        drive = round(hits.drive * size)
        if not self.on_gpu:
            return Traffic(drive=drive, link=0, vram=0, ram=size)
        missed = round((1 - hits.vram) * size)
        on_cpu = round(self.cpu_share * missed)
        return Traffic(drive=drive, link=missed - on_cpu, vram=size - on_cpu, ram=on_cpu)


def smallest_cache_bytes(layers: Sequence[ExpertStacks]) -> int:
    """In each memory. The extra page is for alignment."""
    return sum(FEWEST_SLOTS * pool.slot_bytes for pool in _pools(layers)) + PAGE_BYTES if layers else 0


def plan_caches(
    experts: ExpertPlan,
    vram_bytes: int | None,
    ram_bytes: int,
    vram_share: float,
    ram_share: float,
) -> ExpertPlan:
    """Each memory holds the same share of every pool: at most the given one. Its budget must be enough."""
    pools = _pools(experts.layers)
    in_vram = [0] * len(pools) if vram_bytes is None else _slots(pools, vram_bytes, vram_share)
    in_ram = _slots(pools, ram_bytes, ram_share)
    sized = zip(pools, in_vram, in_ram, strict=True)
    return replace(
        experts, pools=tuple(replace(pool, vram_slots=vram, ram_slots=ram) for pool, vram, ram in sized)
    )


def _pools(layers: Sequence[ExpertStacks]) -> list[PoolPlan]:
    """A quantization's recipe gives some layers larger types, and one slot size for all would waste room."""
    alike = defaultdict(list)
    for layer in layers:
        alike[layer.config.slice_bytes, layer.config.count, layer.config.used].append(layer)
    return [PoolPlan(tuple(group)) for group in alike.values()]


def _slots(pools: Sequence[PoolPlan], budget_bytes: int, most_share: float) -> list[int]:
    spare_bytes = budget_bytes - PAGE_BYTES - sum(FEWEST_SLOTS * pool.slot_bytes for pool in pools)
    others = [max(0, pool.experts - FEWEST_SLOTS) for pool in pools]
    wanted_bytes = max(1, sum(count * pool.slot_bytes for count, pool in zip(others, pools, strict=True)))
    return [
        max(
            FEWEST_SLOTS,
            min(FEWEST_SLOTS + count * spare_bytes // wanted_bytes, int(min(1.0, most_share) * pool.experts)),
        )
        for count, pool in zip(others, pools, strict=True)
    ]
