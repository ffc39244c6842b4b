import json

import pytest

from ntbench.engine.models import open_model
from tests.cli.invoking import invoke
from tests.models import tiny_model


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("plan") / "tiny.gguf", layers=16)


def test_plan_prints_tiers_that_add_up_and_a_prediction_under_the_roofline(ntbench, path):
    plan = json.loads(ntbench("plan", path, "--backend", "cpu", "--ram", "4M", "--json").stdout)
    tiers = plan["tier_bytes"]
    assert 0 < tiers["ram"] <= 4 * 2**20 - plan["ring_bytes"]["ram"]
    assert tiers["ram"] + tiers["drive"] == pytest.approx(path.stat().st_size, rel=0.05)
    assert 0 < plan["predicted_tokens_per_s"] <= plan["roofline_tokens_per_s"]


def test_a_plan_for_a_card_that_is_not_here_says_that_its_bandwidths_are_assumed(ntbench, path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    printed = ntbench("plan", path, "--vram", "24 GB", "--ram", "999T").stdout
    assert "assumed" in printed
    assert "of RAM is usable here now" in printed
    assert "\x1b" not in printed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--ram", "1K"], "budget of 1 KiB is too small"),
        (["--ram", "lots"], "--ram: 'lots' is not a size"),
        (["--backend", "cpu", "--vram", "8G"], "--vram 8G has no meaning"),
    ],
)
def test_a_bad_budget_gets_one_message(ntbench, path, arguments, cause):
    finished = ntbench("plan", path, *arguments)
    assert (finished.returncode, finished.stdout) == (2, "")
    assert cause in finished.stderr


def test_a_mixture_gets_hit_rates_that_are_called_an_estimate(tmp_path):
    path = tiny_model(tmp_path / "a.gguf", architecture="qwen3moe", experts=16)
    arguments = ("plan", open_model(path), "--ram", "12M")
    plan = json.loads(invoke(*arguments, "--json").stdout)
    experts = plan["experts"]
    assert sum(plan["tier_bytes"].values()) == pytest.approx(path.stat().st_size, rel=0.05)
    assert plan["expert_cache_bytes"]["ram"] / plan["expert_bytes"]["total"] < experts["ram_hits"] < 1
    assert (experts["vram_hits"], experts["ram_hits"] + experts["drive_reads"]) == (0, pytest.approx(1))
    read_bytes = plan["stage_s"]["drive"] * plan["rates"]["drive_bytes_per_s"]
    assert read_bytes == pytest.approx(experts["drive_reads"] * plan["expert_bytes"]["token"], abs=1)
    assert "are an estimate" in invoke(*arguments).stdout
