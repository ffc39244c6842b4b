"""Stands in for libnvidia-ml beneath pynvml, so that pynvml's own wrappers and structures are used."""

import time

import pynvml

ADDRESS = "00000000:01:00.0"
WATTS = 300


def install(monkeypatch, *, unsupported=(), reasons=0, answers=None):
    """Returns the names of the functions that were called, as they are called."""
    calls = []

    def fill(name, arguments):
        values = {
            "nvmlDeviceGetUtilizationRates": {"gpu": 87},
            "nvmlDeviceGetMemoryInfo": {"used": 5 * 2**30},
            "nvmlDeviceGetPowerUsage": {"value": 250_000},
            "nvmlDeviceGetTotalEnergyConsumption": {"value": int(time.perf_counter() * WATTS * 1000)},
            "nvmlDeviceGetCurrPcieLinkGeneration": {"value": 4},
            "nvmlDeviceGetCurrPcieLinkWidth": {"value": 16},
            "nvmlDeviceGetCurrentClocksEventReasons": {"value": reasons},
            "nvmlDeviceGetClockInfo": {"value": 1695},
            "nvmlDeviceGetTemperature": {"value": 71},
            "nvmlDeviceGetCount_v2": {"value": 2},
            **(answers or {}),
        }
        for field, value in values.get(name, {}).items():
            setattr(arguments[-1]._obj, field, value)

    def function(name):
        def call(*arguments):
            calls.append(name)
            if name in unsupported:
                return pynvml.NVML_ERROR_NOT_SUPPORTED
            if name == "nvmlDeviceGetHandleByPciBusId_v2" and arguments[0].value != ADDRESS.encode():
                return pynvml.NVML_ERROR_NOT_FOUND
            fill(name, arguments)
            return pynvml.NVML_SUCCESS

        return call

    monkeypatch.setattr(pynvml, "_LoadNvmlLibrary", lambda: None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", function)
    return calls
