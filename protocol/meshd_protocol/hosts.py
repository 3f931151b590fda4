"""Writes and judges host addresses."""

import ipaddress
from contextlib import suppress

LOOPBACK = "127.0.0.1"


def endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
