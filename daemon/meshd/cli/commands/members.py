"""The commands that list members and take them out of service."""

import json

import click

from meshd.cli.options import complete_members, connect, duration, fleet_options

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
