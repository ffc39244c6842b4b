"""Runs the HTTP server in a thread of its own.

The model stays with the thread that loaded it, which also gets the signals.
"""

import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import uvicorn

from ntbench.engine.llm import LLM
from ntbench.server.access import Access
from ntbench.server.app import make_app
from ntbench.server.errors import ApiError
from ntbench.server.jobs import JobQueue, Outcome
from ntbench.server.orders import OrderDesk

MAX_CONNECTIONS = 512
_SHUTDOWN_S = 2


@contextmanager
def serving(
    llm: LLM,
    listener: socket.socket,
    access: Access,
    default_sampling: Mapping[str, Any],
    queue_size: int,
    report: Callable[[Outcome | ApiError], None],
) -> Iterator[JobQueue]:
    """Requests enter the queue for as long as the block lasts. The caller runs its `work`."""
    queue = JobQueue(llm, queue_size, report)
    app = access.guard(make_app(OrderDesk(llm, default_sampling), queue, llm.engine.model.name))
    config = uvicorn.Config(
        app, lifespan="off", ws="none", proxy_headers=False, log_config=None, log_level="critical",
        limit_concurrency=MAX_CONNECTIONS, timeout_graceful_shutdown=_SHUTDOWN_S,
    )  # fmt: skip
    server = uvicorn.Server(config)

    def run() -> None:
        try:
            server.run([listener])
        finally:
            queue.close()

    thread = threading.Thread(target=run, name="http", daemon=True)
    thread.start()
    try:
        yield queue
    finally:
        queue.close()
        server.should_exit = True
        thread.join()
