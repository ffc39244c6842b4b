"""What watching a cell costs it."""

import statistics
import time

from ntbench.bench.telemetry.nvml import open_sensors
from ntbench.bench.telemetry.sensors import Recorder
from ntbench.bench.workers import jobs
from ntbench.bench.workers.pool import Workers
from ntbench.bench.workers.repeat import ModelFile, Repeat
from ntbench.engine.models import open_model
from ntbench.engine.planning.budgets import resolve
from ntbench.engine.planning.machine import find_gpu
from ntbench.engine.planning.roofline import Bandwidths
from ntbench.engine.settings import Settings
from tests.models import smollm2

PAIRS = 20


def test_telemetry_costs_under_a_percent(benchmark, target):
    """The parent's CPU time bounds the cost: at worst, every thread of the cell waits for all of it."""
    model, gpu = ModelFile.of(open_model(smollm2("q8_0"))), find_gpu()
    repeat = Repeat(model, resolve(Settings()), Bandwidths(), None, tuple(range(8)), 2000, 1.0, 0, False)
    ratios, shares = [], []

    def speed(watch):
        began_s, cpu_s = time.perf_counter(), time.process_time()
        sample = workers.run(repeat, watch=watch)
        if watch:
            shares.append((time.process_time() - cpu_s) / (time.perf_counter() - began_s))
        return sample.timed_tokens / sample.decode_s

    def pair():
        order = (False, True) if len(ratios) % 2 else (True, False)
        speeds = {watched: speed(Recorder(sensors, (), ()) if watched else None) for watched in order}
        ratios.append(speeds[True] / speeds[False])

    with Workers([jobs.__name__], 60) as workers, open_sensors(gpu and gpu.pci_address) as sensors:
        benchmark.pedantic(pair, rounds=PAIRS)
    target("the watching parent's share of one core", statistics.median(shares), at_most=0.01)
    target("decode speed, watched over unwatched", statistics.median(ratios))
    target("its standard error", 1.25 * statistics.stdev(ratios) / PAIRS**0.5)
