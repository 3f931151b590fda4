"""`meshd init`: every file that a new fleet needs, in one folder."""

import json
import os
import secrets
from collections.abc import Sequence
from pathlib import Path

from meshd.base.small_files import private_opener
from meshd.bus.server import find_server, server_version
from meshd.setup import bus_config
from meshd.setup.certificates import issue
from meshd.setup.hosts import BusHost, endpoint
from meshd_protocol.errors import MeshdError, invalid


def create(folder: Path, hosts: Sequence[BusHost], *, allow_adhoc: bool) -> list[Path]:
    """Write all of the files or none, and never over one that exists."""
    files = {
        folder / name: text for name, text in _render_files(folder.absolute(), hosts, allow_adhoc).items()
    }
    if taken := [path for path in files if os.path.lexists(path)]:
        raise invalid(f"{taken[0]} exists, and init never overwrites; name another folder")
    written: list[Path] = []
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path, text in files.items():
            with open(path, "x", encoding="utf-8", opener=private_opener) as file:
                written.append(path)
                file.write(text)
    except OSError as error:
        for path in written:
            path.unlink()
        raise invalid(f"{error.filename or folder}: {error.strerror}") from None
    return written


def _render_files(folder: Path, hosts: Sequence[BusHost], allow_adhoc: bool) -> dict[str, str]:
    certificates = issue(hosts)
    passwords = bus_config.Passwords(secrets.token_hex(24), secrets.token_hex(24))
    servers = json.dumps([f"tls://{endpoint(host.name, host.port)}" for host in hosts])

    def login(user: str, password: str) -> str:
        return (
            f'[bus]\nservers = {servers}\nuser = "{user}"\npassword = "{password}"\n'
            f'ca = """\n{certificates.authority}"""'
        )

    member = f"""\
# The same file for every machine: `sudo meshd install member.toml`.
# Whoever reads it can act as any member, so keep it private.
state_dir = "/var/lib/meshd"
# true: run any command or function that a submitter names. false: only the programs below.
allow_adhoc = {json.dumps(allow_adhoc)}

{login("member", passwords.member)}
replicas = {len(hosts)}

[run]
user = "meshd-job"
# Folders that items may write to, besides /tmp and their home. Run `meshd install` again after a change.
writable = []

[owner]
# "server" on a machine that nobody sits at.
policy = "workstation"

# [programs.render]
# command = ["blender", "-b", "/data/scene.blend", "-f", "{{}}"]
"""
    client = f"""\
# For whoever submits jobs: copy it to ~/.config/meshd/client.toml.
{login("submitter", passwords.submitter)}
"""
    version = _local_version()
    buses = {
        bus_config.config_name(number): bus_config.localize(
            bus_config.render(hosts, number, passwords), folder, folder / f"store-{number}", version
        )
        for number in range(1, len(hosts) + 1)
    }
    return {
        "member.toml": member,
        "client.toml": client,
        **buses,
        "ca.pem": certificates.authority,
        "bus.pem": certificates.bus,
        "bus.key": certificates.bus_key,
    }


def _local_version() -> tuple[int, ...]:
    """Return nats-server's version here, or () if there is none: `install` asks again on the bus host."""
    try:
        return server_version(find_server())
    except MeshdError:
        return ()
