import math

import numpy as np
import pytest

from ntbench.common.errors import InputError, NtbenchError
from ntbench.engine.decoding.sampler import PENALTY_WINDOW, sample, scores
from ntbench.engine.settings import GREEDY, Sampling

CHANCES = np.array([0.05, 0.5, 0.1, 0.2, 0.15])
LOGITS = np.log(CHANCES).astype(np.float32) + 3


@pytest.mark.parametrize(
    ("limits", "kept"),
    [
        ({}, {0, 1, 2, 3, 4}),
        ({"top_k": 2}, {1, 3}),
        ({"top_k": 99}, {0, 1, 2, 3, 4}),
        ({"top_p": 0.71}, {1, 3, 4}),
        ({"top_p": 1e-9}, {1}),
        ({"min_p": 0.25}, {1, 3, 4}),
        ({"min_p": 1}, {1}),
        ({"top_k": 2, "top_p": 0.71}, {1}),  # top-p counts within what top-k left
    ],
)
def test_filters_keep_the_likeliest_tokens(limits, kept):
    row = scores(LOGITS, [0], Sampling(temperature=2, **limits))
    assert set(np.flatnonzero(np.isfinite(row))) == kept


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [0.5, 1, 2])
def test_draws_along_one_text_follow_the_tempered_distribution(temperature):
    draws = [sample(LOGITS, range(length), Sampling(temperature)) for length in range(4000)]
    wanted = CHANCES ** (1 / temperature)
    assert np.bincount(draws) / len(draws) == pytest.approx(wanted / wanted.sum(), abs=0.025)


def test_the_penalty_lowers_recent_tokens_of_either_sign_once():
    logits = np.array([2, -2, 3, 1], np.float32)
    history = [2, *[0, 1] * (PENALTY_WINDOW // 2)]
    assert scores(logits, history, Sampling(repeat_penalty=2)).tolist() == [1, -4, 3, 1]
    assert logits.tolist() == [2, -2, 3, 1]


def test_a_vanishing_temperature_is_greedy():
    assert {sample(LOGITS, [0], Sampling(1e-300, seed=seed)) for seed in range(20)} == {1}


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_logits_that_are_not_numbers_are_an_error(bad):
    with pytest.raises(NtbenchError, match="not numbers"):
        sample(np.array([0, bad, 1], np.float32), [0], GREEDY)
    with pytest.raises(NtbenchError, match="not numbers"):
        sample(np.array([[0, bad, 1], [3, 1, 2]], np.float32), [0], GREEDY)  # a shortlist


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, -1) for name in ("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "seed")),
        *(
            (name, bad)
            for name in ("temperature", "top_p", "min_p", "repeat_penalty")
            for bad in (math.nan, 1e9)
        ),
        ("top_p", 0),
        ("repeat_penalty", 0),
    ],
)
def test_nonsense_values_are_refused(name, value):
    with pytest.raises(InputError, match=f"cannot be {value}"):
        Sampling(**{name: value})
