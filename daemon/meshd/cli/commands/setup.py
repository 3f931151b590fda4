"""`meshd init`, `install` and `doctor`."""

import dataclasses
import json
import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from meshd.cli.options import chosen_fleet, chosen_server, fleet_options, json_option
from meshd.cli.terminal import ExitCode, print_table, say
from meshd_protocol.errors import MeshdError

if TYPE_CHECKING:
    from meshd.config.daemon import Config

_JOIN_SECONDS = 12


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option(
    "--bus", required=True, metavar="HOST[,HOST,HOST]", help="The bus hosts, as every machine names them."
)
@click.option("--allow-adhoc", is_flag=True, help="Let submitters run any command, not only named programs.")
@click.option("--as-submitter", is_flag=True, help="Run people's items under their own Unix accounts.")
def init(folder: Path, bus: str, allow_adhoc: bool, as_submitter: bool) -> None:
    """Write the files of a new fleet, with TLS and its accounts.

    It never overwrites a file.
    """
    from meshd.setup.fleet_files import create
    from meshd.setup.hosts import parse_hosts

    hosts = parse_hosts(bus)
    for path in create(folder, hosts, allow_adhoc=allow_adhoc, as_submitter=as_submitter):
        print(path)
    command = f"sudo meshd install {shlex.quote(str(folder / 'member.toml'))}"
    say(f"on {', '.join(host.name for host in hosts)}, with this whole folder: {command}")
    say("on every other machine, with member.toml alone: sudo meshd install member.toml")
    say("to let someone in: `sudo usermod -aG meshd-submit NAME` on a member, or `sudo meshd user add NAME`")
    if not allow_adhoc:
        say("members will run only the [programs] that you add to member.toml")


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--bus-host", metavar="HOST", help="Which bus host this is, if its addresses do not tell.")
def install(file: Path, bus_host: str | None) -> ExitCode:
    """Install and start the service from a member.toml, and the bus on a bus host.

    Run it again on /etc/meshd/member.toml after an edit or an upgrade.
    """
    from meshd.setup import installer
    from meshd.setup.layout import lay_out

    installer.require_systemd_and_root()
    layout = lay_out(file, bus_host)
    installer.install(layout)
    say("started meshd-bus.service and meshd.service" if layout.bus else "started meshd.service")
    if layout.durability_gap:
        say(layout.durability_gap)
    if not layout.config.run.user:
        say("items can read this member's credentials, since it sets no [run] user")
    if not (why := _wait_to_join(layout.config)):
        say(f"{layout.config.name} has joined the fleet")
        return ExitCode.OK
    if layout.bus and len(layout.config.bus.servers) > 1 and installer.is_active("meshd"):
        say(f"not joined yet, which is normal until every bus host is installed: {why}")
        return ExitCode.OK
    say(f"installed, but not joined: {why}; see `sudo meshd doctor`")
    return ExitCode.OUT_OF_REACH


def _wait_to_join(config: "Config") -> str | None:
    """Waits until the leader lists this member as up. Returns None then, or else why it has not joined."""
    from meshd.client.blocking import Client
    from meshd.client.connection import Patience
    from meshd.client.discovery import Address
    from meshd.setup import installer

    give_up, why = time.monotonic() + _JOIN_SECONDS, None
    while time.monotonic() < give_up:
        time.sleep(0.25)
        try:
            with Client(Address(fleet=config.fleet, bus=config.bus), patience=Patience(1, 1)) as client:
                up = any(each.up and each.name == config.name for each in client.members())
        except MeshdError as error:
            why = error.message
            continue
        if up and installer.is_active("meshd"):
            return None
        why = "the leader has not heard from this member"
    return why


@click.command()
@click.option("--config", type=click.Path(path_type=Path), metavar="FILE", help="Default: the installed one.")
@json_option
@fleet_options
def doctor(config: Path | None, as_json: bool) -> ExitCode:
    """Check this machine, and name the fix for each fault.

    The exit code is 1 if a check failed. A warning does not count.
    """
    from meshd.setup.doctor import examine

    findings = list(examine(config, chosen_server(), chosen_fleet()))
    if as_json:
        print(json.dumps([dataclasses.asdict(each) for each in findings]))
    else:
        rows: list[tuple[str, str, str]] = []
        for each in findings:
            rows.append((each.state, each.check, each.detail))
            if each.fix:
                rows.append(("", "", f"fix: {each.fix}"))
        print_table(rows)
    return ExitCode.JOB_FAILED if any(each.state == "failed" for each in findings) else ExitCode.OK
