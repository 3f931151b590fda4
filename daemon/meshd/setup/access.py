"""Reaches the store itself, which takes a daemon's login."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from pathlib import Path

from meshd.base.paths import MEMBER_FILE
from meshd.bus.known_servers import with_known_servers
from meshd.bus.link import BusError, Link
from meshd.client.async_client import AsyncClient
from meshd.client.connection import Patience
from meshd.client.discovery import Address, find_fleet
from meshd.config.daemon import Config, load_config
from meshd.setup.layout import state_dir
from meshd.store.streams import Store
from meshd_protocol.errors import MeshdError
from meshd_protocol.subjects import Subjects

_RETRY_SECONDS = 0.25


def address_of(config: Config) -> Address:
    return Address(fleet=config.fleet, bus=with_known_servers(config.bus, state_dir(config)))


def daemons_address(file: Path | None, server: str | None, fleet: str | None) -> Address:
    """That of a member's file, which is the installed one unless a server is named; or else the client's."""
    if not (file or server or os.environ.get("NATS_URL")) and os.access(MEMBER_FILE, os.R_OK):
        file = MEMBER_FILE
    if file and (config := load_config(file)).bus.servers:
        return address_of(config)
    return find_fleet(server, fleet)


@contextlib.asynccontextmanager
async def open_store(address: Address) -> AsyncIterator[Store]:
    # Pings would wait behind the data.
    link = Link(address.bus, pings=False)
    try:
        await link.open()
    except BusError:
        # A server that reloads its logins refuses whoever is just connecting.
        await asyncio.sleep(_RETRY_SECONDS)
        await link.open()
    try:
        yield Store(link, Subjects(address.fleet), link)
    finally:
        await link.close()


async def await_leader(address: Address) -> None:
    """Gives the daemons a moment to open a store, so that the next command finds the fleet working."""
    with contextlib.suppress(MeshdError):
        async with AsyncClient(address, patience=Patience(first_contact=15)) as client:
            await client.whoami()
