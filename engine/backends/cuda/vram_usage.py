"""How much VRAM this process holds, as the driver counts it."""

import os
from collections.abc import Callable
from typing import Any

import pynvml


class VramUsage:
    """Create it before the CUDA context, so that the baseline does not include the context."""

    def __init__(self, pci_address: str) -> None:
        self._pci_address = pci_address
        self._others_bytes = self._query(_used_bytes)

    def held_bytes(self) -> int | None:
        """None without NVML."""
        if own_bytes := self._query(_own_bytes):
            return own_bytes
        # In a container or under WSL, NVML does not know this process: count the growth in used VRAM instead.
        used_bytes = self._query(_used_bytes)
        if used_bytes is None or self._others_bytes is None:
            return None
        return used_bytes - self._others_bytes

    def _query(self, query: Callable[[Any], int]) -> int | None:
        try:
            pynvml.nvmlInit()
            try:
                return query(pynvml.nvmlDeviceGetHandleByPciBusId(self._pci_address))
            finally:
                pynvml.nvmlShutdown()
        except pynvml.NVMLError:
            return None


def _used_bytes(card: Any) -> int:
    return int(pynvml.nvmlDeviceGetMemoryInfo(card).used)


def _own_bytes(card: Any) -> int:
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
    return sum(process.usedGpuMemory or 0 for process in processes if process.pid == os.getpid())
