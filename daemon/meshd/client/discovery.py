"""Finds the fleet: the given address, then `NATS_URL`, then `client.toml`, then this user's own daemon."""

import json
import os
import socket
import tomllib

from pydantic import Field

from meshd.base.paths import client_files, served_bus_file
from meshd.config.bus import BusSettings, loopback_bus
from meshd_protocol.errors import MeshdError, invalid
from meshd_protocol.models import InputModel, validate
from meshd_protocol.subjects import DEFAULT_FLEET, FleetName

_CREDENTIALS = {"user": "NATS_USER", "password": "NATS_PASSWORD", "creds": "NATS_CREDS", "ca": "NATS_CA"}


class Address(InputModel):
    """Where a fleet is. It is also the form of `client.toml`."""

    fleet: FleetName = DEFAULT_FLEET
    bus: BusSettings = Field(default_factory=BusSettings)


class NoFleetError(MeshdError):
    """Nothing names a fleet, as opposed to a named fleet that is out of reach."""


def find_fleet(server: str | None = None, fleet: str | None = None) -> Address:
    if server is not None and not server.strip():
        raise invalid("the server's address is empty")
    found = _from_urls(server or os.environ.get("NATS_URL")) or _from_client_file() or served_bus()
    if found is None:
        fix = "give --server, set NATS_URL, write client.toml, or start `meshd serve`"
        raise NoFleetError("unavailable", f"no fleet is configured: {fix}")
    name = fleet or os.environ.get("MESHD_FLEET") or found.fleet
    return validate(Address, {"fleet": name, "bus": found.bus})


def _from_urls(urls: str | None) -> Address | None:
    if not urls:
        return None
    credentials = {key: os.environ[name] for key, name in _CREDENTIALS.items() if os.environ.get(name)}
    servers = [url.strip() for url in urls.split(",")]
    return Address(bus=validate(BusSettings, {"servers": servers, **credentials}))


def _from_client_file() -> Address | None:
    for path in client_files():
        try:
            address = validate(Address, tomllib.loads(path.read_text("utf-8-sig")))
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            raise invalid(f"{path}: {error.strerror}") from None
        except (ValueError, MeshdError) as error:
            raise invalid(f"{path}: {error}") from None
        if not address.bus.servers:
            raise invalid(f"{path}: [bus] names no servers")
        return Address(fleet=address.fleet, bus=address.bus.located_in(path.parent))
    return None


def served_bus() -> Address | None:
    """The bus that this user's `meshd serve` started, if it is listening."""
    try:
        login = json.loads(served_bus_file().read_text())
        socket.create_connection(("127.0.0.1", login["port"]), timeout=1).close()
    except OSError:
        return None
    return Address(bus=loopback_bus(login["port"], login["password"]))
