"""Reads a GPU's sensors. Whatever a card or its driver does not offer is None."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import pynvml

# The power cap is left out: a loaded card is meant to sit at it.
_SLOWDOWNS = {
    pynvml.nvmlClocksEventReasonSwThermalSlowdown: "heat",
    pynvml.nvmlClocksEventReasonHwThermalSlowdown: "heat",
    pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown: "the power supply's brake",
    pynvml.nvmlClocksEventReasonHwSlowdown: "a hardware slowdown",
}


@dataclass(frozen=True)
class GpuReading:
    load_percent: float | None = None
    power_w: float | None = None
    energy_j: float | None = None  # a running count
    clock_mhz: float | None = None
    temperature_c: float | None = None
    used_bytes: float | None = None
    link: tuple[int, int] | None = None  # PCIe generation and lanes
    slowdowns: frozenset[str] = frozenset()


class GpuSensors:
    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._missing: set[Any] = set()

    def read(self) -> GpuReading:
        load = self._ask(pynvml.nvmlDeviceGetUtilizationRates)
        memory = self._ask(pynvml.nvmlDeviceGetMemoryInfo)
        milliwatts = self._ask(pynvml.nvmlDeviceGetPowerUsage)
        millijoules = self._ask(pynvml.nvmlDeviceGetTotalEnergyConsumption)
        generation = self._ask(pynvml.nvmlDeviceGetCurrPcieLinkGeneration)
        lanes = self._ask(pynvml.nvmlDeviceGetCurrPcieLinkWidth)
        reasons = self._ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons) or 0
        return GpuReading(
            load_percent=load.gpu if load else None,
            power_w=milliwatts / 1000 if milliwatts else None,
            energy_j=millijoules / 1000 if millijoules else None,
            clock_mhz=self._ask(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM),
            temperature_c=self._ask(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
            used_bytes=memory.used if memory else None,
            link=(generation, lanes) if generation and lanes else None,
            slowdowns=frozenset(name for bit, name in _SLOWDOWNS.items() if reasons & bit),
        )

    def _ask(self, query: Any, *arguments: int) -> Any:
        if query in self._missing:
            return None
        try:
            return query(self._handle, *arguments)
        except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound):
            self._missing.add(query)
        except pynvml.NVMLError:
            pass
        return None


@contextmanager
def open_sensors(pci_address: str | None) -> Iterator[GpuSensors | None]:
    """The card is found by its address, since NVML and CUDA number the cards differently."""
    with ExitStack() as stack:
        sensors = None
        if pci_address:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                stack.callback(pynvml.nvmlShutdown)
                sensors = _sensors_at(pci_address)
        yield sensors


def _sensors_at(pci_address: str) -> GpuSensors | None:
    with suppress(pynvml.NVMLError):
        return GpuSensors(pynvml.nvmlDeviceGetHandleByPciBusId(pci_address))
    # In a virtual machine the two may disagree on the address of the only card.
    return GpuSensors(pynvml.nvmlDeviceGetHandleByIndex(0)) if pynvml.nvmlDeviceGetCount() == 1 else None
