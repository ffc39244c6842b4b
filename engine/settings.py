"""The choices that a user makes for one run of a model."""

from dataclasses import dataclass
from typing import Literal

from ntbench.engine.models.model import Sublayer

BackendName = Literal["cpu", "cuda"]
# "staged" is `direct` on a staged drive that the kernel still has: the fair trial for "nvme".
SourceName = Literal["mmap", "mmap-advised", "direct", "staged", "nvme"]
STAGED_SOURCES = ("staged", "nvme")
Offload = Literal["stream", "cpu", "auto"]


@dataclass(frozen=True)
class Settings:
    backend: BackendName | None = None  # None: CUDA where there is an NVIDIA GPU
    threads: int | None = None  # None: the physical cores that this process may use
    vram_bytes: int | None = None  # all that the process holds on the card; None: what is free
    ram_bytes: int | None = None  # the weights and the ring in host memory; None: what is free
    # The most that the resident and the RAM tier may hold, as shares of the bytes in a pass.
    # They let a benchmark stream a model that would fit. On the CPU the RAM tier is the resident one.
    resident_share: float = 1.0
    ram_share: float = 1.0
    source: SourceName = "direct"
    offload: Offload = "stream"
    context: int = 2048
    batch: int = 512
    skipped: frozenset[Sublayer] = frozenset()
    exact: bool = False
