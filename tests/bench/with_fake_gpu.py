"""Loaded by the tests' workers: they find the fake GPU."""

import pytest

from tests.engine.fake_gpu import FakeGpu

FakeGpu.measure_memory_bandwidth = lambda gpu, most_bytes: 900e9
FakeGpu().install(pytest.MonkeyPatch())
