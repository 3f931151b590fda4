"""Asks the fleet who its members are, with a given login."""

import asyncio
from typing import Any

from meshd.bus.settings import BusSettings
from meshd.client.connection import Connection, Patience
from meshd.client.discovery import Address


def members(fleet: str, bus: BusSettings, patience: float) -> dict[str, dict[str, Any]]:
    """By name. Raises MeshdError with the cause when the bus or a leader is out of reach."""

    async def ask() -> dict[str, Any]:
        connection = Connection(Address(fleet=fleet, bus=bus), Patience(patience), lambda _: None)
        try:
            return await connection.call("members", {})
        finally:
            await connection.close()

    return {member["name"]: member for member in asyncio.run(ask())["members"]}
