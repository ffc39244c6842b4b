"""Errors, with the status codes and the shape of OpenAI's API."""

from collections.abc import Mapping
from typing import Any

from starlette.responses import JSONResponse

from ntbench.common.errors import InputError, NtbenchError
from ntbench.common.text import printable
from ntbench.engine.decoding.prompts import ContextError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_MAX_MESSAGE_CHARACTERS = 1000  # a message may quote the request


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(printable(message[:_MAX_MESSAGE_CHARACTERS], " ", keep=""))
        self.status = status
        self.code = code
        self.param = param and printable(param[:_MAX_MESSAGE_CHARACTERS])

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, InputError):
            return cls(
                400, str(error), "context_length_exceeded" if isinstance(error, ContextError) else None
            )
        cause = str(error) if isinstance(error, NtbenchError) else f"{type(error).__name__}: {error}"
        return cls(500, f"The request failed in the server. {cause}")

    def document(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self, headers: Mapping[str, str] | None = None) -> JSONResponse:
        return JSONResponse(self.document(), self.status, headers or _HEADERS.get(self.status))


def unsupported(param: str, fix: str = "Leave it out.") -> ApiError:
    return ApiError(
        400, f"This server does not support that `{param}`. {fix}", "unsupported_parameter", param
    )
