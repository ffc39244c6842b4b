"""The NVIDIA driver and its cards, through NVML. No CUDA context is made."""

import ctypes
from collections.abc import Callable
from typing import Any

from ntbench.hostprep.host.facts import Nvidia, NvmlGpu


def _card(nvml: Any, handle: object) -> NvmlGpu:
    def ask(query: Callable[[object], Any], pick: Callable[[Any], Any] = int) -> Any:
        try:
            return pick(query(handle))
        except nvml.NVMLError:  # many queries are unsupported in virtual machines and under MIG
            return None

    return NvmlGpu(
        name=ask(nvml.nvmlDeviceGetName, str) or "NVIDIA GPU",
        address=ask(
            nvml.nvmlDeviceGetPciInfo, lambda pci: f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
        ),
        vram_bytes=ask(nvml.nvmlDeviceGetMemoryInfo, lambda memory: memory.total),
        bar1_bytes=ask(nvml.nvmlDeviceGetBAR1MemoryInfo, lambda memory: memory.bar1Total),
        compute_capability=ask(nvml.nvmlDeviceGetCudaComputeCapability, lambda pair: 10 * pair[0] + pair[1]),
        link_generation=ask(nvml.nvmlDeviceGetMaxPcieLinkGeneration),
        link_width=ask(nvml.nvmlDeviceGetCurrPcieLinkWidth),
        max_link_width=ask(nvml.nvmlDeviceGetMaxPcieLinkWidth),
    )


def describe() -> Nvidia:
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return Nvidia()
    import pynvml  # slow to import, so only once the driver is known to be there

    try:
        pynvml.nvmlInit()
        try:
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            cards = tuple(_card(pynvml, handle) for handle in handles)
            return Nvidia(pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlSystemGetCudaDriverVersion(), cards)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        return Nvidia(problem=str(error))
