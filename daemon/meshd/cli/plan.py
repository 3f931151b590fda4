"""`meshd plan`: selection and placement without running anything."""

import json
import sys
from typing import TYPE_CHECKING

import click

from meshd.cli.files import read_job
from meshd.cli.options import connect, fleet_options, json_option
from meshd.cli.terminal import printable, say
from meshd_protocol.errors import invalid

if TYPE_CHECKING:
    from meshd.serving.placement.preview import Preview
    from meshd_protocol.fleet import MemberView, Pick
    from meshd_protocol.job import JobDocument


@click.command()
@click.argument("jobfile")
@click.option("--fleet", "fleet_file", metavar="FILE", help="A fleet file, in place of the live fleet.")
@json_option
@fleet_options
def plan(jobfile: str, fleet_file: str | None, as_json: bool) -> None:
    """Show which members and devices a job would get, and why, without running it."""
    from meshd.cli.plan_fleet import read_fleet
    from meshd.client.draft import Draft
    from meshd.scheduling.picks import pick
    from meshd.serving.placement.preview import preview

    job = Draft(read_job(jobfile)).document
    if fleet_file is None:
        job, members = _ask_fleet(job)
    else:
        members = read_fleet(fleet_file)
        if job.model and not job.model.sized:
            raise invalid(
                f"model {job.model.path}: it cannot be read on this machine; "
                "give its figures, or leave out --fleet so that a member sizes it"
            )
    picks = pick(job, members)
    found = preview(job, members, picks)
    if as_json:
        _print_json(job, picks, found)
    else:
        _print_text(job, members, picks, found)
    if found.shortfall:
        sys.stdout.flush()
        say(found.shortfall)


def _ask_fleet(job: "JobDocument") -> tuple["JobDocument", list["MemberView"]]:
    from meshd.client.for_commands import sized
    from meshd.scheduling.filter import rejections

    with connect() as client:
        members = client.members()
        if job.model and not job.model.sized:
            able = [member.name for member in members if not any(rejections(job, member))]
            job = job.model_copy(update={"model": sized(client, job.model, able)}) if able else job
    return job, members


def _print_json(job: "JobDocument", picks: list["Pick"], found: "Preview") -> None:
    answer: dict[str, object] = {
        "picks": [each.model_dump() for each in picks],
        "candidates": [each.model_dump() for each in found.candidates],
    }
    if job.model:
        answer["model"] = job.model.model_dump(exclude_defaults=True)
    if found.shortfall:
        answer["shortfall"] = found.shortfall
    print(json.dumps(answer))


def _print_text(
    job: "JobDocument", members: list["MemberView"], picks: list["Pick"], found: "Preview"
) -> None:
    from meshd.cli.plan_table import model_line, print_candidates

    for each in picks:
        print(printable(each.line))
    if job.model and job.model.sized:
        print(f"\n{model_line(job, job.model)}")
    if found.candidates:
        print()
        print_candidates(found.candidates, {member.name: member for member in members})
