"""`meshd run`, `submit` and `retry`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from meshd.base.paths import may_name_a_fleet
from meshd.cli.inputs import stdin
from meshd.cli.inputs.job import document_from, fields_from, job_options, retry_options
from meshd.cli.options import chosen_server, command_line, connect, fleet_options, job_argument, json_option
from meshd.cli.render.jobs import outcome_line
from meshd.cli.render.progress import ProgressBar
from meshd.cli.terminal import ExitCode, print_json, unwind_on_signals
from meshd.client.local_fleet import LocalFleet
from meshd_protocol.errors import invalid

if TYPE_CHECKING:
    from meshd.cli.render.outputs import OutputFolder, ResultPrinter
    from meshd.client.blocking import Client, Job
    from meshd.client.builder import JobBuilder
    from meshd_protocol.answers import JobStatus

# What follows the command's first word is the command's own.
_CONTEXT_SETTINGS = {"allow_interspersed_args": False}


@click.command(context_settings=_CONTEXT_SETTINGS)
@job_options
@click.option("--output", metavar="DIR", type=click.Path(), help="Write collected files to DIR/INDEX/.")
@click.option("--local", is_flag=True, help="Run on a private bus and member, on this machine alone.")
@click.option("--json", "as_json", is_flag=True, help="Print one result record a line.")
@fleet_options
def run(output: str | None, local: bool, as_json: bool, **options: Any) -> ExitCode:
    """Run a job and print its outputs in item order.

    In COMMAND, {} is the item's input and {index} its index. Ctrl-C cancels the job. For a service it
    prints the URLs.
    """
    if local and chosen_server():
        raise invalid("--local and --server cannot be combined")
    watches_stdin, started = stdin.resolve_option(options), None
    if local or not (chosen_server() is not None or may_name_a_fleet()):
        # Before the client is imported, which takes half as long as the fleet's start.
        started = click.get_current_context().with_resource(LocalFleet())
    from meshd.cli.render.outputs import OutputFolder, ResultPrinter, print_service

    document, builder = _checked_job(options)
    service = builder.document.service
    folder = OutputFolder(output, builder.document, sends=builder.files.sends)
    unwind_on_signals()
    bar = ProgressBar()
    printer = ResultPrinter(bar, as_json=as_json)
    client, private = _connect_or_start(bar, started, local=local)
    dropped_stdin = False
    with client, bar:
        if private:
            folder.on_private_fleet()
        job = client.submit(document, attached=True)
        statuses = print_service(job, as_json=as_json) if service else _print_results(job, printer, folder)
        try:
            for status in statuses:
                if private and status.state == "waiting" and status.reason:
                    bar.say("giving up: no other member can join a private fleet")
                    return ExitCode.JOB_FAILED
                # A slow producer writes only after the job has begun.
                if watches_stdin and not dropped_stdin and (dropped_stdin := stdin.has_data()):
                    bar.say(stdin.UNREAD)
        except KeyboardInterrupt:
            bar.say(f"interrupted; cancelling job {job.id}")
            raise
    folder.report(job, bar.say, any_succeeded=bool(status.succeeded))
    if status.state != "done":
        bar.say(outcome_line(status))
        printer.summarize()
        if private:
            bar.say("a private fleet forgets its job; with `meshd serve` running, `meshd retry` would work")
        elif status.state != "rejected" and not service:
            _advise(bar, job.id, printer.failures.first_index, options["send"])
    elif not status.total:
        bar.say(f"job {job.id} had no items")
    if dropped_stdin:
        return ExitCode.BAD_INPUT
    clean = status.state == "done" and not printer.truncated and not (private and private.cut_short)
    return ExitCode.OK if clean else ExitCode.JOB_FAILED


@click.command(context_settings=_CONTEXT_SETTINGS)
@job_options
@json_option
@fleet_options
def submit(as_json: bool, **options: Any) -> None:
    """Submit a job and print its id.

    In COMMAND, {} is the item's input and {index} its index.
    """
    stdin.resolve_option(options)
    document, _ = _checked_job(options)
    with connect() as client:
        _print_id(client.submit(document), as_json=as_json)


@click.command()
@job_argument
@retry_options
@json_option
@fleet_options
def retry(job: int, as_json: bool, **options: Any) -> None:
    """Submit a job's unsuccessful items again, and print the new id.

    Options and COMMAND change the job's own. Its results include the earlier successes.
    """
    options["stdin"] = bool(options["stdin"])
    stdin.resolve_option(options)
    changes = fields_from(options)
    with connect() as client:
        _print_id(client.job(job).retry(**changes), as_json=as_json)


def _print_id(job: "Job", *, as_json: bool) -> None:
    print_json({"job": job.id, "reason": job.reason} if as_json else job.id)


def _checked_job(options: dict[str, Any]) -> tuple[dict[str, Any], "JobBuilder"]:
    """The document that the options give, and what a client will make of it. It needs no fleet to check."""
    from meshd.client.builder import JobBuilder

    # No other job will come from this client, so its runners need not wait for one.
    # Its values are printed, so they stay plain. The environment is the shell's, not this command's own.
    document = {"runner_key": None, "pickled": False, "environment": "active"} | document_from(options)
    builder = JobBuilder(document)
    if model := builder.document.model:
        # With its figures, so that its files are read once.
        document["model"] = model.model_dump(exclude_defaults=True)
    return document, builder


def _print_results(job: "Job", printer: "ResultPrinter", folder: "OutputFolder") -> Iterator["JobStatus"]:
    """Prints the job's results and saves its files. Yields its status after each page."""
    for page in job.pages():
        folder.save(job, page)
        printer.print(job, page)
        yield page.status


def _advise(bar: ProgressBar, job: int, failed_index: int | None, sent: Sequence[str]) -> None:
    """Says which commands inspect and retry a job that did not succeed."""
    if failed_index is not None:
        closer = (command_line(verb, job, failed_index) for verb in ("status", "logs"))
        bar.say(f"to look closer: {'; '.join(closer)}")
    # Sent again, since the usual cure is to edit one of them.
    sending = (word for path in sent for word in ("--send", path))
    bar.say(f"to retry what did not succeed: {command_line('retry', job, *sending)}")


def _connect_or_start(
    bar: ProgressBar, started: LocalFleet | None, *, local: bool
) -> tuple["Client", LocalFleet | None]:
    """Connects to the configured fleet, or else to a private one, which it then returns too."""
    from meshd.client.blocking import Client
    from meshd.client.discovery import NoFleetError

    if not started:
        with suppress(NoFleetError):
            return connect(bar.say), None
    private = started or LocalFleet()
    client = Client(private, notify=bar.say)
    bar.say(f"{'' if local else 'no fleet is configured; '}running on this machine alone, on a private bus")
    return client, private
