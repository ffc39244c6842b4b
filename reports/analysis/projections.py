"""What better hardware would give. Nothing here is a measurement."""

from collections.abc import Iterator
from dataclasses import dataclass

from ntbench.common.sizes import format_size
from ntbench.reports.analysis.cells import is_resident, speed_of
from ntbench.reports.analysis.study import Study
from ntbench.reports.result import Cell, RooflineRecord, Stage, TierBytes

WORTH_BUYING = 1.05
_NEARLY_DOUBLE = 1.05  # a tier meant for half the weights holds a few rows less than half
PARTS = ("a faster drive", "more PCIe bandwidth", "more RAM", "more VRAM", "faster RAM")


@dataclass(frozen=True)
class Projection:
    part: str
    amount: str
    tokens_per_s: float
    ratio: float


@dataclass(frozen=True)
class _Upgrade:
    part: str
    amount: str
    tiers: TierBytes
    doubled: Stage | None = None


def projections(study: Study, cell: Cell) -> list[Projection]:
    """The largest gain first."""
    tiers, roofline = cell.tier_bytes, cell.roofline
    if tiers is None or roofline is None or not any(roofline.stage_s.values()):
        return []
    on_gpu = cell.settings.backend == "cuda"
    at_limit = min(1, roofline.pass_s * speed_of(cell) / cell.tokens_per_pass)
    twin = study.resident_twin(cell)
    found = []
    for upgrade in _upgrades(cell, tiers, on_gpu):
        share = max(_roofline_share(roofline, tiers, upgrade, on_gpu), 1e-6)
        # More bandwidth shortens only the roofline's part of a pass. Moving fewer bytes shortens all of it.
        ratio = 1 / (1 - at_limit * (1 - share)) if upgrade.doubled else 1 / share
        if twin and upgrade.doubled != "ram":
            most = max(1, speed_of(twin) / speed_of(cell))
            fits = upgrade.tiers != tiers and is_resident(cell, upgrade.tiers)
            ratio = most if fits else min(ratio, most)
        found.append(Projection(upgrade.part, upgrade.amount, speed_of(cell) * ratio, ratio))
    return sorted(found, key=lambda projection: -projection.ratio)


def stage_bytes(tiers: TierBytes, on_gpu: bool) -> dict[Stage, int]:
    """The bytes that each stage moves in one pass."""
    if not on_gpu:
        return {"drive": tiers.drive, "ram": tiers.ram + tiers.drive}
    uploaded = tiers.drive + tiers.ram
    return {"drive": tiers.drive, "link": uploaded, "vram": uploaded + tiers.vram, "ram": tiers.cpu}


def _roofline_share(roofline: RooflineRecord, tiers: TierBytes, upgrade: _Upgrade, on_gpu: bool) -> float:
    """The upgraded roofline's time, as a share of the present one."""
    before, after = stage_bytes(tiers, on_gpu), stage_bytes(upgrade.tiers, on_gpu)
    stage_s = dict(roofline.stage_s)
    for stage in stage_s:
        stage_s[stage] *= after[stage] / before[stage] if before.get(stage) else 1
        stage_s[stage] /= 2 if stage == upgrade.doubled else 1
    return max(stage_s.values()) / max(roofline.stage_s.values())


def _upgrades(cell: Cell, tiers: TierBytes, on_gpu: bool) -> Iterator[_Upgrade]:
    drive, pcie, more_ram, more_vram, faster_ram = PARTS
    in_ram = tiers.ram + tiers.cpu
    yield _Upgrade(drive, "twice the bandwidth", tiers, "drive")
    added = _growth(cell.settings.ram_bytes or in_ram, tiers.drive)
    yield _Upgrade(more_ram, _amount(added), _placed(tiers, tiers.vram, in_ram + added))
    if on_gpu:
        yield _Upgrade(pcie, "twice the bandwidth", tiers, "link")
        added = _growth(cell.settings.vram_bytes or tiers.vram, in_ram + tiers.drive)
        left_in_ram = min(in_ram, in_ram + tiers.drive - added)
        yield _Upgrade(more_vram, _amount(added), _placed(tiers, tiers.vram + added, left_in_ram))
    if tiers.cpu or not on_gpu:
        yield _Upgrade(faster_ram, "twice the bandwidth", tiers, "ram")


def _growth(size_bytes: int, slower_bytes: int) -> int:
    """Bytes added by doubling a tier, at most those in slower tiers. An empty tier gets half of those."""
    if slower_bytes <= size_bytes * _NEARLY_DOUBLE:
        return slower_bytes
    return size_bytes or slower_bytes // 2


def _amount(added_bytes: int) -> str:
    return f"+{format_size(added_bytes)}" if added_bytes else "no weights left to add"


def _placed(tiers: TierBytes, vram: int, in_ram: int) -> TierBytes:
    """The CPU keeps its share of what is in RAM, and the rest stays on the drive."""
    cpu = in_ram * tiers.cpu // (tiers.ram + tiers.cpu) if tiers.cpu else 0
    drive = tiers.vram + tiers.ram + tiers.cpu + tiers.drive - vram - in_ram
    return tiers.model_copy(update={"vram": vram, "ram": in_ram - cpu, "cpu": cpu, "drive": drive})
