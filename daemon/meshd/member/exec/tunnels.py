"""Connects callers on the bus to replicas' ports. The leader takes no part: a caller shows its ticket."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from dataclasses import dataclass

from meshd.base.clock import now
from meshd.member.exec.relay import Relay
from meshd_protocol.services import TUNNEL_BYTES, TUNNEL_WAIT, TunnelReply, TunnelRequest

_MAX_CONNECTIONS_A_SERVICE = 256
_CONNECT_SECONDS = 2
# A caller asks every `TUNNEL_WAIT`, and may have to wait out a restart of the bus.
_SILENT_SECONDS = 60


@dataclass(eq=False)
class _Tunnel:
    connection: socket.socket
    connected: asyncio.Task[bool]
    relay: Relay
    heard_at: float = 0

    def close(self) -> None:
        self.connected.cancel()
        self.relay.close()
        # Once the loop has let go of it.
        self.connected.add_done_callback(lambda _: self.connection.close())


class Tunnels:
    def __init__(self, host_of: Callable[[str, int], str | None]) -> None:
        """`host_of` says where the replica of a ticket answers on a port, if there is one."""
        self._host_of = host_of
        # By ticket and connection.
        self._open: dict[tuple[str, str], _Tunnel] = {}

    async def exchange(self, request: TunnelRequest) -> TunnelReply:
        key = request.ticket, request.connection
        if not (tunnel := self._open.get(key) or self._connect(request)):
            return TunnelReply()
        tunnel.heard_at, relay = now(), tunnel.relay
        await asyncio.wait([tunnel.connected])
        if request.close or tunnel.connected.cancelled() or not tunnel.connected.result():
            self._close(key)
            return TunnelReply()
        try:
            relay.write(request.sent_at, request.data)
        except OSError:
            # What the replica said before it hung up can still be read.
            return TunnelReply()
        if request.end and relay.written == request.sent_at + len(request.data):
            with contextlib.suppress(OSError):
                tunnel.connection.shutdown(socket.SHUT_WR)
        if request.received is None:
            return TunnelReply(open=True, sent=relay.written)
        data = await relay.read(request.received, TUNNEL_WAIT)
        return TunnelReply(open=key in self._open, sent=relay.written, data=data, end=relay.ended)

    def close_silent(self, seconds: float = _SILENT_SECONDS) -> None:
        for key in [key for key, each in self._open.items() if each.heard_at <= now() - seconds]:
            self._close(key)

    def _close(self, key: tuple[str, str]) -> None:
        if tunnel := self._open.pop(key, None):
            tunnel.close()

    def _connect(self, request: TunnelRequest) -> _Tunnel | None:
        if not request.port or not (host := self._host_of(request.ticket, request.port)):
            return None
        if sum(ticket == request.ticket for ticket, _ in self._open) >= _MAX_CONNECTIONS_A_SERVICE:
            return None
        try:
            connection = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError:
            return None
        relay = Relay(TUNNEL_BYTES)
        connected = asyncio.create_task(_dial(connection, (host, request.port), relay))
        return self._open.setdefault(
            (request.ticket, request.connection), _Tunnel(connection, connected, relay)
        )


async def _dial(connection: socket.socket, address: tuple[str, int], relay: Relay) -> bool:
    try:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        async with asyncio.timeout(_CONNECT_SECONDS):
            await asyncio.get_running_loop().sock_connect(connection, address)
        relay.attach(connection.dup().detach())
    except OSError:
        return False
    return True
