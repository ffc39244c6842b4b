"""Opening a model, and writing a synthetic one."""

import json
import os
import subprocess
import time

import gguf

from ntbench.engine.models import open_model
from ntbench.engine.synth.recipes import synthetic_bytes, write_synthetic
from tests import needs
from tests.models import tiny_model


def evict(path):
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def test_opening_a_cold_file_with_a_70bs_header(benchmark, target, tmp_path):
    path = tiny_model(tmp_path / "model.gguf", layers=80, hidden=1024, vocabulary=128256)
    benchmark.pedantic(open_model, [path], setup=lambda: evict(path), rounds=5)
    started = time.perf_counter()
    gguf.GGUFReader(path)
    reader_s = time.perf_counter() - started
    target("seconds", benchmark.stats.stats.median)
    target("speed against gguf's reader", reader_s / benchmark.stats.stats.median, at_least=10)


def test_synth_against_the_drives_write_rate(benchmark, target, models_folder):
    path, size_bytes = models_folder / "written.gguf", synthetic_bytes("8b", "Q4_K_M", 12)
    job = "--name=write --rw=write --bs=8M --direct=1 --ioengine=libaio --iodepth=12 --end_fsync=1"
    command = [
        needs.program("fio"),
        *job.split(),
        f"--filename={path}",
        f"--size={size_bytes}",
        "--output-format=json",
    ]
    drive_bandwidth = json.loads(subprocess.check_output(command))["jobs"][0]["write"]["bw_bytes"]
    benchmark.pedantic(write_synthetic, [path, "8b", "Q4_K_M", 12], setup=path.unlink, rounds=3)
    path.unlink()
    rate = size_bytes / benchmark.stats.stats.median
    target("GB/s", rate / 1e9)
    target("share of fio's rate", rate / drive_bandwidth, at_least=0.7)
