"""The port of a replica or of a gang's part: whether it is free, and when the replica answers on it."""

import asyncio
import errno
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

LOOPBACK = "127.0.0.1"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5
_CONNECT_SECONDS = 1

Probe = Callable[[str, int], Awaitable[bool]]


class PortTakenError(Exception):
    """Some other program has it."""


@dataclass(frozen=True)
class FreePort:
    number: int
    # Where a program of this machine could listen on it, the member's own address first.
    hosts: list[str]

    async def answered(self, probe: Probe) -> str:
        """Returns the host that answers, however long that takes."""
        pause = _FIRST_PAUSE
        while True:
            await asyncio.sleep(pause)
            for host in self.hosts:
                if await probe(host, self.number):
                    return host
            pause = min(_LONGEST_PAUSE, pause * 1.25)


async def free_port(address: str | None, number: int) -> FreePort:
    """An address that is not this machine's own, as behind NAT, is left out."""
    hosts = dict.fromkeys((address or LOOPBACK, LOOPBACK))
    # In a thread, since the address may be a name to look up.
    return FreePort(number, [host for host in hosts if await asyncio.to_thread(_can_bind, host, number)])


async def accepts(host: str, port: int) -> bool:
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, host, port)
    except OSError:
        return False
    # With nobody listening, a connection can be given this very port as its own end, and meet itself.
    itself = transport.get_extra_info("sockname") == transport.get_extra_info("peername")
    transport.close()
    return not itself


def _can_bind(host: str, port: int) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            # As servers do, so that the closed connections of an earlier replica do not count.
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise PortTakenError from None
        return False
    return True
