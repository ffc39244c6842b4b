"""The drive workload at its full size. These need a quiet machine, 24 GB of disk and about 35 minutes."""

import tempfile
from pathlib import Path

import pytest

from ntbench.bench import comparison
from ntbench.bench.request import Request
from ntbench.bench.results import cautions
from ntbench.bench.workers import jobs
from ntbench.bench.workers.pool import Workers
from ntbench.bench.workloads import SYSTEM
from tests.bench.frozen_bytes import sampled_copy


def one_round(folder, output):
    return comparison.compare(Request(drives=(folder,), repeats=1), output).result.cells[0]


@pytest.fixture
def scores_of(models_folder, tmp_path, monkeypatch, target):
    """Compares folders of one disk, given as names and their labels."""
    preload = ["tests.benchmarks.throttled", jobs.__name__]
    monkeypatch.setattr(comparison, "Workers", lambda _, timeout_s: Workers(preload, timeout_s))

    def compare(labels):
        folders = tuple(models_folder / name for name in labels)
        for folder in folders:
            folder.mkdir(exist_ok=True)
        request = Request(drives=folders, labels=tuple(labels.values()))
        result = comparison.compare(request, tmp_path / "scores").result
        target("minutes for each drive", result.elapsed_s / 60 / len(labels), at_most=10)
        target("peak RSS, in GB", max(cell.peak_rss_bytes for cell in result.cells) / 1e9, at_most=6)
        assert [(score.reason, score.limit) for score in result.scores] == [(None, "drive")] * len(labels)
        return [score.value for score in result.scores]

    return compare


def test_a_disk_scores_the_same_twice_and_a_third_less_at_half_its_peak_rate(
    models_folder, tmp_path, scores_of, target
):
    peak = one_round(models_folder, tmp_path).drive_ceiling_bytes_per_s.median
    target("the peak rate, in GB/s", peak / 1e9)
    first, halved, second = scores_of(
        {"first": "A", f"held-to-{peak / 2:.0f}": "Half the peak rate (emulated)", "second": "B"}
    )
    target("the second score over the first", second / first, at_least=1 / 1.05, at_most=1.05)
    target("the score at half the rate over the lower", halved / min(first, second), at_most=2 / 3)


def test_a_disk_scores_a_third_less_at_half_the_rate_of_the_workloads_reads(
    models_folder, tmp_path, scores_of, target
):
    cell = one_round(models_folder, tmp_path)
    rate = cell.drive_bytes_per_token.measured * cell.decode_tokens_per_s.median
    target("the workload's rate, in GB/s", rate / 1e9)
    whole, halved = scores_of({"first": "No limit", f"held-to-{rate / 2:.0f}": "Half the rate (emulated)"})
    target("the score at half the rate over the other", halved / whole, at_most=2 / 3)


def test_a_model_in_ram_gets_no_valid_score(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        [score] = comparison.compare(Request(drives=(Path(folder),)), tmp_path).result.scores
    assert not score.valid and score.reason.startswith(cautions.CACHED)


@pytest.mark.parametrize("model", SYSTEM.models, ids=lambda model: model.name)
def test_every_tensor_of_a_system_model_is_as_it_was_frozen(model, tmp_path):
    assert sampled_copy(model, tmp_path / "sparse.gguf").fingerprint == model.fingerprint
