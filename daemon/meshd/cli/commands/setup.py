"""The commands that set a machine up, check it and take it down again."""

import dataclasses
import json
import shlex
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from meshd.base.paths import MEMBER_FILE
from meshd.cli.options import chosen_fleet, chosen_server, fleet_options, json_option
from meshd.cli.terminal import ExitCode, print_table, say, unwind_on_signals
from meshd_protocol.errors import MeshdError, invalid

if TYPE_CHECKING:
    from meshd.config.daemon import Config
    from meshd.setup.layout import Layout

_JOIN_SECONDS = 15
_LET_IN = "to let someone in: `sudo usermod -aG meshd-submit NAME` on a member, or `sudo meshd user add NAME`"
_now_option = click.option("--now", is_flag=True, help="Do not wait for items that cannot checkpoint.")


@click.command()
@click.argument("folder", metavar="[DIR]", type=click.Path(path_type=Path), required=False)
@click.option("--bus", metavar="HOST[,HOST,HOST]", help="As every machine names them. Default: this machine.")
@click.option("--allow-adhoc", is_flag=True, help="Let submitters run any command, not only named programs.")
@click.option("--as-submitter", is_flag=True, help="Run people's items under their own Unix accounts.")
def init(folder: Path | None, bus: str | None, allow_adhoc: bool, as_submitter: bool) -> ExitCode:
    """Make a new fleet, with this machine as its bus host and first member.

    With DIR, it only writes the fleet's files there, for `meshd install`. It never overwrites a file.
    """
    from meshd.setup import services
    from meshd.setup.fleet_files import create
    from meshd.setup.hosts import parse_hosts, this_host
    from meshd.setup.layout import lay_out

    hosts, code = [this_host()] if bus is None else parse_hosts(bus), ExitCode.OK
    if folder:
        for path in create(folder, hosts, allow_adhoc=allow_adhoc, as_submitter=as_submitter):
            print(path)
        command = f"sudo meshd install {shlex.quote(str(folder / 'member.toml'))}"
        say(f"on {', '.join(host.name for host in hosts)}, with this whole folder: {command}")
    else:
        services.require_systemd_and_root("init, with no DIR,")
        if len(hosts) > 1:
            raise invalid(
                "--bus: start with this machine, and add two more with `meshd bus grow`; or give DIR"
            )
        if MEMBER_FILE.exists():
            fix = f"start it with `meshd install {MEMBER_FILE}`, or delete it with `meshd uninstall --purge`"
            raise invalid(f"this machine has a fleet's settings already; {fix}")
        with tempfile.TemporaryDirectory() as files:
            create(Path(files), hosts, allow_adhoc=allow_adhoc, as_submitter=as_submitter)
            layout = lay_out(Path(files, "member.toml"), hosts[0].name)
        if code := _install(layout, now=True):
            return code
        say(f"other machines will reach the bus at {hosts[0].url}")
    say("to add a machine: `sudo meshd invite` here, and `sudo meshd join TOKEN` there")
    say(_LET_IN)
    if not allow_adhoc:
        say("members will run only the [programs] that you add to member.toml")
    return code


@click.command()
@click.argument("token")
@click.option("--name", help="This member's name. Default: the one that it has, or the host name.")
@click.option(
    "--config", type=click.Path(path_type=Path), metavar="FILE", help="Settings, in place of the token's."
)
@click.option(
    "--output", type=click.Path(path_type=Path), metavar="FILE", help="Only write a member.toml there."
)
@_now_option
def join(token: str, name: str | None, config: Path | None, output: Path | None, now: bool) -> ExitCode:
    """Install this machine as a member, with a token from `meshd invite`.

    A machine that is a member already keeps its settings, and gets a login of its own. With -, it reads the
    token from stdin.
    """
    from meshd.client import tokens
    from meshd.config.daemon import load_config
    from meshd.setup import installer, services
    from meshd.setup.joining import Enrolment, write_joined
    from meshd.setup.layout import lay_out, read_text

    invitation = tokens.address_in(tokens.given(token), invitation=True)
    if not output:
        services.require_systemd_and_root("join")
        if MEMBER_FILE.exists():
            if load_config(MEMBER_FILE).bus.for_client().get("ca") != invitation.bus.ca:
                fix = f"move {MEMBER_FILE.parent} away, or delete it with `meshd uninstall --purge`"
                raise invalid(f"this machine has the settings of another fleet; {fix}")
            if config and config != MEMBER_FILE:
                raise invalid(f"{MEMBER_FILE} exists, and join never replaces settings; leave out --config")
            config = MEMBER_FILE
    enrolment = Enrolment(invitation, load_config(config) if config else None, name)
    text = enrolment.draft(read_text(config) if config else None)
    if output:
        write_joined(enrolment, text, output)
        say(f"start {enrolment.name} with `meshd serve --config {shlex.quote(str(output))}`")
        return ExitCode.OK
    with tempfile.TemporaryDirectory() as folder:
        (draft := Path(folder, "member.toml")).write_text(text, encoding="utf-8")
        layout = lay_out(draft, rejoining=True)
    installer.prepare(layout)
    enrolment.redeem()
    return _install(layout, now=now)


@click.command()
@click.argument("file", type=click.Path(path_type=Path), default=MEMBER_FILE)
@click.option("--bus-host", metavar="HOST", help="Which bus host this is, if its addresses do not tell.")
@_now_option
def install(file: Path, bus_host: str | None, now: bool) -> ExitCode:
    """Apply an upgrade or a new setting, or install from a member.toml.

    It restarts only what has changed, once the items that cannot checkpoint have ended. FILE is the installed
    one by default.
    """
    from meshd.setup import services
    from meshd.setup.layout import lay_out

    services.require_systemd_and_root("install")
    return _install(lay_out(file, bus_host), now=now)


def _install(layout: "Layout", *, now: bool) -> ExitCode:
    from meshd.setup import installer, services

    unwind_on_signals()
    started = " and ".join(f"{unit}.service" for unit in installer.install(layout, say, now=now))
    say(f"started {started}" if started else "nothing has changed, so nothing was restarted")
    if layout.durability_gap:
        say(layout.durability_gap)
    if not layout.config.run.user:
        say("items can read this member's credentials, since it sets no [run] user")
    if not (why := _wait_to_join(layout.config)):
        say(
            f"{layout.config.name} has joined the fleet"
            if started
            else f"{layout.config.name} is in the fleet"
        )
        return ExitCode.OK
    if layout.bus and len(layout.config.bus.servers) > 1 and services.is_active("meshd"):
        say(f"not joined yet, which is normal until every bus host is installed: {why}")
        return ExitCode.OK
    say(f"installed, but not joined: {why}; see `sudo meshd doctor`")
    return ExitCode.OUT_OF_REACH


def _wait_to_join(config: "Config") -> str | None:
    """Waits until the leader lists this member as up. Returns None then, or else why it has not joined."""
    from meshd.client.blocking import Client
    from meshd.client.connection import Patience
    from meshd.setup import services
    from meshd.setup.access import address_of

    give_up, why = time.monotonic() + _JOIN_SECONDS, None
    while time.monotonic() < give_up:
        time.sleep(0.25)
        try:
            with Client(address_of(config), patience=Patience(1, 1)) as client:
                up = any(each.up and each.name == config.name for each in client.members())
        except MeshdError as error:
            why = error.message
            continue
        if up and services.is_active("meshd"):
            return None
        why = "the leader has not heard from this member"
    return why


@click.command()
@click.option(
    "--purge", is_flag=True, help="Also delete its settings, its logins, and the bus's store of jobs."
)
@_now_option
def uninstall(purge: bool, now: bool) -> None:
    """Stop and remove this machine's services. Settings and data stay."""
    from meshd.config.daemon import Config, load_config
    from meshd.setup import installer, services
    from meshd.setup.layout import BUS_FILE

    services.require_systemd_and_root("uninstall")
    unwind_on_signals()
    try:
        config = load_config(MEMBER_FILE)
    except MeshdError:
        # A broken file must not keep anyone from removing the services.
        config = Config()
    if BUS_FILE.exists() and services.is_active("meshd-bus"):
        say("this machine runs a bus server; the fleet stops unless two others run")
    left = installer.uninstall(config, say, now=now, purge=purge)
    say("removed the services" + (f", and kept {', '.join(map(str, left))}" if left else ""))
    if MEMBER_FILE.exists():
        say("`sudo meshd install` brings it back")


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
