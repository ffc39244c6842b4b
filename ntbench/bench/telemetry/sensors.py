"""Reads sensors while a worker runs. It does so from the parent, where it cannot hold the worker's GIL."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil

from ntbench.bench.telemetry.nvml import GpuReading, GpuSensors
from ntbench.bench.workers.repeat import Sample
from ntbench.common.temperature import TEMPERATURE_PERIOD_S, TemperatureLog
from ntbench.reports.result import DriveRecord, Telemetry

_PERIOD_S = 0.24
# NVML's energy counter moves in steps of up to 0.1 s, so a shorter stretch says nothing.
_SHORTEST_ENERGY_S = 0.45


@dataclass(frozen=True)
class Reading:
    time_s: float
    cpu_s: float
    read_bytes: int | None
    gpu: GpuReading


class Recorder:
    """The `Watch` of one repeat. `thermometers` are the hwmon `temp1_input` files of its drives."""

    def __init__(
        self, gpu: GpuSensors | None, drives: Sequence[DriveRecord], thermometers: Sequence[Path]
    ) -> None:
        self.drives = drives
        self.readings: list[Reading] = []
        self._gpu = gpu
        self._logs = {path: TemperatureLog(_celsius(path.with_name("temp1_max"))) for path in thermometers}
        self._temperature_due_s = 0.0
        self._task = ""

    def __call__(self, worker: psutil.Process, task: str) -> None:
        now_s = time.perf_counter()
        if self.readings and task == self._task and now_s - self.readings[-1].time_s < _PERIOD_S:
            return
        self._task = task
        gpu = self._gpu.read() if self._gpu else GpuReading()
        cpu_s = sum(worker.cpu_times()[:2])
        self.readings.append(Reading(now_s, cpu_s, _read_bytes(worker), gpu))
        if now_s >= self._temperature_due_s:
            self._temperature_due_s = now_s + TEMPERATURE_PERIOD_S
            for path, log in self._logs.items():
                if (celsius := _celsius(path)) is not None:
                    log.readings.append((now_s, celsius))

    def during(self, sample: Sample) -> list[Reading]:
        start_s, end_s = sample.window_s
        return [reading for reading in self.readings if start_s <= reading.time_s <= end_s]

    def joules_per_token(self, sample: Sample) -> float | None:
        inside = self.during(sample)
        if not inside or (span_s := inside[-1].time_s - inside[0].time_s) < _SHORTEST_ENERGY_S:
            return None
        first_j, last_j = inside[0].gpu.energy_j, inside[-1].gpu.energy_j
        powers = [reading.gpu.power_w for reading in inside if reading.gpu.power_w]
        if first_j and last_j and last_j > first_j:
            powers = [(last_j - first_j) / span_s]
        return sum(powers) / len(powers) * sample.decode_s / sample.timed_tokens if powers else None

    def link_under_load(self) -> str | None:
        """The best that was seen: an idle card drops to the first generation."""
        links = [reading.gpu.link for reading in self.readings if reading.gpu.link]
        return "PCIe {}.0 x{}".format(*max(links)) if links else None

    def drive_limit_c(self, sample: Sample) -> float | None:
        """The warning temperature, if a drive reached it."""
        return next((log.warning_c for log in self._temperatures(sample) if log.overheated), None)

    def _temperatures(self, sample: Sample) -> list[TemperatureLog]:
        return [*self._logs.values(), *sample.temperatures]

    def series(self, sample: Sample, most: int, *, kernel_sees_drive: bool) -> Telemetry | None:
        spaced = self.readings[:1]
        for reading in self.readings:  # the kernel counts CPU time in ticks, too coarse for short steps
            if reading.time_s - spaced[-1].time_s >= _PERIOD_S / 2:
                spaced.append(reading)
        if len(spaced) < 2:
            return None
        points = spaced[:: math.ceil(len(spaced) / most)]

        def levels(value: Callable[[Reading], float | None]) -> tuple[float | None, ...]:
            return _unless_empty(value(reading) for reading in points[1:])

        def slopes(count: Callable[[Reading], float | None]) -> tuple[float | None, ...]:
            return _unless_empty(_slope(count(a), count(b), b.time_s - a.time_s) for a, b in pairwise(points))

        return Telemetry(
            time_s=tuple(round(reading.time_s - points[0].time_s, 3) for reading in points[1:]),
            gpu_load_percent=levels(lambda reading: reading.gpu.load_percent),
            gpu_power_w=levels(lambda reading: reading.gpu.power_w),
            gpu_clock_mhz=levels(lambda reading: reading.gpu.clock_mhz),
            gpu_temperature_c=levels(lambda reading: reading.gpu.temperature_c),
            vram_used_bytes=levels(lambda reading: reading.gpu.used_bytes),
            drive_temperature_c=levels(lambda reading: _hottest(self._temperatures(sample), reading.time_s)),
            cpu_cores_busy=slopes(lambda reading: reading.cpu_s),
            drive_bytes_per_s=slopes(
                lambda reading: (
                    reading.read_bytes if kernel_sees_drive else _completed(sample, reading.time_s)
                )
            ),
        )


def _completed(sample: Sample, time_s: float) -> float | None:
    """The drive's own count, which the worker notes after each pass."""
    times = [step.ended_s for step in sample.passes]
    counts = [step.drive_bytes for step in sample.passes]
    return float(np.interp(time_s, times, counts)) if times[0] <= time_s <= times[-1] else None


def _slope(early: float | None, late: float | None, elapsed_s: float) -> float | None:
    return None if early is None or late is None else round(max(0.0, late - early) / elapsed_s, 3)


def _unless_empty(values: Iterable[float | None]) -> tuple[float | None, ...]:
    series = tuple(values)
    return series if any(value is not None for value in series) else ()


def _read_bytes(worker: psutil.Process) -> int | None:
    with suppress(psutil.AccessDenied, AttributeError, OSError):  # a kernel may lack I/O accounting
        return int(worker.io_counters().read_bytes)
    return None


def _celsius(path: Path) -> float | None:
    with suppress(OSError, ValueError):
        return int(path.read_text()) / 1000
    return None


def _hottest(logs: Iterable[TemperatureLog], time_s: float) -> float | None:
    return max(filter(None, (log.celsius_at(time_s) for log in logs)), default=None)
