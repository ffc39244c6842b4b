import time

import psutil
import pytest

from ntbench.bench.workers.pool import OutOfTimeError, Workers
from ntbench.common.errors import InputError, NtbenchError
from tests.bench import unruly_jobs as jobs


@pytest.fixture(scope="module")
def workers():
    with Workers([jobs.__name__], timeout_s=1.5) as pool:
        yield pool


def test_each_job_has_a_process_of_its_own_and_reports_progress(workers):
    told = []
    pids = [workers.run(jobs.tell_pid, lambda *step: told.append(step)) for _ in range(2)]
    assert pids[0] != pids[1] and not any(map(psutil.pid_exists, pids))
    assert told == [("working", 1, 2)] * 2


def test_a_job_that_ends_while_it_is_being_watched_still_delivers(workers):
    def watch_late(worker, task):
        if task:
            psutil.wait_procs([worker], 10)
            worker.cpu_times()

    assert workers.run(jobs.tell_pid, watch=watch_late)


def test_a_jobs_own_error_keeps_its_kind_and_its_fix(workers):
    with pytest.raises(InputError, match=r"Not this\.\nTry that\."):
        workers.run(jobs.refuse)


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (jobs.divide_by_zero, r"crashed in unruly_jobs.py, line \d+: ZeroDivisionError"),
        (jobs.segfault, "crashed: Segmentation fault"),
        (jobs.allocate_too_much, "ran out of memory"),
        (jobs.hang, "hung"),
        (jobs.stop_itself, "hung"),
        (jobs.kill_the_server, "SIGKILL"),
    ],
)
def test_a_failure_is_explained_and_the_next_job_runs(workers, job, words):
    with pytest.raises(NtbenchError, match=words):
        workers.run(job)
    assert workers.run(jobs.tell_pid)


@pytest.mark.slow
def test_a_slow_job_that_reports_progress_is_not_taken_for_hung(workers):
    assert workers.run(jobs.work_slowly) == "done"


def test_the_deadline_stops_a_running_job(workers, monkeypatch):
    monkeypatch.setattr(workers, "deadline_s", time.perf_counter() + 0.3)
    watched = []
    with pytest.raises(OutOfTimeError):
        workers.run(jobs.hang, watch=lambda worker, task: watched.append(worker))
    assert not any(worker.is_running() for worker in watched)
