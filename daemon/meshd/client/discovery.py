"""Finds the fleet, and the login to it.

In order: the given address; `NATS_URL`; this user's `client.toml`; the login that the installed daemon has
for this user; the machine's `client.toml`; this user's own daemon.
"""

import getpass
import json
import os
import socket
import time
import tomllib
from contextlib import suppress
from functools import cache
from pathlib import Path

from pydantic import Field

from meshd.base.control_socket import exchange
from meshd.base.paths import client_files, on_a_member, served_bus_file, service_socket
from meshd.config.bus import BusSettings, loopback_bus
from meshd_protocol.errors import ErrorCode, MeshdError, invalid
from meshd_protocol.models import InputModel, validate
from meshd_protocol.subjects import DEFAULT_FLEET, FleetName

HOW_TO_LOG_IN = "ask an administrator for a token from `meshd user add`, and give it to `meshd login`"
_CREDENTIALS = {"user": "NATS_USER", "password": "NATS_PASSWORD", "creds": "NATS_CREDS", "ca": "NATS_CA"}
# Long enough for the daemon to restart, or for a leader to be elected.
_DAEMON_SECONDS, _RETRY_SECONDS = 8, 0.2


class Address(InputModel):
    """Where a fleet is. It is also the form of `client.toml`."""

    fleet: FleetName = DEFAULT_FLEET
    bus: BusSettings = Field(default_factory=BusSettings)


class NoFleetError(MeshdError):
    """Nothing names a fleet, as opposed to a named fleet that is out of reach."""


@cache
def login_name() -> str | None:
    # A container's user may have no name.
    with suppress(KeyError, OSError):
        return getpass.getuser()
    return None


def find_fleet(server: str | None = None, fleet: str | None = None) -> Address:
    if server is not None and not server.strip():
        raise invalid("the server's address is empty")
    found = (
        _from_urls(server or os.environ.get("NATS_URL"))
        or _from_client_file(client_files()[0])
        or _from_machine()
    )
    if found is None:
        fix = f"{HOW_TO_LOG_IN}; or give --server, set NATS_URL, or start `meshd serve`"
        raise NoFleetError("unavailable", f"no fleet is configured: {fix}")
    name = fleet or os.environ.get("MESHD_FLEET") or found.fleet
    return validate(Address, {"fleet": name, "bus": found.bus})


def _from_urls(urls: str | None) -> Address | None:
    if not urls:
        return None
    credentials = {key: os.environ[name] for key, name in _CREDENTIALS.items() if os.environ.get(name)}
    servers = [url.strip() for url in urls.split(",")]
    return Address(bus=validate(BusSettings, {"servers": servers, **credentials}))


def _from_client_file(path: Path) -> Address | None:
    try:
        address = validate(Address, tomllib.loads(path.read_text("utf-8-sig")))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise invalid(f"{path}: {error.strerror}") from None
    except (ValueError, MeshdError) as error:
        raise invalid(f"{path}: {error}") from None
    if not address.bus.servers:
        raise invalid(f"{path}: [bus] names no servers")
    return Address(fleet=address.fleet, bus=address.bus.located_in(path.parent))


def _from_machine() -> Address | None:
    try:
        own = _from_installed_daemon() if on_a_member() else None
    except MeshdError as error:
        # Never the machine's shared login in its place: others could read what is sent under that.
        if error.code == ErrorCode.FORBIDDEN and (served := served_bus()):
            return served
        raise
    return own or _from_client_file(client_files()[1]) or served_bus()


def _from_installed_daemon() -> Address | None:
    """This user's own login, or None if the fleet's bus has no logins."""
    give_up = time.monotonic() + _DAEMON_SECONDS
    while True:
        try:
            answer = json.loads(exchange(service_socket(), '{"verb": "login"}'))
        except OSError as error:
            fix = "start it with `sudo systemctl start meshd`, or use `meshd login`"
            why = f"this machine's daemon has your login, and does not answer ({error.strerror or error})"
            answer = {"code": ErrorCode.UNAVAILABLE, "error": f"{why}; {fix}"}
        if not answer.get("code"):
            return validate(Address, answer["address"]) if answer.get("address") else None
        if answer["code"] != ErrorCode.UNAVAILABLE or time.monotonic() > give_up:
            raise MeshdError(answer["code"], answer["error"])
        time.sleep(_RETRY_SECONDS)


def served_bus() -> Address | None:
    """The bus that this user's `meshd serve` started, if it is listening."""
    try:
        login = json.loads(served_bus_file().read_text())
        socket.create_connection(("127.0.0.1", login["port"]), timeout=1).close()
    except OSError:
        return None
    return Address(bus=loopback_bus(login["port"], login["password"]))
