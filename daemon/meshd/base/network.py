"""This machine's own addresses: the one that others can reach, and the interface that holds it."""

import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from meshd_protocol.hosts import LOOPBACK, is_loopback

# Bridges of containers and virtual machines, which other machines have no route to.
_PRIVATE_BRIDGES = ("docker", "br-", "virbr", "lxc", "lxd", "cni", "podman")


class Interface(NamedTuple):
    ip: str
    # None where the address is not this machine's own, as behind NAT.
    name: str | None


LOOPBACK_INTERFACE = Interface(LOOPBACK, None)


def bind_error(host: str, port: int) -> int | None:
    """The `errno` that a server would meet there, if any."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            # As servers do, so that the closed connections of an earlier one do not count.
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        return error.errno
    return None


def outward_interfaces() -> list[Interface]:
    """The IPv4 addresses that other machines may reach, the default route's first."""
    import psutil

    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    routed: list[str] = []
    with suppress(OSError):
        routes = map(str.split, Path("/proc/net/route").read_text().splitlines())
        routed = [name for name, destination, *_ in routes if destination == "00000000"]
    found = [each for each in _interfaces() if each.name in up and ":" not in each.ip]
    found.sort(key=lambda each: (each.name not in routed[:1], str(each.name).startswith(_PRIVATE_BRIDGES)))
    return [each for each in found if not is_loopback(each.ip)]


def interface_for(address: str) -> Interface:
    """Where to listen so as to be reached at an address or a host name. Looking a name up may block."""
    try:
        answers = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return Interface(address, None)
    ips = sorted((str(each[4][0]) for each in answers), key=lambda ip: (is_loopback(ip), ":" in ip))
    # Debian and Ubuntu resolve a machine's own name to 127.0.1.1, which is not what others get for it.
    if is_loopback(ips[0]) and not is_loopback(address) and (outward := outward_interfaces()):
        return outward[0]
    names = {each.ip: each.name for each in _interfaces()}
    return Interface(ips[0], names.get(ips[0], names.get(LOOPBACK) if is_loopback(ips[0]) else None))


def _interfaces() -> list[Interface]:
    import psutil

    return [
        Interface(each.address, name)
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family in (socket.AF_INET, socket.AF_INET6)
    ]
