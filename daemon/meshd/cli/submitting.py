"""`meshd run`, `submit` and `retry`."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from meshd.cli import services
from meshd.cli.exits import Exit, unwind_on_signals
from meshd.cli.fetch import output_folder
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
from meshd.places import may_name_a_fleet
from meshd_protocol.errors import invalid

if TYPE_CHECKING:
    from meshd.cli.outputs import Outputs
    from meshd.client.blocking import Client, Job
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
    early = None
    if local or not (chosen_server() is not None or may_name_a_fleet()):
        # Before the client is imported, which takes half as long as the fleet's start.
        early = click.get_current_context().with_resource(LocalFleet())
    from meshd.cli.outputs import Outputs, ending

    document, service = _checked(options)
    if output is not None:
        output_folder(output, document)
    unwind_on_signals()
    bar = ProgressBar()
    outputs = Outputs(bar, as_json=as_json)
    client, private = _fleet(bar, early, local=local)
    unfetched = output is None and bool(document.get("collect"))
    with client:
        if private and unfetched:
            raise invalid("--collect needs --output DIR here, since a private fleet keeps nothing")
        job = client.submit(document, attached=True)
        try:
            for status in services.watch(job, as_json=as_json) if service else _printed(job, outputs, output):
                if private and status.state == "waiting" and status.reason:
                    bar.say("giving up: no other member can join a private fleet")
                    return Exit.JOB_FAILED
        except KeyboardInterrupt:
            bar.say(f"interrupted; cancelling job {job.id}")
            raise
        finally:
            bar.hide()
    if unfetched and status.succeeded:
        bar.say(f"to get its files: {command_line('fetch', job.id, 'DIR')}")
    if status.state != "done":
        bar.say(ending(status))
        outputs.summarize()
        if private:
            bar.say("a private fleet forgets its job; with `meshd serve` running, `meshd retry` would work")
        elif status.state != "rejected" and not service:
            _advise(bar, job.id, outputs.failures.first_index, options["send"])
    elif not status.total:
        bar.say(f"job {job.id} had no items")
    return Exit.OK if status.state == "done" and not outputs.truncated else Exit.JOB_FAILED


@click.command(context_settings=_SETTINGS)
@job_options
@json_option
@fleet_options
def submit(as_json: bool, **options: Any) -> None:
    """Submit a job and print its id.

    In COMMAND, {} is the item's input and {index} its index.
    """
    from meshd_protocol.codec import to_json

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

    changes = fields_from(options)
    with connect() as client:
        again = client.job(job).retry(**changes)
        print(to_json({"job": again.id, "reason": again.reason}) if as_json else again.id)


def _checked(options: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """The document, and whether it is a service. A mistake is told before any fleet is reached."""
    from meshd.client.draft import Draft

    document = document_from(options)
    parsed = Draft(document).document
    if parsed.model:
        # With its figures, so that its files are read once.
        document["model"] = parsed.model.model_dump(exclude_defaults=True)
    return document, parsed.service


def _printed(job: "Job", outputs: "Outputs", folder: str | None) -> Iterator["JobStatus"]:
    from meshd.client.for_commands import pages, save

    files = 0
    for page in pages(job):
        if folder is not None:
            files += save(job, page, folder)
        outputs.print(page)
        yield page.status
    if folder is not None and page.status.succeeded and not files:
        outputs.say(f"no item left a file that --collect matches, so nothing was written to {folder}")


def _advise(bar: ProgressBar, job: int, failed_index: int | None, sent: Sequence[str]) -> None:
    if failed_index is not None:
        closer = (command_line(verb, job, failed_index) for verb in ("status", "logs"))
        bar.say(f"to look closer: {'; '.join(closer)}")
    # Sent again, since the usual cure is to edit one of them.
    sending = (word for path in sent for word in ("--send", path))
    bar.say(f"to retry what did not succeed: {command_line('retry', job, *sending)}")


def _fleet(bar: ProgressBar, early: LocalFleet | None, *, local: bool) -> tuple["Client", bool]:
    """The client, and whether its fleet is a private one."""
    from meshd.client.discovery import NoFleetError
    from meshd.client.for_commands import client_of

    if not early:
        try:
            return connect(bar.say), False
        except NoFleetError:
            pass
    client = client_of(early or LocalFleet(), bar.say)
    bar.say(f"{'' if local else 'no fleet is configured; '}running on this machine alone, on a private bus")
    return client, True
