"""The queue between the event loop, which takes requests, and the one thread that runs the model."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass

from ntbench.engine.decoding.replies import Part, ToolCall, until_stop
from ntbench.engine.llm import LLM
from ntbench.server.errors import ApiError
from ntbench.server.orders import Order

# Waking the event loop and the client for each token of a fast model takes a core from its kernels.
_BATCH_S = 0.05


@dataclass(frozen=True)
class Outcome:
    finish_reason: str  # OpenAI's, or "cancelled"
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    context_full: bool
    elapsed_s: float


Event = Part | Outcome | ApiError


class Job:
    def __init__(self, order: Order) -> None:
        self.order = order
        self.cancelled = threading.Event()
        self._loop = asyncio.get_running_loop()
        self._events: deque[Event] = deque()  # the context bounds it
        self._arrived = asyncio.Event()
        self._gathering = False

    def send(self, event: Event) -> None:
        """From any thread."""
        self._events.append(event)
        if not (self._gathering and isinstance(event, Part)):
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._arrived.set)

    async def batches(self) -> AsyncIterator[list[Event]]:
        """The reply's parts, and last its outcome or an error. The first and the last never wait."""
        while True:
            await self._arrived.wait()
            self._arrived.clear()
            batch: list[Event] = []
            while self._events:
                batch.append(self._events.popleft())
                if not isinstance(batch[-1], Part):
                    yield batch
                    return
            if batch:
                self._gathering = True
                self._loop.call_later(_BATCH_S, self._stop_gathering)
                yield batch

    def _stop_gathering(self) -> None:
        self._gathering = False
        self._arrived.set()


class JobQueue:
    """`size` requests may wait while one runs. `report` hears how each ended."""

    def __init__(self, llm: LLM, size: int, report: Callable[[Outcome | ApiError], None]) -> None:
        self._llm = llm
        self._size = size
        self._report = report
        self._changed = threading.Condition()
        self._waiting: deque[Job] = deque()
        self._running: Job | None = None
        self._reserved = 0
        self._closed = False

    @property
    def load(self) -> dict[str, int]:
        with self._changed:
            return {"running": int(self._running is not None), "waiting": len(self._waiting) + self._reserved}

    @contextmanager
    def reserve(self) -> Iterator[None]:
        """Hold a place while a request is parsed and tokenized, so that this work is bounded too."""
        with self._changed:
            if sum(self.load.values()) > self._size:
                raise ApiError(
                    429, f"The queue of {self._size} requests is full. Try again later.", "queue_full"
                )
            self._reserved += 1
        try:
            yield
        finally:
            with self._changed:
                self._reserved -= 1

    def submit(self, order: Order) -> Job:
        with self._changed:
            if self._closed:
                raise _stopping()
            self._waiting.append(job := Job(order))
            self._changed.notify()
        return job

    def cancel(self, job: Job) -> None:
        job.cancelled.set()
        job.send(ApiError(499, "The client has left."))
        with self._changed, suppress(ValueError):
            self._waiting.remove(job)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for job in filter(None, (self._running, *self._waiting)):
                job.send(_stopping())
                job.cancelled.set()
            self._waiting.clear()
            self._changed.notify()

    def work(self) -> None:
        """Run jobs in the calling thread until the queue is closed."""
        while job := self._take():
            ending: Outcome | ApiError
            try:
                ending = _run(self._llm, job)
            except Exception as error:  # one request's failure is not the next one's
                ending = ApiError.of(error)
            with self._changed:
                self._running = None  # before the client hears, and sends its next request
            job.send(ending)
            self._report(ending)

    def _take(self) -> Job | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closed)
            self._running = None if self._closed else self._waiting.popleft()
            return self._running


def _stopping() -> ApiError:
    return ApiError(503, "The server is stopping.")


def _run(llm: LLM, job: Job) -> Outcome:
    order, request, began_s = job.order, job.order.request, time.perf_counter()
    if not request.cache_prompt:
        llm.engine.sequence.truncate(0)
    cached = llm.engine.sequence.reusable(order.prompt_ids)
    token_ids: list[int] = []

    def counted(passes: Iterable[list[int]]) -> Iterator[list[int]]:
        for new in passes:
            token_ids.extend(new)
            yield new

    called = stopped = False
    with closing(
        llm.passes(
            order.prompt_ids, request.max_tokens, order.sampling, request.ignore_eos, job.cancelled.is_set
        )
    ) as passes:
        for part in until_stop(order.read(counted(passes)), request.stop):
            if part:
                job.send(part)
            called |= isinstance(part, ToolCall)
            if stopped := part is None or (called and order.one_call):
                break
    if job.cancelled.is_set():
        reason = "cancelled"
    elif stopped or llm.stop_reason(token_ids, request.ignore_eos) == "stop_token":
        reason = "tool_calls" if called else "stop"
    else:
        reason = "length"
    full = reason == "length" and llm.fills_context(order.prompt_ids, token_ids, request.ignore_eos)
    return Outcome(reason, len(order.prompt_ids), cached, len(token_ids), full, time.perf_counter() - began_s)
