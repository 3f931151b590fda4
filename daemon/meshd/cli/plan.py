"""`meshd plan`: selection without running anything."""

import json
from typing import TYPE_CHECKING

import click

from meshd.cli.files import read_data, read_job
from meshd.cli.options import connect, fleet_options, json_option
from meshd.cli.terminal import printable, say
from meshd_protocol.errors import MeshdError, invalid

if TYPE_CHECKING:
    from meshd_protocol.fleet import MemberView


@click.command()
@click.argument("jobfile")
@click.option("--fleet", "fleet_file", metavar="FILE", help="A fleet file, in place of the live fleet.")
@json_option
@fleet_options
def plan(jobfile: str, fleet_file: str | None, as_json: bool) -> None:
    """Show which members would run a job, and why, without running it."""
    from meshd.client.draft import Draft
    from meshd.scheduling.picks import pick, shortfall

    document = Draft(read_job(jobfile)).document
    if fleet_file is None:
        with connect() as client:
            members = client.members()
    else:
        members = _read_fleet(fleet_file)
    picks = pick(document, members)
    if as_json:
        print(json.dumps({"picks": [each.model_dump() for each in picks], "candidates": []}))
        return
    for each in picks:
        print(printable(each.line), flush=True)
    if not any(each.eligible for each in picks):
        say(shortfall(picks))


def _read_fleet(path: str) -> list["MemberView"]:
    from meshd_protocol.fleet import MemberView
    from meshd_protocol.models import validate

    rows = read_data(path, toml=False)
    if not isinstance(rows, list):
        raise invalid(f"{path}: a fleet file is a JSON list of members")
    members: dict[str, MemberView] = {}
    for number, row in enumerate(rows, 1):
        try:
            member = validate(MemberView, row)
        except MeshdError as error:
            raise invalid(f"{path}: member {number}: {error}") from None
        if members.setdefault(member.name, member) is not member:
            raise invalid(f"{path}: two members are named {member.name!r}")
    return list(members.values())
