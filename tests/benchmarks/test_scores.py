"""The drive workload at its full size. These need a quiet machine, 24 GB of disk and about 25 minutes."""

import statistics
import tempfile
from pathlib import Path

import pytest

from ntbench.bench import comparison
from ntbench.bench.request import Request
from ntbench.bench.results import cautions
from ntbench.bench.workers import jobs
from ntbench.bench.workers.pool import Workers
from ntbench.bench.workloads import DRIVE, SYSTEM
from ntbench.engine.models import open_model
from ntbench.engine.planning import drive_ceiling
from tests.bench.frozen_bytes import sampled_copy


@pytest.fixture
def half_rate(models_folder, monkeypatch):
    """Emulates a drive with half of this one's bandwidth, and returns that limit."""
    with tempfile.TemporaryDirectory(dir=models_folder) as folder:
        DRIVE.models[0].write(path := Path(folder, "probe.gguf"))
        limit = statistics.median(drive_ceiling(open_model(path)) for _ in range(5)) / 2
    monkeypatch.setenv("NTBENCH_TEST_READ_RATE", str(limit))
    preload = ["tests.benchmarks.throttled", jobs.__name__]
    monkeypatch.setattr(comparison, "Workers", lambda _, timeout_s: Workers(preload, timeout_s))
    return limit


def test_a_disk_scores_the_same_twice_and_a_third_less_at_half_its_rate(models_folder, half_rate, target):
    labels = {"first": "Folder A", "slow": "Half rate (emulated)", "second": "Folder B"}
    for name in labels:
        (models_folder / name).mkdir(exist_ok=True)
    request = Request(drives=tuple(models_folder / name for name in labels), labels=tuple(labels.values()))
    result = comparison.compare(request, models_folder / "drive-scores").result
    first, slow, second = result.scores
    target("the limit, in GB/s", half_rate / 1e9)
    target("minutes for each drive", result.elapsed_s / 60 / len(labels), at_most=10)
    target("peak RSS, in GB", max(cell.peak_rss_bytes for cell in result.cells) / 1e9, at_most=6)
    target("the second score over the first", second.value / first.value, at_least=1 / 1.05, at_most=1.05)
    target("half rate over the lower of them", slow.value / min(first.value, second.value), at_most=2 / 3)
    assert [(score.reason, score.limit) for score in result.scores] == [(None, "drive")] * 3


def test_a_model_in_ram_gets_no_valid_score(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        [score] = comparison.compare(Request(drives=(Path(folder),)), tmp_path).result.scores
    assert not score.valid and score.reason.startswith(cautions.CACHED)


@pytest.mark.parametrize("model", SYSTEM.models, ids=lambda model: model.name)
def test_every_tensor_of_a_system_model_is_as_it_was_frozen(model, tmp_path):
    assert sampled_copy(model, tmp_path / "sparse.gguf").fingerprint == model.fingerprint
