"""nats-server's configuration for a secured fleet.

Subject permissions cannot confine a submitter, who chooses the subject that the server or the leader
replies on. So submitters have an account of their own, and replies land there.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from meshd.bus.server import SYNC_SINCE
from meshd.setup.hosts import BusHost, endpoint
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
    host, subjects = hosts[number - 1], Subjects()
    api, events = subjects.api("*"), f"{subjects.fleet}.events.*"
    if len(hosts) == 1:
        cluster, submit_export = "", f'\n      {{ service: "{subjects.submit}", accounts: [SUBMITTERS] }}'
        submit_import = f'{{ service: {{ account: MEMBERS, subject: "{subjects.submit}" }} }}'
    else:
        cluster, submit_export = _cluster(hosts, host), ""
        submit_import = (
            "# One bad header can disable a replicated stream, so submissions go through the leader.\n      "
            f'{{ service: {{ account: MEMBERS, subject: "{subjects.api("submit")}" }}, '
            f'to: "{subjects.submit}" }}'
        )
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
{cluster}
accounts {{
  # The daemons. They trust each other, and own the streams.
  MEMBERS {{
    jetstream: enabled
    users: [{{ user: member, password: "{passwords.member}" }}]
    exports: [
      {{ service: "{api}", accounts: [SUBMITTERS] }}{submit_export}
      {{ stream: "{events}", accounts: [SUBMITTERS] }}
    ]
  }}
  # People and their programs. A reply lands in this account, whatever subject they name for it.
  SUBMITTERS {{
    users: [{{
      user: submitter, password: "{passwords.submitter}"
      permissions {{ publish: ["{api}", "{subjects.submit}", "_INBOX.>"] }}
    }}]
    imports: [
      {{ service: {{ account: MEMBERS, subject: "{api}" }} }}
      {submit_import}
      {{ stream: {{ account: MEMBERS, subject: "{events}" }} }}
    ]
  }}
}}
"""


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
