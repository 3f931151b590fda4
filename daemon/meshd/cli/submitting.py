"""`meshd run`, `submit` and `retry`."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from meshd.base.paths import may_name_a_fleet
from meshd.cli import services, standard_input
from meshd.cli.exits import Exit, unwind_on_signals
from meshd.cli.job_document import document_from, fields_from
from meshd.cli.job_options import job_options, retry_options
from meshd.cli.options import (
    chosen_server,
    command_line,
    connect,
    fleet_options,
    job_argument,
    json_option,
)
from meshd.cli.progress import ProgressBar
from meshd.client.local_fleet import LocalFleet
from meshd_protocol.errors import invalid

if TYPE_CHECKING:
    from meshd.cli.output_folder import OutputFolder
    from meshd.cli.outputs import Outputs
    from meshd.client.blocking import Client, Job
    from meshd.client.draft import Draft
    from meshd_protocol.answers import JobStatus

# What follows the command's first word is the command's own.
_SETTINGS = {"allow_interspersed_args": False}


@click.command(context_settings=_SETTINGS)
@job_options
@click.option("--output", metavar="DIR", type=click.Path(), help="Write collected files to DIR/INDEX/.")
@click.option("--local", is_flag=True, help="Run on a private bus and member, on this machine alone.")
@click.option("--json", "as_json", is_flag=True, help="Print one result record a line.")
@fleet_options
def run(output: str | None, local: bool, as_json: bool, **options: Any) -> Exit:
    """Run a job and print its outputs in item order.

    In COMMAND, {} is the item's input and {index} its index. Ctrl-C cancels the job. For a service it
    prints the URLs.
    """
    if local and chosen_server():
        raise invalid("--local and --server cannot be combined")
    watches_stdin, early = standard_input.settle(options), None
    if local or not (chosen_server() is not None or may_name_a_fleet()):
        # Before the client is imported, which takes half as long as the fleet's start.
        early = click.get_current_context().with_resource(LocalFleet())
    from meshd.cli.output_folder import OutputFolder
    from meshd.cli.outputs import Outputs, ending

    document, draft = _checked(options)
    service = draft.document.service
    folder = OutputFolder(output, draft.document, sends=bool(draft.parcel.paths or draft.document.send))
    unwind_on_signals()
    bar = ProgressBar()
    outputs = Outputs(bar, as_json=as_json)
    client, private = _fleet(bar, early, local=local)
    dropped_stdin = False
    with client:
        if private:
            folder.on_private_fleet()
        job = client.submit(document, attached=True)
        try:
            for status in services.watch(job, as_json=as_json) if service else _printed(job, outputs, folder):
                if private and status.state == "waiting" and status.reason:
                    bar.say("giving up: no other member can join a private fleet")
                    return Exit.JOB_FAILED
                # A slow producer writes only after the job has begun.
                if watches_stdin and not dropped_stdin and (dropped_stdin := standard_input.has_data()):
                    bar.say(standard_input.UNREAD)
        except KeyboardInterrupt:
            bar.say(f"interrupted; cancelling job {job.id}")
            raise
        finally:
            bar.hide()
    folder.report(job, bar.say, any_succeeded=bool(status.succeeded))
    if status.state != "done":
        bar.say(ending(status))
        outputs.summarize()
        if private:
            bar.say("a private fleet forgets its job; with `meshd serve` running, `meshd retry` would work")
        elif status.state != "rejected" and not service:
            _advise(bar, job.id, outputs.failures.first_index, options["send"])
    elif not status.total:
        bar.say(f"job {job.id} had no items")
    if dropped_stdin:
        return Exit.BAD_INPUT
    clean = status.state == "done" and not outputs.truncated and not (private and private.cut_short)
    return Exit.OK if clean else Exit.JOB_FAILED


@click.command(context_settings=_SETTINGS)
@job_options
@json_option
@fleet_options
def submit(as_json: bool, **options: Any) -> None:
    """Submit a job and print its id.

    In COMMAND, {} is the item's input and {index} its index.
    """
    from meshd_protocol.codec import to_json

    standard_input.settle(options)
    document, _ = _checked(options)
    with connect() as client:
        job = client.submit(document)
        print(to_json({"job": job.id, "reason": job.reason}) if as_json else job.id)


@click.command()
@job_argument
@retry_options
@json_option
@fleet_options
def retry(job: int, as_json: bool, **options: Any) -> None:
    """Submit a job's unsuccessful items again, and print the new id.

    Options and COMMAND change the job's own. Its results include the earlier successes.
    """
    from meshd_protocol.codec import to_json

    options["stdin"] = bool(options["stdin"])
    standard_input.settle(options)
    changes = fields_from(options)
    with connect() as client:
        again = client.job(job).retry(**changes)
        print(to_json({"job": again.id, "reason": again.reason}) if as_json else again.id)


def _checked(options: dict[str, Any]) -> tuple[dict[str, Any], "Draft"]:
    """The document, and what a client will make of it. A mistake is told before any fleet is reached."""
    from meshd.client.draft import Draft

    # No other job will come from this client, so its runners need not wait for one.
    document = {"runner_key": None} | document_from(options)
    draft = Draft(document)
    if model := draft.document.model:
        # With its figures, so that its files are read once.
        document["model"] = model.model_dump(exclude_defaults=True)
    return document, draft


def _printed(job: "Job", outputs: "Outputs", folder: "OutputFolder") -> Iterator["JobStatus"]:
    from meshd.client.for_commands import pages

    for page in pages(job):
        folder.take(job, page)
        outputs.print(job, page)
        yield page.status


def _advise(bar: ProgressBar, job: int, failed_index: int | None, sent: Sequence[str]) -> None:
    if failed_index is not None:
        closer = (command_line(verb, job, failed_index) for verb in ("status", "logs"))
        bar.say(f"to look closer: {'; '.join(closer)}")
    # Sent again, since the usual cure is to edit one of them.
    sending = (word for path in sent for word in ("--send", path))
    bar.say(f"to retry what did not succeed: {command_line('retry', job, *sending)}")


def _fleet(bar: ProgressBar, early: LocalFleet | None, *, local: bool) -> tuple["Client", LocalFleet | None]:
    """The client, and its fleet if that is a private one."""
    from meshd.client.discovery import NoFleetError
    from meshd.client.for_commands import client_of

    if not early:
        try:
            return connect(bar.say), None
        except NoFleetError:
            pass
    private = early or LocalFleet()
    client = client_of(private, bar.say)
    bar.say(f"{'' if local else 'no fleet is configured; '}running on this machine alone, on a private bus")
    return client, private
