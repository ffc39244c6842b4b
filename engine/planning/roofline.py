"""The least time that a pass can take, and the time that we expect it to take."""

import math
from collections import defaultdict
from dataclasses import dataclass
from operator import add
from typing import Literal, NamedTuple

from ntbench.engine.weights.split import balanced_share

# "link" is PCIe. Results and `plan --json` store these names, and the fields of `Bandwidths`.
Stage = Literal["drive", "link", "vram", "ram"]

# What the CUDA kernels reach beside the card's bandwidth: a share of it, and a fixed cost for each
# sublayer's small kernels. Both were fitted on an H100; docs/performance.md has the error on an H200.
_KERNEL_EFFICIENCY = 0.82
_SUBLAYER_OVERHEAD_S = 5.5e-6

# What a streamed dense model reaches of each stage's bandwidth, and the CPU's kernels of their speed while
# uploads run beside them. From the 70B on an H200.
_STREAM_EFFICIENCY = {"drive": 0.92, "link": 0.97}
_CPU_BESIDE_UPLOADS = 0.87
# With the CPU beside the GPU, Python launches each sublayer, and some pass activations back and forth.
_HAND_OVER_S = 100e-6

# A token's rows of a table are read side by side, before its pass. An SSD's latency, assumed.
TABLE_READ_S = 200e-6

# What a layer of experts adds: routing and its small kernels, and then asking a cache.
_GPU_EXPERT_LAYER_S = 25e-6
_GPU_CACHE_LAYER_S = 14e-6
_CPU_CACHE_LAYER_S = 500e-6  # with waking the threads that read and multiply
# The shares of their bandwidths that misses reach. A layer has only a few reads in flight.
_UPLOAD_EFFICIENCY = 0.9
_EXPERT_READ_EFFICIENCY = 0.75


@dataclass(frozen=True)
class Bandwidths:
    """None: the machine has no such part, or the part was not measured."""

    drive_bytes_per_s: float | None = None
    ram_bytes_per_s: float | None = None
    link_bytes_per_s: float | None = None
    vram_bytes_per_s: float | None = None
    cpu_bytes_per_s: float | None = None  # the CPU's kernels on this model's weights; no ceiling


class Traffic(NamedTuple):
    """The bytes that one pass moves through each stage. "ram" counts what the CPU multiplies."""

    drive: int
    link: int
    vram: int
    ram: int

    def plus(self, other: "Traffic") -> "Traffic":
        return Traffic(*map(add, self, other))


@dataclass(frozen=True)
class Roofline:
    """The stages run side by side, so a pass takes at least as long as its slowest."""

    stage_s: dict[Stage, float]

    @classmethod
    def of(cls, traffic: Traffic, bandwidths: Bandwidths) -> "Roofline":
        stages: tuple[tuple[Stage, int, float | None], ...] = (
            ("drive", traffic.drive, bandwidths.drive_bytes_per_s),
            ("link", traffic.link, bandwidths.link_bytes_per_s),
            ("vram", traffic.vram, bandwidths.vram_bytes_per_s),
            ("ram", traffic.ram, bandwidths.ram_bytes_per_s),
        )
        return cls({stage: size_bytes / speed for stage, size_bytes, speed in stages if size_bytes and speed})

    @property
    def bottleneck(self) -> Stage:
        return max(self.stage_s, key=self.stage_s.__getitem__)

    @property
    def pass_s(self) -> float:
        return max(self.stage_s.values())


def predict_pass_s(traffic: Traffic, sublayers: int, bandwidths: Bandwidths) -> float:
    """The roofline, with each stage at the speed that the engine reaches there."""
    compute_s = _gpu_s(traffic.vram, sublayers, bandwidths)
    if traffic.ram and bandwidths.cpu_bytes_per_s:
        shares_ram = traffic.link > traffic.drive  # a part of the RAM tier is uploaded
        compute_s += traffic.ram / bandwidths.cpu_bytes_per_s / (_CPU_BESIDE_UPLOADS if shares_ram else 1)
        compute_s += sublayers * _HAND_OVER_S if traffic.vram else 0
    stage_s = Roofline.of(traffic, bandwidths).stage_s
    return max(compute_s, *(time_s / _STREAM_EFFICIENCY.get(stage, 1) for stage, time_s in stage_s.items()))


def predict_experts_s(traffic: Traffic, layers: int, cached: bool, bandwidths: Bandwidths) -> float:
    """A layer's experts are not known until its router has run, so their stages follow each other."""
    stage_s = defaultdict(float, Roofline.of(traffic, bandwidths).stage_s)
    cpu_s = max(stage_s["ram"], traffic.ram / (bandwidths.cpu_bytes_per_s or math.inf))
    reading_s = stage_s["drive"] / _EXPERT_READ_EFFICIENCY
    if not traffic.vram:
        return reading_s + cpu_s + layers * cached * _CPU_CACHE_LAYER_S
    gpu_s = stage_s["link"] / _UPLOAD_EFFICIENCY + stage_s["vram"] / _KERNEL_EFFICIENCY
    return reading_s + max(gpu_s, cpu_s) + layers * (_GPU_EXPERT_LAYER_S + cached * _GPU_CACHE_LAYER_S)


def cpu_share(traffic: Traffic, sublayers: int, bandwidths: Bandwidths) -> float:
    """The share of the RAM tier that `--offload auto` should settle on. In `traffic` all is uploaded."""
    cpu, link = bandwidths.cpu_bytes_per_s or bandwidths.ram_bytes_per_s, bandwidths.link_bytes_per_s
    if not cpu or not link:
        raise ValueError("an automatic offload needs the bandwidths of the CPU and PCIe")
    ram_bytes, share = traffic.link - traffic.drive, 0.5
    rates = (_CPU_BESIDE_UPLOADS * cpu, _STREAM_EFFICIENCY["link"] * link)
    for _ in range(2):  # the GPU's own work depends a little on the share
        lead_s = (
            _gpu_s(traffic.vram - int(share * ram_bytes), sublayers, bandwidths) + sublayers * _HAND_OVER_S
        )
        share = balanced_share(ram_bytes, traffic.drive, *rates, lead_s)
    return share


def _gpu_s(vram_bytes: int, sublayers: int, bandwidths: Bandwidths) -> float:
    if not vram_bytes or not bandwidths.vram_bytes_per_s:
        return 0.0
    return vram_bytes / (_KERNEL_EFFICIENCY * bandwidths.vram_bytes_per_s) + sublayers * _SUBLAYER_OVERHEAD_S
