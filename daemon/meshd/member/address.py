"""Chooses the address that a member gives the fleet."""

import errno

from meshd.base.network import bind_error, outward_interfaces
from meshd_protocol.hosts import is_loopback


def reachable_address(local: str, bus_port: int) -> str:
    """`local` is this end of the bus connection. On the bus's own host that is loopback."""
    if not is_loopback(local):
        return local
    listening = (
        each.ip for each in outward_interfaces() if bind_error(each.ip, bus_port) == errno.EADDRINUSE
    )
    return next(listening, local)
