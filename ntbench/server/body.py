"""Reads a request's JSON, within limits."""

import asyncio
import json
from typing import Any

from starlette.requests import Request

from ntbench.common.sizes import MIB, format_size
from ntbench.server.errors import ApiError

MAX_BODY_BYTES = 4 * MIB
MAX_NESTING = 32
MAX_VALUES = 300_000  # a prompt may be a list of tokens
MAX_UPLOAD_S = 60


async def read_body(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(MAX_UPLOAD_S):
            async for chunk in request.stream():
                body += chunk
                _check_size(len(body))
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {MAX_UPLOAD_S} s. Send it again.") from None
    return bytes(body)


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        message = f"The body is over the limit of {format_size(MAX_BODY_BYTES)}. Send less."
        raise ApiError(413, message, "request_too_large")


def parse_object(text: str | bytes, name: str = "The body") -> dict[str, Any]:
    too_deep = ApiError(400, f"{name} is nested deeper than the limit of {MAX_NESTING} levels. Flatten it.")
    try:
        document = json.loads(text)
        json.dumps(document, allow_nan=False, ensure_ascii=False).encode()  # NaN; half a surrogate pair
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(400, f"{name} is not valid JSON in UTF-8: {error}.") from error
    if not isinstance(document, dict):
        raise ApiError(400, f"{name} must be a JSON object.")
    level: list[Any] = [document]
    values = 0
    for _ in range(MAX_NESTING):
        if (values := values + sum(map(len, level))) > MAX_VALUES:
            raise ApiError(400, f"{name} has more than the limit of {MAX_VALUES} JSON values. Send less.")
        members = (item for one in level for item in (one.values() if isinstance(one, dict) else one))
        level = [item for item in members if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return document
