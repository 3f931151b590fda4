"""Parses and describes the machines that run the bus."""

import contextlib
import ipaddress
import re
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

from meshd.base.network import bind_error, outward_interfaces
from meshd.bus.accounts import ROUTE_OFFSET
from meshd_protocol.errors import MeshdError, invalid
from meshd_protocol.hosts import endpoint

CLIENT_PORT = 4222
_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"


@dataclass(frozen=True)
class BusHost:
    name: str
    port: int = CLIENT_PORT

    @classmethod
    def of(cls, url: str) -> "BusHost":
        parts = urlsplit(url)
        return cls(parts.hostname or "", CLIENT_PORT if parts.port is None else parts.port)

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        try:
            return ipaddress.ip_address(self.name)
        except ValueError:
            return None

    @property
    def url(self) -> str:
        return f"tls://{endpoint(self.name, self.port)}"

    @property
    def route_port(self) -> int:
        return self.port + ROUTE_OFFSET

    @property
    def interface(self) -> str:
        """The address to listen on. Not the name: on Debian, a machine resolves its own to 127.0.1.1."""
        if self.ip and self.ip.is_loopback:
            return self.name
        return "127.0.0.1" if self.name == "localhost" else "0.0.0.0"

    def is_this_machine(self) -> bool:
        try:
            addresses = socket.getaddrinfo(self.name, 0, type=socket.SOCK_STREAM)
        except OSError:
            return self.name == socket.gethostname().lower()
        # Only a machine's own addresses can be bound.
        return any(not bind_error(str(address[0]), 0) for *_, address in addresses)

    def port_is_free(self) -> bool:
        return not bind_error(self.interface, self.port)


def this_host() -> BusHost:
    """This machine by its name, if that leads to an address that others can reach, or else by the address."""
    outward, name = [each.ip for each in outward_interfaces()], socket.gethostname().lower()
    with contextlib.suppress(OSError, MeshdError):
        if socket.gethostbyname(name) in outward:
            return parse_host(name)
    return BusHost(outward[0] if outward else "localhost")


def parse_hosts(text: str) -> list[BusHost]:
    hosts = [parse_host(each.strip(), "--bus: ") for each in text.split(",")]
    if len(hosts) not in (1, 3):
        raise invalid(f"--bus takes one host, or three to survive the loss of one, not {len(hosts)}")
    if len(set(hosts)) < len(hosts):
        raise invalid("--bus names a host twice")
    return hosts


def parse_host(text: str, where: str = "") -> BusHost:
    error = invalid(f"{where}{text[:80]!r} is not a host, such as bus1, 10.0.0.5:4222 or [fd00::5]")
    if not re.fullmatch(r"[A-Za-z0-9.:\[\]-]{1,253}", text):
        raise error
    try:
        host = BusHost.of(f"//{text}")
    except ValueError:
        raise error from None
    named = not host.ip.is_unspecified if host.ip else re.fullmatch(rf"{_LABEL}(\.{_LABEL})*", host.name)
    if not named or not 0 < host.port <= 65535 - ROUTE_OFFSET:
        raise error
    return host
