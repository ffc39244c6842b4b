import os
import signal
import time
from contextlib import nullcontext

import pytest

from ntbench.common.errors import UnavailableError
from ntbench.common.progress import silent
from ntbench.engine.selftest import runner
from ntbench.engine.selftest.checks import Check, Verdict


def fine():
    return Verdict("pass", "fine")


def unavailable(*_):
    raise UnavailableError("There is none.", "Get one.")


def run(suite):
    return runner.run_suite("Suite", suite, lambda name: True, silent)


def suite_of(*functions):
    return lambda wanted, progress: nullcontext([Check(str(at), run) for at, run in enumerate(functions)])


@pytest.mark.parametrize(
    ("misbehave", "seen"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "its process ended: Killed"),
        (lambda: 1 / 0, "ZeroDivisionError: division by zero"),
        (unavailable, "There is none."),
        (lambda: time.sleep(600), "no answer in 1 s"),
    ],
    ids=["dies", "raises", "explains", "hangs"],
)
def test_a_check_that_misbehaves_fails_by_name_and_the_rest_run(monkeypatch, misbehave, seen):
    if "no answer" in seen:
        monkeypatch.setattr(runner, "SILENCE_LIMIT_S", 1)
    outcomes = [
        (outcome.name, outcome.status, outcome.seen) for outcome in run(suite_of(fine, misbehave, fine))
    ]
    assert outcomes == [("0", "pass", "fine"), ("1", "fail", seen), ("2", "pass", "fine")]


def test_a_suite_that_cannot_open_fails_once_with_its_fix():
    assert [(outcome.name, outcome.status, outcome.fix) for outcome in run(unavailable)] == [
        ("Suite", "fail", "Get one.")
    ]


def test_it_gives_up_after_a_few_crashes_and_says_what_did_not_run():
    outcomes = run(suite_of(*[unavailable] * (runner.MAX_CRASHES + 2)))
    assert [outcome.status for outcome in outcomes] == ["fail"] * runner.MAX_CRASHES + ["skip"] * 2
