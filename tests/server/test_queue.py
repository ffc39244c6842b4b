"""Many clients, clients that leave, and an engine that fails."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import psutil
import pytest

from ntbench.common.errors import NtbenchError
from ntbench.server.jobs import Job, JobQueue
from tests.server.serving import chat, complete, wait_until

TEXT = "/v1/completions"


class Turnstile:
    """Lets the engine make one pass at a time."""

    def __init__(self, server, monkeypatch):
        self.passes, self._allowed = 0, threading.Semaphore(0)
        self._forward = server.llm.engine.sequence.forward
        monkeypatch.setattr(server.llm.engine.sequence, "forward", self._pass)

    def _pass(self, *arguments, **options):
        self.passes += 1
        assert self._allowed.acquire(timeout=60)
        return self._forward(*arguments, **options)

    def allow(self, passes=10_000):
        self._allowed.release(passes)


def test_sixteen_clients_get_their_own_answer_or_a_429(server, monkeypatch):
    questions = [[{"role": "user", "content": f"Number {number}"}] for number in range(16)]
    expected = [
        server.llm.chat(question, max_tokens=6, temperature=1, seed=seed).text
        for seed, question in enumerate(questions)
    ]
    assert len(set(expected)) == 16
    turnstile, refused = Turnstile(server, monkeypatch), []

    def ask(number):
        try:
            reply = chat(server, number % 2, questions[number], max_tokens=6, temperature=1, seed=number)
        except openai.RateLimitError as error:
            return refused.append(error.response.headers["retry-after"])
        return reply.choices[0].message.content == expected[number]

    with ThreadPoolExecutor(16) as pool:
        answers = pool.map(ask, range(16))
        wait_until(lambda: len(refused) == 11)
        turnstile.allow()
        assert [answer for answer in answers if answer is not None] == [True] * 5


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("prompt_tokens", "passes"), [(1000, 1), (5, 3)], ids=["in the prompt", "later"])
def test_a_client_that_leaves_frees_the_engine_after_the_pass_in_hand(
    server, monkeypatch, stream, prompt_tokens, passes
):
    turnstile, cancelled, cancel = Turnstile(server, monkeypatch), threading.Event(), JobQueue.cancel
    request = {"prompt": [1] * prompt_tokens, "stream": stream, "cache_prompt": False, "ignore_eos": True}
    with closing(server.start(TEXT, request)):
        for count in range(1, passes + 1):
            wait_until(lambda count=count: turnstile.passes == count)
            if count < passes:
                turnstile.allow(1)
        monkeypatch.setattr(JobQueue, "cancel", lambda *both: (cancel(*both), cancelled.set()))
    assert cancelled.wait(60)
    turnstile.allow()
    server.wait_for_load(0, 0)
    assert turnstile.passes == passes
    assert complete(server, False, "a", temperature=0)[0] == server.llm.generate("a", max_tokens=16).text


def test_a_client_that_leaves_the_queue_gives_up_its_place(server, monkeypatch):
    turnstile = Turnstile(server, monkeypatch)
    with closing(server.start(TEXT, {"prompt": "a", "max_tokens": 1})) as first:
        server.wait_for_load(1, 0)
        with closing(server.start(TEXT, {"prompt": "b"})):
            server.wait_for_load(1, 1)
        server.wait_for_load(1, 0)
        turnstile.allow()
        assert first.getresponse().status == 200
    assert turnstile.passes == 1


@pytest.mark.parametrize("streamed", [False, True])
def test_a_failure_of_the_engine_reaches_the_client_and_the_next_request_works(server, monkeypatch, streamed):
    def fail(*arguments, **options):
        raise NtbenchError("The drive is gone.")

    with monkeypatch.context() as patch, pytest.raises(openai.APIError, match="drive is gone"):
        patch.setattr(server.llm.engine.sequence, "forward", fail)
        chat(server, streamed)
    assert chat(server, streamed, max_tokens=1).usage.completion_tokens == 1


def test_requests_leave_no_job_or_descriptor_behind(server):
    def held():
        gc.collect()
        return sum(type(thing) is Job for thing in gc.get_objects()), psutil.Process().num_fds()

    server.send(TEXT, {"prompt": "a"})
    jobs, descriptors = held()
    for number in range(10):
        server.start(TEXT, {"prompt": "a", "max_tokens": 900, "stream": bool(number % 2)}).close()
        server.send(TEXT, b"{")
        server.send(TEXT, {"prompt": "a", "max_tokens": 1, "stream": bool(number % 2)})
    wait_until(lambda: (now := held())[0] <= max(jobs, 1) and now[1] <= descriptors)


def test_a_token_reaches_the_client_without_waiting_for_the_next(server, monkeypatch):
    turnstile = Turnstile(server, monkeypatch)
    request = {"prompt": "a", "max_tokens": 3, "stream": True, "logit_bias": {str(ord("!")): 100}}
    with closing(server.start(TEXT, request)) as connection:
        stream = connection.getresponse()
        turnstile.allow(2)
        events = [stream.readline() for _ in range(4)][::2]
        turnstile.allow()
        assert b"[DONE]" in stream.read()
    assert all(b'"text": "!"' in event for event in events)
