"""Middleware that vLLM imports. Its own check of the key leaves `/invocations`, `/score` and others open."""

import hmac
import os
from collections.abc import Awaitable, Callable
from typing import Any

_Send = Callable[[dict[str, Any]], Awaitable[None]]


class KeyGuard:
    def __init__(self, app: Callable[[dict[str, Any], Any, _Send], Awaitable[None]]) -> None:
        self._app = app
        self._expected = f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: _Send) -> None:
        # vLLM guards /v1 itself, and there takes every key that it was given.
        passes = scope["type"] == "lifespan" or scope["path"] == "/health" or scope["path"].startswith("/v1/")
        if passes or hmac.compare_digest(dict(scope["headers"]).get(b"authorization", b""), self._expected):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": b'{"error": "Unauthorized"}'})
