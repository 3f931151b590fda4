"""A local port that leads to a service's ready replica, wherever it moves."""

import asyncio
import contextlib
import socket
from collections.abc import Callable

from meshd.client.async_client import AsyncClient
from meshd.client.tunnel import Tunnel
from meshd.web.directory import HOLD_SECONDS, ServiceWatch
from meshd_protocol.services import TUNNEL_BYTES

_CHECK_SECONDS = 0.5


async def forward_port(
    client: AsyncClient, job: int, listener: socket.socket, on_ready: Callable[[], None]
) -> None:
    """Serves until the job ends."""
    watch = ServiceWatch(client)

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Python 3.11 logs a traceback for a handler that is cancelled.
        with (
            contextlib.closing(writer),
            contextlib.suppress(OSError, asyncio.CancelledError),
            watch.calling(job),
        ):
            async with asyncio.timeout(HOLD_SECONDS):
                tunnel = await _connect(client, watch, job)
            await _join(reader, writer, tunnel)

    await watch.refresh()
    server, watching = await asyncio.start_server(serve, sock=listener), asyncio.create_task(watch.run())
    try:
        on_ready()
        while job in watch.services:
            if (await asyncio.wait([watching], timeout=_CHECK_SECONDS))[0]:
                watching.result()
    finally:
        watching.cancel()
        server.close()


async def _connect(client: AsyncClient, watch: ServiceWatch, job: int) -> Tunnel:
    while service := watch.services.get(job):
        # Always the first, since a service such as Jupyter keeps its state in one replica.
        for replica in (each for each in service.endpoints if each.ready):
            with contextlib.suppress(ConnectionError):
                return await client.tunnel(service, replica)
        await watch.newer()
    raise ConnectionRefusedError


async def _join(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, tunnel: Tunnel) -> None:
    async def send() -> None:
        with contextlib.suppress(OSError):
            while data := await reader.read(TUNNEL_BYTES):
                await tunnel.write(data)
            await tunnel.write_eof()

    sending = asyncio.create_task(send())
    try:
        while data := await tunnel.read():
            writer.write(data)
            await writer.drain()
    finally:
        sending.cancel()
        writer.close()
        await tunnel.close()
