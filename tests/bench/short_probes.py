"""Loaded by the tests' workers: the drive's ceiling is measured briefly, and the RAM's is given."""

from ntbench.engine.backends.cpu import kernels
from ntbench.engine.planning import probes

kernels.measure_memory_bandwidth = lambda threads, size_bytes: 20e9
probes._DRIVE_PROBE_S = 0.02
