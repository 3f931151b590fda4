"""Queries the leader for `doctor` and `install`. Raises MeshdError when no leader can be reached."""

import asyncio
from typing import Any

from meshd.client.connection import Connection, Patience
from meshd.client.discovery import Address
from meshd.config.bus import BusSettings
from meshd_protocol.answers import StoreUse
from meshd_protocol.models import validate


def members(fleet: str, bus: BusSettings, patience: float) -> dict[str, dict[str, Any]]:
    return {member["name"]: member for member in _ask("members", fleet, bus, patience)["members"]}


def store_use(fleet: str, bus: BusSettings, patience: float) -> StoreUse:
    return validate(StoreUse, _ask("store", fleet, bus, patience))


def _ask(verb: str, fleet: str, bus: BusSettings, patience: float) -> dict[str, Any]:
    async def ask() -> dict[str, Any]:
        connection = Connection(Address(fleet=fleet, bus=bus), Patience(patience), lambda _: None)
        try:
            return await connection.call(verb, {})
        finally:
            await connection.close()

    return asyncio.run(ask())
