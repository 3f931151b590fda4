"""One OpenAI-compatible address for every model that the caller may use.

Nothing of an answer is passed on before its first byte has come, so until then a request can go elsewhere.
"""

import asyncio
import contextlib
import hmac
import json
import socket
import time
from collections.abc import Callable
from typing import Any

import aiohttp
from aiohttp import web

from meshd.client.async_client import AsyncClient
from meshd.client.discovery import login_name
from meshd.web.directory import HOLD_SECONDS, ServiceWatch
from meshd.web.names import name_models
from meshd.web.replicas import Replica, ReplicaPool
from meshd_protocol.answers import Endpoints
from meshd_protocol.limits import MIB

MAX_BODY_BYTES = 64 * MIB
# A request that replicas took and then dropped may be what kills them.
_MAX_DROPS = 3
_SWEEP_SECONDS = 0.1
_UNKNOWN_NAME_SECONDS = 10
_PASSED_ON = ("Accept", "Anthropic-Version", "Anthropic-Beta", "X-Request-Id")
_PASSED_BACK = (
    "Content-Type",
    "Content-Length",
    "Content-Encoding",
    "Cache-Control",
    "Retry-After",
    "X-Request-Id",
)


class _RefusalError(Exception):
    def __init__(self, status: int, code: str, message: str) -> None:
        kind = "invalid_request_error" if status < 500 else "server_error"
        error = {"message": message, "type": kind, "param": None, "code": code}
        self.response = web.json_response({"error": error}, status=status)


class _Gateway:
    def __init__(self, client: AsyncClient, key: str, me: str | None) -> None:
        self.watch = ServiceWatch(client, self._on_change)
        self.pool = ReplicaPool()
        self._key = key.encode()
        self._me = me
        self._names = name_models([], me)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            self._check_key(request)
            if request.method == "GET" and f"{request.path}/".startswith("/v1/models/"):
                return await self._list(request.path.removeprefix("/v1/models").strip("/"))
            if request.method != "POST" or not request.path.startswith("/v1/") or ".." in request.path:
                raise _RefusalError(
                    404, "unknown_url", "the gateway serves GET /v1/models, and POST under /v1/"
                )
            name, body = await _read_request(request)
            # The name may have passed to a new job, or to none.
            while (response := await self._forward(request, name, await self._find(name), body)) is None:
                pass
            return response
        except _RefusalError as refusal:
            return refusal.response

    def _on_change(self) -> None:
        self._names = name_models(self.watch.services.values(), self._me)
        self.pool.update(self.watch.services.values())

    def _check_key(self, request: web.BaseRequest) -> None:
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        given = bearer if scheme.lower() == "bearer" else request.headers.get("X-Api-Key", "")
        if not hmac.compare_digest(given.encode(errors="replace"), self._key):
            raise _RefusalError(
                401, "invalid_api_key", "give the gateway's key, as `Authorization: Bearer KEY`"
            )

    async def _list(self, name: str) -> web.Response:
        if name:
            return web.json_response(_described(name, await self._find(name)))
        await self.watch.newer()
        return web.json_response(
            {"object": "list", "data": [_described(*each) for each in self._names.listed.items()]}
        )

    async def _find(self, name: str) -> Endpoints:
        if name not in self._names.jobs:
            # The model may be new, and the leader busy or changing.
            await self.watch.newer(patience=_UNKNOWN_NAME_SECONDS)
        if name not in self._names.jobs:
            known = ", ".join(list(self._names.listed)[:20]) or "none; start one with `meshd submit --model`"
            raise _RefusalError(
                404, "model_not_found", f"no model is named {name[:200]!r}; you may use {known}"
            )
        return self.watch.services[self._names.jobs[name]]

    async def _forward(
        self, request: web.BaseRequest, name: str, service: Endpoints, body: bytes
    ) -> web.StreamResponse | None:
        """None if the job ends first."""
        deadline = time.monotonic() + HOLD_SECONDS
        if name != service.model:
            body = json.dumps(json.loads(body) | {"model": service.model}).encode()
        headers = {each: request.headers[each] for each in _PASSED_ON if each in request.headers}
        headers |= {"Authorization": f"Bearer {service.key}", "Content-Type": "application/json"}
        shunned, drops, last = set[str](), 0, None
        with self.watch.calling(service.job):
            while drops < _MAX_DROPS and time.monotonic() < deadline:
                if not (replica := self.pool.least_busy(service.job, shunned)):
                    shunned.clear()
                    await self.watch.newer()
                    if service.job not in self.watch.services:
                        return None
                    continue
                try:
                    with replica.busy():
                        if (response := await _pass_on(request, replica, body, headers)) is not None:
                            return response
                except (aiohttp.ClientError, TimeoutError) as error:
                    drops += not isinstance(error, aiohttp.ClientConnectorError | TimeoutError)
                    last = f"{replica.url}: {error or 'no answer'}"
                shunned.add(replica.url)
        reason = self.watch.services.get(service.job, service).reason or last or "it is still loading"
        if drops == _MAX_DROPS:
            raise _RefusalError(
                502, "replica_failed", f"replicas of {name} dropped the request {drops} times; {last}"
            )
        raise _RefusalError(
            503, "model_unavailable", f"no replica of {name} was ready in {HOLD_SECONDS} s: {reason}"
        )


async def _read_request(request: web.BaseRequest) -> tuple[str, bytes]:
    body = bytearray()
    while max(len(body), request.content_length or 0) <= MAX_BODY_BYTES:
        if not (piece := await request.content.readany()):
            with contextlib.suppress(ValueError, RecursionError):
                match json.loads(body):
                    case {"model": str(name)}:
                        return name, bytes(body)
            raise _RefusalError(400, "invalid_request", 'the request should be a JSON object with a "model"')
        body += piece
    raise _RefusalError(413, "request_too_large", f"a request may have up to {MAX_BODY_BYTES // MIB} MiB")


async def _pass_on(
    request: web.BaseRequest, replica: Replica, body: bytes, headers: dict[str, str]
) -> web.StreamResponse | None:
    """None if the replica cannot serve yet. It raises only before anything has been passed back."""
    async with contextlib.AsyncExitStack() as stack:
        async with replica.until_replaced():
            asking = replica.session.post(
                replica.url + request.raw_path, data=body, headers=headers, allow_redirects=False
            )
            answer = await stack.enter_async_context(asking)
            if answer.status == 503:
                return None
            piece = await answer.content.readany()
        passed = {name: answer.headers[name] for name in _PASSED_BACK if name in answer.headers}
        response = web.StreamResponse(status=answer.status, headers=passed)
        try:
            await response.prepare(request)
            while piece:
                await response.write(piece)
                piece = await answer.content.readany()
        except (aiohttp.ClientError, OSError):
            # A proper end would pass off half an answer as the whole.
            if request.transport:
                request.transport.abort()
        return response


def _described(name: str, service: Endpoints) -> dict[str, Any]:
    state = "ready" if service.urls else "idle" if service.idle else "starting"
    return {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": service.user or "meshd",
        "job": service.job,
        "state": state,
    }


async def serve_gateway(
    client: AsyncClient, listener: socket.socket, key: str, on_ready: Callable[[], None]
) -> None:
    """Serves until it is cancelled."""
    gateway = _Gateway(client, key, (await client.whoami()).user or login_name())
    await gateway.watch.refresh()
    # A caller who has gone should not keep an engine at work.
    runner = web.ServerRunner(
        web.Server(gateway.handle, handler_cancellation=True, access_log=None), shutdown_timeout=1
    )
    await runner.setup()
    watching = asyncio.create_task(gateway.watch.run())
    try:
        await web.SockSite(runner, listener, backlog=1024).start()
        on_ready()
        while not (await asyncio.wait([watching], timeout=_SWEEP_SECONDS))[0]:
            await gateway.pool.close_unused()
        watching.result()
    finally:
        watching.cancel()
        await runner.cleanup()
        await gateway.pool.close_unused(everything=True)
