"""The commands that list members and take them out of service."""

import json
from typing import TYPE_CHECKING

import click

from meshd.cli.completion import member_names
from meshd.cli.options import connect, duration, fleet_options
from meshd.cli.terminal import print_table

if TYPE_CHECKING:
    from meshd_protocol.fleet import MemberView

_member_argument = click.argument("member", shell_complete=member_names)


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print a fleet file, as `plan --fleet` reads.")
@fleet_options
def members(as_json: bool) -> None:
    """List the fleet's members and their devices."""
    with connect() as client:
        every = client.members()
    if as_json:
        print(json.dumps([member.model_dump() for member in every]))
    else:
        _print_members(every)
        _print_devices(every)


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


def _print_members(every: list["MemberView"]) -> None:
    from meshd.cli import member_text as text

    heading = ("MEMBER", "STATE", "SLOTS", "CPUS", "MEMORY", "DEVICES", "ARCH", "VERSION", "PROGRAMS", "NOTE")
    rows: list[tuple[object, ...]] = [heading]
    for member in every:
        notes = [member.busy and f"busy: {member.busy}", member.unavailable, *text.faults(member)]
        if member.unknown_sensors:
            notes.append(f"unknown sensors: {', '.join(member.unknown_sensors)}")
        programs = [
            *member.programs,
            *(member.engines or ()),
            *["(ad hoc)"] * (member.up and member.allow_adhoc),
        ]
        room = (member.slots, text.cpus(member), text.size(member.memory), text.devices(member))
        offer = (member.arch, member.version, ",".join(programs) or None)
        rows.append((member.name, text.state(member), *room, *offer, "; ".join(filter(None, notes))))
    print_table(rows)


def _print_devices(every: list["MemberView"]) -> None:
    from meshd.cli import member_text as text

    rows = [
        (
            f"{member.name}:{device.key}",
            device.name or None,
            text.size(device.memory),
            text.device_claim(device),
            text.size(device.memory_used),
            text.percent(device.utilization),
            text.device_note(device),
        )
        for member in every
        for device in member.devices
    ]
    if rows:
        print()
        print_table([("DEVICE", "NAME", "MEMORY", "CLAIMED", "USED", "LOAD", "NOTE"), *rows])
