"""Matmuls that run while their caller does something else."""

import time
from dataclasses import replace

import numpy as np
import pytest

from ntbench.engine.backends.base import WeightRows
from ntbench.engine.backends.cpu import kernels
from ntbench.engine.backends.cpu.background import BackgroundMatmuls, PreparedMatmul
from ntbench.engine.backends.memory import HostBuffer
from ntbench.engine.gguf.formats import FORMATS
from tests.engine.backends import blocks

DATA = blocks.random_blocks("Q4_K", 1000, 512)
WEIGHTS = [WeightRows(DATA.ctypes.data, FORMATS["Q4_K"], 1000, 512, 0)]


def start(matmuls, seed):
    x = np.random.default_rng(seed).standard_normal((1 + seed % 2, 512), np.float32)
    expected, out, done = (
        np.empty((len(x), 1000), np.float32),
        np.empty((len(x), 1000), np.float32),
        np.zeros(1, np.uint32),
    )
    kernels.matmul(x, WEIGHTS, expected, 1)
    matmuls.start(PreparedMatmul(WEIGHTS), x, out, done)
    return expected, out, done


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_it_ends_and_says_so_with_no_help_from_its_caller(threads):
    matmuls = BackgroundMatmuls(threads, exact=False)
    for seed in range(20):
        expected, out, done = start(matmuls, seed)
        deadline_s = time.monotonic() + 30
        while not done[0] and time.monotonic() < deadline_s:
            time.sleep(0)
        assert done[0]
        assert np.array_equal(out, expected)
    matmuls.finish()
    assert matmuls.busy_s > 0


def test_reading_ahead_survives_a_change_of_order_and_freed_weights():
    matmuls, x = BackgroundMatmuls(3, exact=False), np.ones((1, 512), np.float32)
    memory = HostBuffer(DATA.nbytes)
    kept, freed = PreparedMatmul(WEIGHTS), PreparedMatmul([replace(WEIGHTS[0], address=memory.address)])
    expected, out = np.empty((2, 1, 1000), np.float32)
    kernels.matmul(x, WEIGHTS, expected, 1)
    for matmul in (kept, freed):
        matmuls.start(matmul, x, out, done := np.zeros(1, np.uint32))
        matmuls.finish()
    del memory
    assert kept.following is freed.op
    matmuls.start(kept, x, out, done)
    matmuls.finish()
    assert np.array_equal(out, expected)


def test_another_job_for_the_pool_ends_it_first():
    matmuls = BackgroundMatmuls(3, exact=False)
    for seed in range(50):
        expected, out, done = start(matmuls, seed)
        kernels.matmul(np.ones((1, 512), np.float32), WEIGHTS, np.empty((1, 1000), np.float32), 2)
        assert done[0]
        assert np.array_equal(out, expected)
