"""The commands that list members, invite them, and take them out of service."""

import json
import os
from pathlib import Path

import click

from meshd.base.paths import MEMBER_FILE
from meshd.cli.options import complete_members, connect, duration, fleet_options
from meshd.cli.terminal import say
from meshd_protocol.errors import invalid

_member_argument = click.argument("member", shell_complete=complete_members)


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print a fleet file, as `plan --fleet` reads.")
@fleet_options
def members(as_json: bool) -> None:
    """List the fleet's members and their devices."""
    from meshd.cli.render.members import print_devices, print_members

    with connect() as client:
        every = client.members()
    if as_json:
        print(json.dumps([member.model_dump() for member in every]))
    else:
        print_members(every)
        print_devices(every)


@click.command()
@_member_argument
@fleet_options
def cordon(member: str) -> None:
    """Give a member no new work."""
    with connect() as client:
        client.cordon(member)


@click.command()
@_member_argument
@fleet_options
def uncordon(member: str) -> None:
    """Give a cordoned or drained member work again."""
    with connect() as client:
        client.uncordon(member)


@click.command()
@_member_argument
@click.option("--timeout", type=duration, metavar="T", help="Evict what still runs after this long.")
@fleet_options
def drain(member: str, timeout: float | None) -> None:
    """Cordon a member and wait until it is empty."""
    with connect() as client:
        client.drain(member, timeout)


@click.command()
@click.option("--count", type=click.IntRange(1, 100), default=1, metavar="N", help="One token to a line.")
@click.option("--expires", type=duration, default="24h", metavar="T", help="Default: 24h.")
@click.option(
    "--config",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="The member.toml whose settings new members get. Default: this machine's.",
)
@fleet_options
def invite(count: int, expires: float, config: Path | None) -> None:
    """Print a token with which one machine can join the fleet."""
    from meshd.config.daemon import load_config
    from meshd.setup.layout import read_text
    from meshd.setup.member_file import shared_settings

    if config := config or (MEMBER_FILE if os.access(MEMBER_FILE, os.R_OK) else None):
        load_config(config)
    settings = shared_settings(read_text(config)) if config else ""
    with connect() as client:
        for _ in range(count):
            print(client.invite(expires=expires, settings=settings))
    say("on the new machine: sudo meshd join TOKEN")
    if not config:
        say("it gets default settings, and so runs no command; use sudo or --config to hand on a member's")


@click.group()
def member() -> None:
    """Take a machine out of the fleet for good."""


@member.command()
@click.argument("name", required=False, shell_complete=complete_members)
@click.option("--shared-login", is_flag=True, help="In place of NAME: the login that `meshd init` wrote.")
@fleet_options
def revoke(name: str | None, shared_login: bool) -> None:
    """Cut a member off from the bus. Its items run again elsewhere."""
    if (name is None) != shared_login:
        raise invalid("give a member's name, or --shared-login")
    with connect() as client:
        client.revoke_member(name)
    say(f"{name} is cut off" if name else "the login that members shared has ended")


@member.command()
@click.argument("name", shell_complete=complete_members)
@fleet_options
def forget(name: str) -> None:
    """Remove a member that is down from the lists, and end its own login."""
    with connect() as client:
        client.forget_member(name)
