"""Reject cross-origin requests, and prevent the page from accessing other hosts."""

import re
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")
_RESPONSE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    # Keeps the user's images out of the browser's disk cache.
    "cache-control": "no-store",
}


@dataclass(frozen=True)
class RequestGuard:
    """ASGI middleware for HTTP requests."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_RESPONSE_HEADERS)
            await send(message)

        app = self.app if _is_same_origin(Headers(scope=scope)) else PlainTextResponse("Forbidden", 403)
        await app(scope, receive, send_with_headers)


def _is_same_origin(headers: Headers) -> bool:
    """Any site can make a browser POST to loopback (CSRF), or resolve its own host name to it (DNS rebinding)."""
    host = headers.get("host", "")
    return bool(_LOOPBACK_HOST.fullmatch(host)) and headers.get("origin") in (None, f"http://{host}")
