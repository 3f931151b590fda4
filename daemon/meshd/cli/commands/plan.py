"""`meshd plan`: runs selection and placement for a job, without running the job."""

import sys
from typing import TYPE_CHECKING

import click

from meshd.cli.inputs.files import read_job
from meshd.cli.options import connect, fleet_options, json_option
from meshd.cli.terminal import say
from meshd_protocol.errors import invalid

if TYPE_CHECKING:
    from meshd_protocol.fleet import MemberView
    from meshd_protocol.job import JobDocument


@click.command()
@click.argument("jobfile")
@click.option("--fleet", "fleet_file", metavar="FILE", help="A fleet file, in place of the live fleet.")
@json_option
@fleet_options
def plan(jobfile: str, fleet_file: str | None, as_json: bool) -> None:
    """Show which members and devices a job would get, and why, without running it."""
    from meshd.cli.inputs.files import read_fleet
    from meshd.cli.render.plan import print_plan, print_plan_json
    from meshd.client.builder import JobBuilder
    from meshd.scheduling.picks import pick
    from meshd.serving.placement.preview import preview

    job = JobBuilder(read_job(jobfile)).document
    if fleet_file is None:
        job, members = _ask_fleet(job)
    else:
        members = read_fleet(fleet_file)
        if job.model and not job.model.sized:
            fix = "give its figures, or leave out --fleet so that a member sizes it"
            raise invalid(f"model {job.model.path}: it cannot be read on this machine; {fix}")
    picks = pick(job, members)
    found = preview(job, members, picks)
    if as_json:
        print_plan_json(job, picks, found)
    else:
        print_plan(job, members, picks, found)
    if found.shortfall:
        sys.stdout.flush()
        say(found.shortfall)


def _ask_fleet(job: "JobDocument") -> tuple["JobDocument", list["MemberView"]]:
    """The live fleet's members, and the job with its model sized by one of them if it was not yet."""
    from meshd.scheduling.filter import rejections
    from meshd_protocol.models import validate
    from meshd_protocol.placement import ModelSpec

    with connect() as client:
        members = client.members()
        if job.model and not job.model.sized:
            able = [member.name for member in members if not any(rejections(job, member))]
            if able:
                sized = client.size_model(job.model.model_dump(exclude_defaults=True), able, job.hub_token)
                job = job.model_copy(update={"model": validate(ModelSpec, sized)})
    return job, members
