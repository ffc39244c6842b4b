"""Runs the server in this process, on a free port of the loopback address."""

import http.client
import json
import threading
import time
import warnings
from contextlib import closing, contextmanager
from dataclasses import dataclass

import openai
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

import ntbench
from ntbench.engine.llm import LLM
from ntbench.server.access import Access
from ntbench.server.running import serving

HI = [{"role": "user", "content": "Hi"}]


@dataclass
class Server:
    llm: LLM
    port: int
    key: str | None
    client: openai.OpenAI

    def start(self, path, body=None, method=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        if self.key:
            headers.setdefault("Authorization", f"Bearer {self.key}")
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, content, headers)
        return connection

    def send(self, *arguments, **headers):
        with closing(self.start(*arguments, **headers)) as connection:
            response = connection.getresponse()
            content = response.read()
        response.document = json.loads(content) if "json" in response.headers["content-type"] else content
        return response

    def wait_for_load(self, running, waiting):
        wait_until(
            lambda: self.send("/health").document == {"status": "ok", "running": running, "waiting": waiting}
        )


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def served(path, *, key=None, origins=(), queue=4, context=1024, **options):
    access = Access(key, origins)
    with (
        ntbench.load(path, **{"backend": "cpu", "threads": 1, "context": context, **options}) as llm,
        closing(access.listen("127.0.0.1", 0)) as listener,
    ):
        port = listener.getsockname()[1]
        client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1",
            api_key=key or "none",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        with serving(llm, listener, access, {}, queue, lambda ending: None) as jobs, client:
            engine = threading.Thread(target=jobs.work)
            engine.start()
            yield Server(llm, port, key, client)
        engine.join()


@contextmanager
def warnings_ignored():
    """The client calls /v1/completions deprecated."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        yield


def chat(server, streamed, messages=HI, **options):
    """The official client's view of a reply. It puts a stream's chunks together itself."""
    completions = server.client.chat.completions
    if not streamed:
        return completions.create(model="any", messages=messages, **options)
    state = ChatCompletionStreamState()
    options |= {"stream": True, "stream_options": {"include_usage": True}}
    for chunk in completions.create(model="any", messages=messages, **options):
        ChatCompletionChunk.model_validate(chunk.to_dict())
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


@warnings_ignored()
def complete(server, streamed, prompt, **options):
    """The text, the finish reason and the usage."""
    if not streamed:
        whole = server.client.completions.create(model="any", prompt=prompt, **options)
        return whole.choices[0].text, whole.choices[0].finish_reason, whole.usage
    options |= {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = server.client.completions.create(model="any", prompt=prompt, **options)
    return "".join(chunk.choices[0].text for chunk in chunks), chunks[-1].choices[0].finish_reason, last.usage
