"""What the commands that run a server share: the socket, and a client that lasts until they are stopped."""

import asyncio
import contextlib
import resource
import signal
import socket
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any

from meshd.base import tuning
from meshd.cli.options import chosen_fleet, chosen_server
from meshd.cli.terminal import say
from meshd_protocol.errors import invalid
from meshd_protocol.hosts import endpoint, is_loopback

if TYPE_CHECKING:
    from meshd.client.async_client import AsyncClient

_MAX_FILES = 65536


@contextlib.contextmanager
def listening(host: str, port: int) -> Iterator[tuple[socket.socket, str]]:
    """Gives the socket and its URL."""
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        why = (error.strerror or str(error)).partition(" (")[0]
        raise invalid(
            f"cannot listen on {endpoint(host, port)}: {why}; choose another with --listen"
        ) from None
    if not is_loopback(host):
        say("other machines can connect to this address, and nothing on it is encrypted")
    with listener:
        yield listener, f"http://{endpoint(host, listener.getsockname()[1])}"


def serve_until_stopped(serve: Callable[["AsyncClient"], Awaitable[None]], **options: Any) -> bool:
    """Returns whether SIGTERM ended it."""
    from meshd.client.async_client import AsyncClient

    async def run() -> bool:
        task = asyncio.current_task()
        assert task is not None
        stopped = asyncio.Event()

        def stop() -> None:
            stopped.set()
            task.cancel()

        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop)
        try:
            async with AsyncClient(chosen_server(), fleet=chosen_fleet(), **options) as client:
                await serve(client)
        except asyncio.CancelledError:
            if not stopped.is_set():
                raise
        return stopped.is_set()

    options.setdefault("notify", say)
    # Each stream takes two descriptors, and the usual limit is 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MAX_FILES)), hard))
    tuning.started()
    return asyncio.run(run())
