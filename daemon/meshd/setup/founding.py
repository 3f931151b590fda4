"""A short-lived server that votes for the first bus host, whose own server still serves the fleet."""

import asyncio
import contextlib
import shutil
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path

from meshd.base.state_dir import write_private
from meshd.bus.server import Server, find_server, server_version
from meshd.setup import bus_config
from meshd.setup.hosts import BusHost

# Any free port, where no daemon will find it.
_NOWHERE = "127.0.0.1:-1"


@contextlib.asynccontextmanager
async def founding_server(
    text: str, hosts: Sequence[BusHost], tls: Mapping[str, str], folder: Path, warn: Callable[[str], None]
) -> AsyncIterator[None]:
    """`text` is the single server's configuration. `folder` is emptied before and removed afterwards."""
    binary, store = find_server(), folder / "store"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(0o700)  # noqa: ASYNC240
    for name, content in tls.items():
        write_private(folder / name, content)
    grown = bus_config.listening_on(bus_config.grown(text, hosts, 1), _NOWHERE)
    own = bus_config.localize(grown, folder, store, server_version(binary))

    def on_log_line(line: str) -> None:
        if "[FTL]" in line:
            warn(line)

    server = Server(store, folder / "bus.conf", lambda: own, on_log_line, warn, binary, durable=False)
    running = asyncio.create_task(asyncio.to_thread(server.run))
    try:
        yield
    finally:
        server.stop()
        await running
        shutil.rmtree(folder, ignore_errors=True)
