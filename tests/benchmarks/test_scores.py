"""The drive workload at its full size. These need a quiet machine, 31 GB of disk and about 30 minutes."""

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


def rates_of(folder, output):
    """The drive's bandwidth at its best, and while the workload generates."""
    cell = comparison.compare(Request(drives=(folder,), repeats=1), output).result.cells[0]
    return (
        cell.drive_ceiling_bytes_per_s.median,
        cell.drive_bytes_per_token.measured * cell.decode_tokens_per_s.median,
    )


def test_a_disk_scores_the_same_twice_and_a_third_less_at_half_its_rate(
    models_folder, tmp_path, monkeypatch, target
):
    peak, generating = rates_of(models_folder, tmp_path)
    labels = {
        "first": "Folder A",
        f"held-to-{peak / 2:.0f}": "Half the peak rate (emulated)",
        f"held-to-{generating / 2:.0f}": "Half the workload's rate (emulated)",
        "second": "Folder B",
    }
    for name in labels:
        (models_folder / name).mkdir(exist_ok=True)
    preload = ["tests.benchmarks.throttled", jobs.__name__]
    monkeypatch.setattr(comparison, "Workers", lambda _, timeout_s: Workers(preload, timeout_s))
    request = Request(drives=tuple(models_folder / name for name in labels), labels=tuple(labels.values()))
    result = comparison.compare(request, models_folder / "drive-scores").result
    first, *halved, second = result.scores
    target("the peak rate, in GB/s", peak / 1e9)
    target("the workload's rate, in GB/s", generating / 1e9)
    target("minutes for each drive", result.elapsed_s / 60 / len(labels), at_most=10)
    target("peak RSS, in GB", max(cell.peak_rss_bytes for cell in result.cells) / 1e9, at_most=6)
    target("the second score over the first", second.value / first.value, at_least=1 / 1.05, at_most=1.05)
    for slow in halved:
        target(f"{slow.label} over the lower", slow.value / min(first.value, second.value), at_most=2 / 3)
    assert [(score.reason, score.limit) for score in result.scores] == [(None, "drive")] * len(labels)


def test_a_model_in_ram_gets_no_valid_score(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        [score] = comparison.compare(Request(drives=(Path(folder),)), tmp_path).result.scores
    assert not score.valid and score.reason.startswith(cautions.CACHED)


@pytest.mark.parametrize("model", SYSTEM.models, ids=lambda model: model.name)
def test_every_tensor_of_a_system_model_is_as_it_was_frozen(model, tmp_path):
    assert sampled_copy(model, tmp_path / "sparse.gguf").fingerprint == model.fingerprint
