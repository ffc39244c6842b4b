"""Keeps a GPU's measured bandwidths on disk, so that `plan` needs no CUDA context to use them."""

import json
import math
import zlib
from contextlib import suppress
from pathlib import Path

from ntbench.common.errors import NtbenchError
from ntbench.common.files import cache_folder, write_atomically
from ntbench.engine.planning import machine
from ntbench.engine.planning.roofline import Bandwidths


def _path(gpu: machine.Gpu) -> Path:
    identity = f"{gpu.name} {gpu.pci_address}"
    return cache_folder() / "rates" / f"{zlib.crc32(identity.encode()):08x}.json"


def cache_gpu_bandwidths(bandwidths: Bandwidths) -> None:
    if gpu := machine.find_gpu():
        with suppress(NtbenchError):  # a cache that cannot be written costs only a better forecast
            write_atomically(
                _path(gpu), json.dumps([bandwidths.link_bytes_per_s, bandwidths.vram_bytes_per_s])
            )


def cached_gpu_bandwidths(gpu: machine.Gpu) -> Bandwidths | None:
    """The PCIe and VRAM bandwidths that were last measured for this card in this slot."""
    with suppress(OSError, ValueError, TypeError):
        pcie, vram = map(float, json.loads(_path(gpu).read_bytes()))
        if 0 < pcie < math.inf and 0 < vram < math.inf:
            return Bandwidths(link_bytes_per_s=pcie, vram_bytes_per_s=vram)
    return None
