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

# The key of each file in the configuration, and its name in the folder.
TLS_FILES = {"ca_file": "ca.pem", "cert_file": "bus.pem", "key_file": "bus.key"}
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
{_cluster(hosts, host) if clustered else ""}
{logins}"""


def localize(text: str, folder: Path, store: Path, version: tuple[int, ...]) -> str:
    """Fit a configuration to this machine's paths and server version. Whatever else was edited stays."""
    paths = {key: folder / name for key, name in TLS_FILES.items()} | {"store_dir": store}
    text = re.sub(
        rf"(?m)^( *)({'|'.join(paths)}): .*$",
        lambda line: f"{line[1]}{line[2]}: {json.dumps(str(paths[line[2]]), ensure_ascii=False)}",
        text,
    )
    sync = SYNC_LINE if version >= SYNC_SINCE else f"# {SYNC_LINE}"
    return re.sub(rf"(?m)^( *)(# )?{SYNC_LINE}$", rf"\1{sync}", text)


def _cluster(hosts: Sequence[BusHost], host: BusHost) -> str:
    routes = json.dumps([f"nats://{endpoint(each.name, each.route_port)}" for each in hosts])
    return f"""
cluster {{
  name: meshd
  listen: "{endpoint(host.interface, host.route_port)}"
  routes: {routes}
  # Clients know every host by the name in the certificate, and need no other addresses.
  no_advertise: true
  # Both ends of a route must show the bus's certificate.
  tls {{
    ca_file: "ca.pem"
    cert_file: "bus.pem"
    key_file: "bus.key"
  }}
}}
"""
