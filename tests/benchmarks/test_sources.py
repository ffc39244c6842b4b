"""Each file source alone, and `direct` in the running engine against fio."""

import json
import statistics
import subprocess
import time
from contextlib import closing

import pytest

from ntbench.engine.assembly import open_engine, open_source
from ntbench.engine.planning.probes import probe_ring, source_bandwidth
from ntbench.engine.settings import Settings
from ntbench.engine.sources.files import ModelFiles
from tests import needs

FIO_SETTINGS = [
    ("io_uring", "128k", 64),
    ("io_uring", "1m", 32),
    ("io_uring", "4m", 8),
    ("io_uring", "4m", 32),
    ("libaio", "1m", 32),
    ("libaio", "4m", 8),
    ("libaio", "4m", 32),
]


@pytest.mark.parametrize("name", ["mmap", "mmap-advised", "direct"])
def test_source_alone(benchmark, target, synthetic, name):
    model = synthetic("1b", "q8_0")
    ring = probe_ring(model)
    with closing(ModelFiles(model.paths)) as files, open_source(name, model, files, ring) as source:
        target("GB/s", benchmark.pedantic(source_bandwidth, (model, source, ring, 2.0)) / 1e9)


def fio_rate(path, engine, block, depth):
    """fio gets huge pages, as our ring does, where the C library can give them."""
    options = (
        f"--name=read --rw=read --readonly --direct=1 --ioengine={engine} --bs={block} --iodepth={depth}"
    )
    command = ["env", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1", needs.program("fio"), *options.split()]
    command += ["--time_based", "--runtime=1500ms", "--output-format=json", f"--filename={path}"]
    finished = subprocess.run(command, capture_output=True, text=True)
    return 0 if finished.returncode else json.loads(finished.stdout)["jobs"][0]["read"]["bw_bytes"]


def test_direct_in_the_running_engine_keeps_up_with_fio(benchmark, target, synthetic):
    model = synthetic("1b", "q8_0")
    ours, theirs = [], {setting: [] for setting in FIO_SETTINGS}
    with open_engine(model, Settings(resident_share=0, ram_share=0)) as engine:

        def in_turns():
            for setting, rates in theirs.items():
                rates.append(fio_rate(model.paths[0], *setting))
                engine.sequence.extend([1])  # uses up what was prefetched meanwhile
                began_s = time.perf_counter()
                for _ in range(2):
                    engine.sequence.extend([1])
                ours.append(2 * engine.plan.pass_bytes / (time.perf_counter() - began_s))

        benchmark.pedantic(in_turns, rounds=5)
    best_rate, best = max((statistics.median(rates), setting) for setting, rates in theirs.items())
    target(f"fio {best}, GB/s", best_rate / 1e9)
    target("engine over fio", statistics.median(ours) / best_rate, at_least=0.95)
