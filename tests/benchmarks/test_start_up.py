"""The planner, and what the command line costs in time and memory."""

from ntbench.common.sizes import GIB
from ntbench.engine.planning.budgets import make_plans
from ntbench.engine.settings import Settings
from ntbench.engine.synth.recipes import write_synthetic
from tests.benchmarks.memory import peak_rss_bytes
from tests.engine.shapes import seventy_b


def test_planner(benchmark):
    plans = benchmark(make_plans, seventy_b(), Settings(vram_bytes=24 * GIB, ram_bytes=8 * GIB), None, None)
    assert all(plans.model.tier_bytes(tier) for tier in ("vram", "ram", "drive"))


def test_help(benchmark, target, ntbench):
    assert benchmark.pedantic(ntbench, ["--help"], rounds=9).returncode == 0
    target("seconds", benchmark.stats.stats.median, at_most=0.3)


def test_plan_on_a_70b_file(benchmark, target, ntbench, synthetic):
    assert (
        benchmark.pedantic(ntbench, ["plan", synthetic("70b", "q4_k_m").paths[0]], rounds=3).returncode == 0
    )
    target("seconds", benchmark.stats.stats.median, at_most=2)


def test_a_2_gb_model_in_256_mib(benchmark, target, tmp_path):
    path = tmp_path / "model.gguf"
    write_synthetic(path, "1b", "Q8_0", layers=28)
    options = ["--backend", "cpu", "--ram", "256M", "-n", "8", "-p", "Streaming from the drive. " * 80]
    peak_bytes = benchmark.pedantic(peak_rss_bytes, ["run", path, *options])
    target("model, GB", path.stat().st_size / 1e9, at_least=2)
    target("peak RSS, MB", peak_bytes / 1e6, at_most=700)
