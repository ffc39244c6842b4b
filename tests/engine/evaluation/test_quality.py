import math
from dataclasses import replace

import numpy as np
import pytest

from ntbench.common.errors import InputError
from ntbench.engine.assembly import open_engine
from ntbench.engine.evaluation.quality import WINDOW, compare_predictions, measure_quality, record_reference
from ntbench.engine.evaluation.texts import builtin_text
from ntbench.engine.layer_skip.skip import whole_layers
from ntbench.engine.settings import Settings

CPU = Settings(backend="cpu", threads=1, context=WINDOW)


def rows(*chances):
    return np.log(np.array(chances, np.float32))


def test_the_figures_follow_their_definitions():
    quality = compare_predictions(rows([0.8, 0.2], [0.6, 0.4]), rows([0.25, 0.75], [0.6, 0.4]) + 5, [0, 1])
    assert quality.perplexity == pytest.approx(1 / math.sqrt(0.25 * 0.4), rel=1e-5)
    assert quality.kl == pytest.approx(
        (0.8 * math.log(0.8 / 0.25) + 0.2 * math.log(0.2 / 0.75)) / 2, rel=1e-5
    )
    assert (quality.top1, quality.tokens) == (0.5, 2)


def test_errors_widen_when_disagreements_come_in_stretches():
    agrees = np.random.default_rng(0).random(2048) < 0.5
    full, following = rows(*[[0.9, 0.1]] * 2048), [0] * 2048
    scattered, stretches = (
        compare_predictions(full, np.where(mask[:, None], full, full[:, ::-1]), following).top1_error
        for mask in (agrees, agrees[:64].repeat(32))
    )
    assert scattered == pytest.approx(0.5 / math.sqrt(2048), rel=0.25)
    assert stretches == pytest.approx(0.5 / math.sqrt(64), rel=0.25)


def test_a_skip_costs_quality_and_the_full_model_none(real, tmp_path):
    path = tmp_path / "reference"
    with open_engine(real, CPU) as engine:
        full = record_reference(engine, path, sample_tokens=8)
    with open_engine(real, replace(CPU, batch=200)) as engine:
        again = measure_quality(engine, path, sample_tokens=8)
    with open_engine(real, replace(CPU, skipped=whole_layers([3, 14, 17]))) as engine:
        lossy = measure_quality(engine, path, sample_tokens=8)
    assert (full.kl, full.top1, full.tokens) == (0, 1, 2 * (WINDOW - 1))
    assert (again.kl, again.top1) == (pytest.approx(0, abs=1e-5), 1)
    assert (again.perplexity, again.sample) == (pytest.approx(full.perplexity), full.sample)
    assert 1.3 * full.perplexity < lossy.perplexity < 3 * full.perplexity
    assert 0 < 5 * lossy.kl_error < lossy.kl < 1
    assert 0.5 < lossy.top1 < 0.8
    assert lossy.sample


def test_a_reference_with_other_tokens_is_refused(real, tiny, tmp_path):
    with open_engine(replace(tiny, synthetic=False), CPU) as engine:
        record_reference(engine, tmp_path / "reference")
    with open_engine(real, CPU) as engine, pytest.raises(InputError, match="other tokens"):
        measure_quality(engine, tmp_path / "reference")


def test_a_synthetic_model_has_no_quality(tiny, tmp_path):
    with open_engine(tiny, CPU) as engine:
        assert record_reference(engine, tmp_path / "reference") is None
        assert measure_quality(engine, tmp_path / "reference") is None


def test_calibration_never_sees_the_held_out_text():
    def phrases(name):
        words = builtin_text(name).lower().split()
        return {tuple(words[first : first + 5]) for first in range(len(words) - 4)}

    assert not phrases("calibration") & phrases("held-out")
