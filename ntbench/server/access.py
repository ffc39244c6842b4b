"""Who may call the server: its address, its key, and the web pages that are allowed."""

import ipaddress
import os
import re
import secrets
import socket
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from ntbench.common.errors import InputError, UnavailableError
from ntbench.server.errors import ApiError

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s*?#]+")
_LOCAL_HOST = re.compile(r"(localhost\.?|127(\.\d+){3}|\[::1\])(:\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Access:
    key: str | None = None
    origins: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.key is not None and not re.fullmatch(r"[!-~]+", self.key):
            raise InputError(
                "The API key is empty, or has a space or a character outside ASCII.",
                "Give one such as `openssl rand -hex 16` prints.",
            )
        for origin in self.origins:
            if not _ORIGIN.fullmatch(origin):
                raise InputError(
                    f"{origin!r} is not an origin.", "Give one such as http://localhost:3000, or * for all."
                )

    def listen(self, host: str, port: int) -> socket.socket:
        try:
            family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"There is no address {host!r}.", "Give --host one of this machine's."
            ) from error
        if not self.key and not ipaddress.ip_address(address[0]).is_loopback:
            raise InputError(
                f"On {host}, other machines could use the model, so it needs a key.",
                "Give --api-key or set NTBENCH_API_KEY, or leave out --host.",
            )
        try:
            listener = socket.create_server(address, family=family)
        except OSError as error:
            raise UnavailableError(
                f"Cannot listen on port {port} of {host}: {os.strerror(error.errno or 0)}.",
                "Give another --port or --host.",
            ) from error
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a chunk leaves at once
        return listener

    def guard(self, app: ASGIApp) -> ASGIApp:
        """A preflight request carries no key, so it is answered before the check."""

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            refusal = self._refusal(scope["path"], Headers(scope=scope))
            await (refusal.response() if refusal else app)(scope, receive, send)

        return CORSMiddleware(guarded, self.origins, allow_methods=["GET", "POST"], allow_headers=["*"])

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        origin = headers.get("origin")
        if origin is not None and not {origin, "*"} & set(self.origins):
            return ApiError(
                403, f"Pages from {origin} may not call this server. Name them with --allow-origin."
            )
        if self.key is None:
            # A page can point its own name at 127.0.0.1, and its reads then carry no Origin.
            if not _LOCAL_HOST.fullmatch(headers.get("host", "localhost")):
                return ApiError(403, "Without --api-key, this server answers only to localhost.")
            return None
        scheme, _, key = headers.get("authorization", "").partition(" ")
        known = secrets.compare_digest(key.strip().encode(), self.key.encode()) and scheme.lower() == "bearer"
        if not known and path != "/health":
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            return ApiError(401, message, "invalid_api_key")
        return None
