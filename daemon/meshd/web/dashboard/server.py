"""The dashboard's HTTP server.

Data needs the token in a header. The page keeps it in the browser's storage, which only this port can read.
A cookie would go to every port of this host, a forwarded service's too, so it opens only the empty page.
"""

import asyncio
import contextlib
import hmac
import ipaddress
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from aiohttp import web

from meshd.client.async_client import AsyncClient
from meshd.web.dashboard.views import View, Views
from meshd_protocol import codec
from meshd_protocol.errors import ErrorCode, MeshdError, invalid

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
_STATIC = Path(__file__).with_name("static")
_COOKIE_SECONDS = 90 * 86_400
_MAX_LOG_BYTES = 64 * 1024
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
}
_STATUS = {ErrorCode.FORBIDDEN: 403, ErrorCode.UNKNOWN_JOB: 404, ErrorCode.UNAVAILABLE: 503}
_NO_TOKEN = "This needs its token. Open the link that `meshd dashboard` printed."


class _Dashboard:
    def __init__(self, client: AsyncClient, host: str, token: str) -> None:
        self.views = Views(client)
        self._token = token
        self._names = {"localhost", host.lower(), socket.gethostname().lower()}
        # Another dashboard on this host keeps a cookie of its own.
        self._cookie = f"meshd-{self._signed('name')[:8]}"

    def application(self) -> web.Application:
        views, job = self.views, "/api/jobs/{job:[0-9]{1,15}}"
        data: dict[str, Callable[[web.Request], Awaitable[View]]] = {
            "/api/me": lambda _: views.me(),
            "/api/fleet": lambda _: views.fleet(),
            "/api/jobs": lambda r: views.jobs(r.query.get("state"), r.query.get("user"), _number(r, "skip")),
            "/api/services": lambda _: views.services(),
            "/api/usage": lambda r: views.usage(min(max(1, _number(r, "days")), 366)),
            job: lambda r: views.job(_job(r)),
            f"{job}/why": lambda r: views.why(_job(r)),
            f"{job}/failures": lambda r: views.failures(_job(r)),
            f"{job}/items": self._items,
            f"{job}/logs": self._logs,
        }
        app = web.Application(middlewares=[self._guard])
        app.add_routes(web.get(path, self._as_json(view)) for path, view in data.items())
        app.router.add_post(f"{job}/{{action:cancel|hold|release|retry}}", self._as_json(self._act))
        app.router.add_get("/files/{job:[0-9]{1,15}}", self._download)
        app.router.add_get("/", self._page)
        app.router.add_static("/static", _STATIC)
        app.on_response_prepare.append(_add_headers)
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not self._is_own_host(request):
            raise web.HTTPForbidden(
                text="This name is not the dashboard's. Use its address, or give it to --listen."
            )
        if request.headers.get("Origin", origin := f"http://{request.host}") != origin:
            raise web.HTTPForbidden(text="Other sites may not use the dashboard.")
        if request.path.startswith("/api/") and not self._has_token(request):
            return _error(401, "token", _NO_TOKEN)
        try:
            return await handler(request)
        except MeshdError as error:
            return _error(_STATUS.get(ErrorCode(error.code), 400), error.code, error.message)

    def _is_own_host(self, request: web.Request) -> bool:
        """Another site can point a name of its own at this address, but cannot be reached by an address."""
        with contextlib.suppress(ValueError):
            host = request.url.host or ""
            return host in self._names or bool(ipaddress.ip_address(host))
        return False

    def _has_token(self, request: web.Request) -> bool:
        given = request.headers.get("Authorization", "").removeprefix("Bearer ") or request.query.get(
            "token", ""
        )
        return _same(given, self._token)

    def _signed(self, text: str) -> str:
        return hmac.new(self._token.encode(), text.encode(), "sha256").hexdigest()

    async def _page(self, request: web.Request) -> web.StreamResponse:
        if not (
            self._has_token(request) or _same(request.cookies.get(self._cookie, ""), self._signed("page"))
        ):
            raise web.HTTPForbidden(text=_NO_TOKEN)
        page = web.Response(
            body=(_STATIC / "index.html").read_bytes(), content_type="text/html", charset="utf-8"
        )
        page.set_cookie(
            self._cookie, self._signed("page"), max_age=_COOKIE_SECONDS, httponly=True, samesite="Lax"
        )
        return page

    def _as_json(self, view: Callable[[web.Request], Awaitable[View]]) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            return web.json_response(await view(request) | {"period": self.views.period}, dumps=codec.to_json)

        return handle

    async def _act(self, request: web.Request) -> View:
        handle = self.views.client.job(_job(request))
        result = await getattr(handle, request.match_info["action"])()
        self.views.forget()
        return {"job": result.id}

    async def _logs(self, request: web.Request) -> View:
        index = _number(request, "item") if "item" in request.query else None
        handle, cursor = self.views.client.job(_job(request)), request.query.get("cursor")
        page = await handle.log_page(index, cursor, latest="latest" in request.query)
        entries: list[dict[str, Any]] = []
        for entry in page.entries:
            text = {
                name: getattr(entry, name)[-_MAX_LOG_BYTES:].decode(errors="replace")
                for name in ("stdout", "stderr")
            }
            entries.append(vars(entry) | text)
        return vars(page) | {"entries": entries}

    async def _items(self, request: web.Request) -> View:
        job = _job(request)
        page = await self.views.items(job, _number(request, "after"))
        for row in page["items"]:
            if files := row["files"]:
                # A link cannot carry a header. Its signature opens this one file.
                query = {"item": row["index"], "name": files["object"], "chunks": files["chunks"]}
                link = f"/files/{job}?{urlencode(query)}"
                files["link"] = f"{link}&key={self._signed(link)}"
        return page

    async def _download(self, request: web.Request) -> web.StreamResponse:
        link, _, key = request.raw_path.rpartition("&key=")
        if not _same(key, self._signed(link)):
            raise web.HTTPForbidden(text=_NO_TOKEN)
        job, name = _job(request), f"job-{_job(request)}-item-{_number(request, 'item')}.tar"
        headers = {
            "Content-Type": "application/x-tar",
            "Content-Disposition": f'attachment; filename="{name}"',
        }
        response = web.StreamResponse(headers=headers)
        pieces = self.views.client.job(job).archive(request.query["name"], _number(request, "chunks"))
        async with contextlib.aclosing(pieces):
            first = await anext(pieces, b"")
            await response.prepare(request)
            await response.write(first)
            try:
                async for piece in pieces:
                    await response.write(piece)
            except MeshdError:
                # So that the browser does not take a part for the whole.
                if request.transport:
                    request.transport.abort()
        return response


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
    response.headers["Cache-Control"] = "no-cache" if request.path.startswith("/static/") else "no-store"


def _same(given: str, wanted: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), wanted.encode(errors="replace"))


def _error(status: int, code: str, message: str) -> web.Response:
    return web.json_response({"error": {"code": code, "message": message}}, status=status)


def _job(request: web.Request) -> int:
    return int(request.match_info["job"])


def _number(request: web.Request, name: str) -> int:
    text = request.query.get(name) or "0"
    if not (text.isascii() and text.isdecimal() and len(text) <= 15):
        raise invalid(f"{name} should be a whole number")
    return int(text)


async def serve_dashboard(
    client: AsyncClient, listener: socket.socket, host: str, token: str, on_ready: Callable[[], None]
) -> None:
    """Serves until it is cancelled."""
    dashboard = _Dashboard(client, host, token)
    # It learns the fleet's size, and its first page is ready.
    with contextlib.suppress(MeshdError):
        await dashboard.views.fleet()
    runner = web.AppRunner(
        dashboard.application(), handler_cancellation=True, access_log=None, shutdown_timeout=1
    )
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        on_ready()
        await asyncio.Event().wait()
    finally:
        await runner.cleanup()
