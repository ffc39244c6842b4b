"""The endpoints."""

import asyncio
import time
from collections.abc import Callable

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from ntbench.common.errors import NtbenchError
from ntbench.server.body import read_body
from ntbench.server.documents import ChatCompletion, Completion
from ntbench.server.errors import ApiError
from ntbench.server.jobs import Job, JobQueue
from ntbench.server.orders import Order, OrderDesk


def make_app(desk: OrderDesk, queue: JobQueue, name: str) -> Starlette:
    card = {
        "id": name, "object": "model", "created": int(time.time()), "owned_by": "ntbench",
        "max_model_len": desk.llm.context,
    }  # fmt: skip

    async def health(request: Request) -> Response:
        return JSONResponse({"status": "ok", **queue.load})

    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    async def model(request: Request) -> Response:
        if request.path_params["name"] != name:
            raise ApiError(404, f"The only model here is {name}.", "model_not_found", "model")
        return JSONResponse(card)

    routes = [
        Route("/health", health),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/v1/completions", _Generating(queue, name, desk.completion, Completion), methods=["POST"]),
        Route("/v1/chat/completions", _Generating(queue, name, desk.chat, ChatCompletion), methods=["POST"]),
    ]
    failures = (ApiError, NtbenchError, HTTPException, ClientDisconnect, Exception)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(failures, _failure))


class _Generating:
    """An ASGI endpoint, because a job must last exactly as long as its response is being sent."""

    def __init__(
        self, queue: JobQueue, name: str, take: Callable[[bytes], Order], kind: type[Completion]
    ) -> None:
        self._queue = queue
        self._name = name
        self._take = take
        self._kind = kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = await read_body(Request(scope, receive))
        with self._queue.reserve():
            job = self._queue.submit(await asyncio.to_thread(self._take, body))
        watcher = asyncio.create_task(self._cancel_at_disconnect(job, receive))
        try:
            completion = self._kind(job, self._name)
            response: Response
            if job.order.request.stream:
                headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
                response = StreamingResponse(
                    completion.stream(), headers=headers, media_type="text/event-stream"
                )
            else:
                response = JSONResponse(await completion.whole())
            await response(scope, receive, send)
        finally:
            watcher.cancel()
            self._queue.cancel(job)

    async def _cancel_at_disconnect(self, job: Job, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._queue.cancel(job)


async def _failure(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.url.path}. The API's base URL ends in /v1."
        return ApiError(error.status_code, message).response(error.headers)
    return ApiError.of(error).response()
