"""`ntbench serve` in a process of its own, with SmolLM2."""

import json
import re
import statistics
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from ntbench.bench.matrix.default_model import HUB_ID
from ntbench.engine.evaluation import builtin_text
from tests import needs
from tests.server.serving import HI, Server

CHAT = "/v1/chat/completions"
TEXT = builtin_text("held-out") + builtin_text("calibration")


@pytest.fixture
def server(real):
    command = [sys.executable, "-m", "ntbench", "serve", real.paths[0], "--port", "0", "--temperature", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = next(found[1] for line in process.stderr if (found := re.search(r":(\d+)/v1", line)))
            threading.Thread(target=process.stderr.read, daemon=True).start()
            running = Server(None, int(port), None, None)
            running.process = psutil.Process(process.pid)
            yield running
        finally:
            process.terminate()


@contextmanager
def book_url(folder):
    (folder / "book.txt").write_text(TEXT)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as books:
        threading.Thread(target=books.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{books.server_port}/book.txt"
        books.shutdown()


def test_a_load_tool_measures_the_speed_of_run(server, real, ntbench, target, tmp_path):
    tool, result = needs.program("llama-benchy"), tmp_path / "result.json"
    theirs, ours = [], []
    with book_url(tmp_path) as url:
        for _ in range(7):
            command = [
                tool, "--base-url", f"http://127.0.0.1:{server.port}/v1", "--model", HUB_ID,
                "--pp", "64", "--tg", "128", "--exact-tg", "--skip-coherence", "--runs", "1",
                "--book-url", url, "--format", "json", "--save-result", result,
            ]  # fmt: skip
            subprocess.run(command, check=True, capture_output=True)
            theirs.append(json.loads(result.read_text())["benchmarks"][0]["tg_throughput"]["mean"])
            printed = ntbench("run", real.paths[0], "-p", TEXT[:280], "--ignore-stop", "--json").stdout
            ours.append(json.loads(printed)["decode_tokens_per_s"])
    ratios = [their_rate / our_rate for their_rate, our_rate in zip(theirs, ours, strict=True)]
    print(theirs, ours)
    target("llama-benchy, tok/s", statistics.median(theirs))
    target("run, tok/s", statistics.median(ours))
    target("ratio", statistics.median(ratios), at_least=0.9, at_most=1.1)


def test_the_next_turn_of_a_long_conversation(server, target):
    def first_token(messages):
        began_s = time.perf_counter()
        reply = server.send(CHAT, {"messages": messages, "max_tokens": 1}).document
        return time.perf_counter() - began_s, reply["usage"]["prompt_tokens"]

    first_token(HI)
    messages = [
        {"role": ("user", "assistant")[turn % 2], "content": TEXT[turn * 420 :][:420]} for turn in range(19)
    ]
    whole_s, tokens = first_token(messages)
    reply = server.send(CHAT, {"messages": messages, "max_tokens": 32}).document["choices"][0]["message"]
    next_s, _ = first_token([*messages, reply, {"role": "user", "content": "Sum that up in one line."}])
    target("prompt, tokens", tokens, at_least=2000)
    target("whole prompt, s", whole_s)
    target("next turn / whole prompt", next_s / whole_s, at_most=0.2)


def test_500_requests_leave_nothing_behind(server, target):
    def held_after(requests):
        for number in range(requests):
            request = {"messages": [{"role": "user", "content": f"Say {number}"}], "stream": bool(number % 2)}
            if number % 5 == 0:
                server.start(CHAT, request).close()
            else:
                assert server.send(CHAT, request | {"max_tokens": 2}).status == 200
        server.wait_for_load(0, 0)
        time.sleep(0.5)  # for the last connection to close
        processes = [server.process, *server.process.children()]
        return sum(one.memory_info().rss for one in processes), sum(one.num_fds() for one in processes)

    (first_bytes, first_descriptors), (last_bytes, last_descriptors) = held_after(50), held_after(500)
    target("RSS, MB", last_bytes / 1e6)
    target("RSS after / before", last_bytes / first_bytes, at_most=1.01)
    target("more descriptors", last_descriptors - first_descriptors, at_most=0)
