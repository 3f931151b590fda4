"""A connection to a replica's port that goes over the bus, and so also reaches its member's loopback."""

import asyncio
import contextlib
from typing import Any
from urllib.parse import urlsplit
from uuid import uuid4

from meshd.client.connection import Connection
from meshd_protocol.answers import Endpoint
from meshd_protocol.errors import MeshdError
from meshd_protocol.services import TUNNEL_BYTES, TunnelReply, TunnelRequest

_FULL_PAUSE = 0.02


class Tunnel:
    """One task may read while another writes. Each method raises `ConnectionError` once it is broken."""

    def __init__(self, connection: Connection, ticket: str, replica: Endpoint) -> None:
        self._connection = connection
        self._replica = replica
        self._names = {"ticket": ticket, "connection": uuid4().hex}
        self._sent = self._received = 0
        self._ended = False

    async def open(self) -> None:
        await self._ask(port=urlsplit(self._replica.url).port)

    async def read(self) -> bytes:
        """The next bytes, or none once the replica has hung up."""
        while not self._ended:
            reply = await self._ask(received=self._received)
            self._received, self._ended = self._received + len(reply.data), reply.end
            if reply.data:
                return reply.data
        return b""

    async def write(self, data: bytes) -> None:
        start = self._sent
        while rest := data[self._sent - start :][:TUNNEL_BYTES]:
            if (sent := (await self._ask(sent_at=self._sent, data=rest)).sent) == self._sent:
                await asyncio.sleep(_FULL_PAUSE)
            self._sent = sent

    async def write_eof(self) -> None:
        await self._ask(sent_at=self._sent, end=True)

    async def close(self) -> None:
        with contextlib.suppress(ConnectionError):
            await self._ask(close=True)

    async def _ask(self, **fields: Any) -> TunnelReply:
        try:
            reply = await self._connection.tunnel(self._replica.member, TunnelRequest(**self._names | fields))
        except MeshdError as error:
            raise ConnectionError(f"{self._replica.member} does not answer: {error}") from None
        if not reply.open:
            raise ConnectionResetError(f"the replica on {self._replica.member} takes no connection")
        return reply
