"""Stands in for an engine that streams. `chat_engine.py GATES FLAG VALUE...`

Like llama-server, it asks for its key everywhere but at /health, and drops its requests at TERM. A request's
`tokens`, `pause` and `until` say how it is answered; `until` names a file in GATES that its end waits for.
"""

import asyncio
import json
import os
import signal
import sys
from itertools import pairwise
from pathlib import Path

from aiohttp import web

gates, flags, member = Path(sys.argv[1]), dict(pairwise(sys.argv)), os.environ["MESHD_MEMBER"]


async def handle(request: web.BaseRequest) -> web.StreamResponse:
    if (gates / f"{member} is ill").exists():
        return web.Response(status=503)
    if request.path == "/health":
        return web.Response()
    if request.headers.get("Authorization") != f"Bearer {os.environ['LLAMA_API_KEY']}":
        return web.Response(status=401)
    asked = await request.json()
    if asked.get("drop") in (member, "all"):
        request.transport.abort()
        return web.Response()
    about = {"member": member, "pid": os.getpid(), "model": asked["model"], "file": flags.get("--model")}
    if not asked.get("stream"):
        await gate(asked)
        return web.json_response(about | {"env": dict(os.environ)}, status=asked.get("status", 200))
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    event = f"data: {json.dumps(about | {'choices': [{'index': 0, 'delta': {'content': 'a'}}]})}\n\n".encode()
    for _ in range(asked.get("tokens", 3)):
        await response.write(event)
        await asyncio.sleep(asked.get("pause", 0))
    await gate(asked)
    await response.write(b"data: [DONE]\n\n")
    return response


async def gate(asked: dict) -> None:
    if name := asked.get("until"):
        (waiting := gates / f"{member} waits for {name}").touch()
        try:
            while not (gates / name).exists():  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        finally:
            waiting.unlink(missing_ok=True)


async def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    server = web.Server(handle, handler_cancellation=True, keepalive_timeout=5)
    await asyncio.get_running_loop().create_server(
        server, flags["--host"], int(flags["--port"]), backlog=1024
    )
    await asyncio.Event().wait()


asyncio.run(main())
