"""The commands that list members and take them out of service."""

import json
from typing import TYPE_CHECKING

import click

from meshd.cli.options import connect, duration, fleet_options
from meshd.cli.terminal import print_table

if TYPE_CHECKING:
    from meshd_protocol.fleet import MemberView


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print a fleet file, as `plan --fleet` reads.")
@fleet_options
def members(as_json: bool) -> None:
    """List the fleet's members."""
    with connect() as client:
        every = client.members()
    if as_json:
        print(json.dumps([member.model_dump() for member in every]))
    else:
        heading = ("MEMBER", "STATE", "SLOTS", "CPUS", "MEMORY", "ARCH", "VERSION", "PROGRAMS", "NOTE")
        print_table([heading, *map(_row, every)])


@click.command()
@click.argument("member")
@fleet_options
def cordon(member: str) -> None:
    """Give a member no new work."""
    with connect() as client:
        client.cordon(member)


@click.command()
@click.argument("member")
@fleet_options
def uncordon(member: str) -> None:
    """Give a cordoned or drained member work again."""
    with connect() as client:
        client.uncordon(member)


@click.command()
@click.argument("member")
@click.option("--timeout", type=duration, metavar="T", help="Evict what still runs after this long.")
@fleet_options
def drain(member: str, timeout: float | None) -> None:
    """Cordon a member and wait until it is empty."""
    with connect() as client:
        client.drain(member, timeout)


def _row(member: "MemberView") -> tuple[object, ...]:
    from meshd_protocol.units import format_size

    states = {"up": member.up, "down": not member.up, "leader": member.leader, "cordoned": member.cordoned}
    notes = [member.busy and f"busy: {member.busy}", member.unavailable]
    notes += [f"{program} failed here: {why}" for program, why in member.failed.items()]
    if member.unknown_sensors:
        notes.append(f"unknown sensors: {', '.join(member.unknown_sensors)}")
    return (
        member.name,
        ",".join(state for state, holds in states.items() if holds),
        member.slots,
        None if member.cpus is None else f"{member.cpus:g}",
        None if member.memory is None else format_size(member.memory),
        member.arch,
        member.version,
        ",".join([*member.programs, *["(ad hoc)"] * (member.up and member.allow_adhoc)]) or None,
        "; ".join(filter(None, notes)),
    )
