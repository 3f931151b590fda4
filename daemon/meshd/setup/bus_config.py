"""nats-server's configuration for a secured fleet."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from meshd.bus import accounts
from meshd.bus.server import SYNC_SINCE
from meshd.setup.hosts import BusHost
from meshd_protocol.hosts import endpoint
from meshd_protocol.subjects import Subjects

# The authority's certificate, the bus's certificate and its key.
TLS_FILES = ("ca.pem", "bus.pem", "bus.key")
# The same for the routes of a bus that has grown. Servers check each other's names, and the first authority
# cannot sign new ones.
ROUTE_FILES = ("routes-ca.pem", "routes.pem", "routes.key")
_TLS_PATH = re.compile(r'(?m)^( *(?:ca|cert|key)_file): "(?:.*/)?(.*)"$')
SYNC_LINE = "sync_interval: always"


@dataclass(frozen=True)
class Passwords:
    member: str
    submitter: str


def config_name(number: int) -> str:
    """Name the file of the server at this place in `[bus] servers`, counted from 1."""
    return f"bus-{number}.conf"


def render(hosts: Sequence[BusHost], number: int, passwords: Passwords) -> str:
    """Return the configuration of one bus host. Its paths are relative until `localize` sets them."""
    host, clustered = hosts[number - 1], len(hosts) > 1
    logins = accounts.render(Subjects(), "member", passwords.member, passwords.submitter, clustered=clustered)
    return f"""\
# The bus on {host.name}. It holds both passwords: keep it private.
server_name: bus-{number}
listen: "{endpoint(host.interface, host.port)}"

tls {{
  cert_file: "bus.pem"
  key_file: "bus.key"
}}

jetstream {{
  store_dir: "store"
  # Keeps acknowledged jobs through a power cut. nats-server refuses it before version 2.10.
  # {SYNC_LINE}
}}
{_cluster(hosts, host, TLS_FILES) if clustered else ""}
{logins}"""


def localize(text: str, folder: Path, store: Path, version: tuple[int, ...]) -> str:
    """Fit a configuration to this machine's paths and server version. Whatever else was edited stays."""
    text = _TLS_PATH.sub(lambda line: f"{line[1]}: {_quoted(folder / line[2])}", text)
    text = re.sub(r"(?m)^( *store_dir): .*$", lambda line: f"{line[1]}: {_quoted(store)}", text)
    sync = SYNC_LINE if version >= SYNC_SINCE else f"# {SYNC_LINE}"
    return re.sub(rf"(?m)^( *)(# )?{SYNC_LINE}$", rf"\1{sync}", text)


def grown(text: str, hosts: Sequence[BusHost], number: int) -> str:
    """Turn the configuration of a single server into that of one of three. Whatever was edited stays."""
    host = hosts[number - 1]
    text = re.sub(r"\A# The bus on \S+\.", f"# The bus on {host.name}.", text)
    text = re.sub(r"(?m)^server_name: .*$", f"server_name: bus-{number}", text)
    if number > 1:
        text = listening_on(text, endpoint(host.interface, host.port))
    return text + _cluster(hosts, host, ROUTE_FILES)


def listening_on(text: str, address: str) -> str:
    return re.sub(r"(?m)^listen: .*$", f'listen: "{address}"', text)


def tls_files(text: str) -> list[str]:
    """Name the files that have to lie beside a configuration."""
    return list(dict.fromkeys([TLS_FILES[0], *(name for _, name in _TLS_PATH.findall(text))]))


def listens_on(text: str) -> BusHost:
    found = re.search(r'(?m)^listen: "(.+)"', text)
    return BusHost.of(f"//{found[1] if found else ''}")


def _quoted(path: Path) -> str:
    return json.dumps(str(path), ensure_ascii=False)


def _cluster(hosts: Sequence[BusHost], host: BusHost, files: Sequence[str]) -> str:
    routes = json.dumps([f"nats://{endpoint(each.name, each.route_port)}" for each in hosts])
    return f"""
cluster {{
  name: meshd
  listen: "{endpoint(host.interface, host.route_port)}"
  routes: {routes}
  # Clients have every host from their login or from the leader, and need no other addresses.
  no_advertise: true
  # Both ends of a route must show the bus's certificate.
  tls {{
    ca_file: "{files[0]}"
    cert_file: "{files[1]}"
    key_file: "{files[2]}"
  }}
}}
"""
