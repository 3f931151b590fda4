"""`meshd run`, `submit` and `retry`."""

import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import click

from meshd.base.paths import may_name_a_fleet
from meshd.cli.help import GroupedOption, JobCommand
from meshd.cli.inputs import products, stdin
from meshd.cli.inputs.job import document_from, fields_from
from meshd.cli.inputs.job_options import job_options, retry_options
from meshd.cli.options import chosen_server, command_line, connect, fleet_options, job_argument, json_option
from meshd.cli.render.jobs import outcome_line
from meshd.cli.render.progress import ProgressBar
from meshd.cli.terminal import ExitCode, print_json, printable, unwind_on_signals
from meshd.client.local_fleet import LocalFleet
from meshd_protocol.errors import MeshdError, invalid

if TYPE_CHECKING:
    from meshd.cli.render.files import OutputFolder
    from meshd.cli.render.outputs import ResultPrinter
    from meshd.client.blocking import Client, Job
    from meshd.client.builder import JobBuilder
    from meshd_protocol.answers import JobStatus

# What follows the command's first word is the command's own.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}
_output_option = partial(click.option, cls=GroupedOption, group="Output")
_dry_run_option = click.option("--dry-run", is_flag=True, help="Print each item's command, and run nothing.")


@click.command(cls=JobCommand, context_settings=CONTEXT_SETTINGS)
@job_options
@_output_option("--live/--no-live", default=None, help="Print as items print. Default: on a terminal.")
@_output_option("--keep-order", "-k", is_flag=True, help="The same as --no-live.")
@_output_option("--tag", is_flag=True, help="Begin each line with its item's input and a tab.")
@_output_option("--json", "as_json", is_flag=True, help="Print one result record a line.")
@_output_option(
    "--output", metavar="DIR", type=click.Path(), help="Write files to DIR/INDEX/, or as in 'out/{sample}'."
)
@_output_option("--flat", is_flag=True, help="Write all of them to DIR itself.")
@_dry_run_option
@click.option("--local", is_flag=True, help="Run on a private bus and member, on this machine alone.")
@fleet_options
def run(
    live: bool | None,
    keep_order: bool,
    tag: bool,
    as_json: bool,
    flat: bool,
    dry_run: bool,
    local: bool,
    **options: Any,
) -> ExitCode:
    """Run a job and print its outputs.

    In COMMAND, {} is the item's input and {index} its index. Ctrl-C cancels the job. For a service it
    prints the URLs.

    \b
      meshd run -- gzip -k ::: *.log
      meshd run --tag --gpus 1 -- python train.py --rate {1} --seed {2} ::: 0.1 0.01 ::: 1 2 3
      meshd run --shell 'sort {} | uniq -c > {.}.counts' ::: *.txt
      meshd run --from-csv samples.csv --send . --exclude data --send 'data/{sample}.fq' \\
          --output 'out/{sample}' -- ./align.sh {sample}
    """
    if local and chosen_server():
        raise invalid("--local and --server cannot be combined")
    if as_json and (live or tag):
        raise invalid("--json cannot be combined with --live or --tag")
    products.resolve(options)
    output, watches_stdin, started = options.pop("output"), stdin.resolve_option(options), None
    if dry_run:
        return _print_commands(checked_job(options)[1])
    if local or not (chosen_server() is not None or may_name_a_fleet()):
        # Before the client is imported, which takes half as long as the fleet's start.
        started = click.get_current_context().with_resource(LocalFleet())
    from meshd.cli.render.files import OutputFolder
    from meshd.cli.render.live import LivePrinter
    from meshd.cli.render.logs import print_service
    from meshd.cli.render.outputs import ResultPrinter

    document, builder = checked_job(options)
    service = builder.document.service
    folder = OutputFolder(output, builder.document, flat=flat)
    unwind_on_signals()
    bar = ProgressBar()
    printer = ResultPrinter(bar, as_json=as_json, tag=tag, brief=True)
    if live or (live is None and sys.stdout.isatty() and not (as_json or keep_order)):
        printer = LivePrinter(bar, builder.document, tag=tag)
    client, private = connect_or_start(bar.say, started, local=local)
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
    _report(printer, status, private=bool(private))
    if dropped_stdin:
        return ExitCode.BAD_INPUT
    clean = status.state == "done" and not printer.truncated and not (private and private.cut_short)
    return ExitCode.OK if clean else ExitCode.JOB_FAILED


@click.command(cls=JobCommand, context_settings=CONTEXT_SETTINGS)
@job_options
@_dry_run_option
@json_option
@fleet_options
def submit(dry_run: bool, as_json: bool, **options: Any) -> None:
    """Submit a job and print its id.

    In COMMAND, {} is the item's input and {index} its index.

    \b
      meshd submit --name trim --send 'data/{}.fq' -- ./trim.sh ::: s1 s2 s3
      meshd submit --name count --after-each trim -- ./count.sh {}
      meshd submit --name merge --gather count --shell 'cat */counts > all'
    """
    products.resolve(options)
    stdin.resolve_option(options)
    document, builder = checked_job(options)
    if dry_run:
        _print_commands(builder)
        return
    with connect() as client:
        _print_id(client.submit(document), as_json=as_json)


@click.command(cls=JobCommand)
@job_argument
@retry_options
@json_option
@fleet_options
def retry(job: int | str, as_json: bool, **options: Any) -> None:
    """Submit a job's unsuccessful items again, and print the new id.

    Options and COMMAND change the job's own. Its results include the earlier successes. Sent files that
    you have edited are sent again, and the other stages of a pipeline follow.

    \b
      meshd retry trim
      meshd retry 12 --memory 8G
    """
    options["stdin"] = bool(options["stdin"])
    stdin.resolve_option(options)
    changes = fields_from(options)
    with connect() as client:
        _print_id(client.job(job).retry(**changes), as_json=as_json)


def _print_id(job: "Job", *, as_json: bool) -> None:
    print_json({"job": job.id, "reason": job.reason} if as_json else job.id)


def checked_job(options: dict[str, Any]) -> tuple[dict[str, Any], "JobBuilder"]:
    """The document that the options give, and what a client will make of it. It needs no fleet to check."""
    from meshd.client.builder import JobBuilder

    # No other job will come from this client, so its runners need not wait for one.
    # Its values are printed, so they stay plain. The environment is the shell's, not this command's own.
    document = {"runner_key": None, "pickled": False, "environment": "active"} | document_from(options)
    builder = JobBuilder(document)
    if model := builder.document.model:
        # With its figures, so that its files are read once.
        document["model"] = model.model_dump(exclude_defaults=True)
        # Only that reading shows whether the hub wants the caller's token.
        document["hub_token"] = builder.document.hub_token
    return document, builder


def _print_results(job: "Job", printer: "ResultPrinter", folder: "OutputFolder") -> Iterator["JobStatus"]:
    """Prints the job's results and saves its files. Yields its status after each page."""
    for page in printer.pages(job):
        folder.save(job, page)
        printer.print(job, page)
        yield page.status


def _print_commands(builder: "JobBuilder") -> ExitCode:
    from meshd.runner import template

    job, items = builder.document, builder.items()
    if not job.command:
        raise invalid("--dry-run goes with a command; for other jobs, see `meshd plan`")
    has_items = job.has_items or bool(job.after_each)
    argv = [" ".join(job.command)] if job.shell else job.command
    argv = template.with_input(argv, job.shell) if job.append_input and has_items else argv
    if job.after_each:
        client = click.get_current_context().with_resource(connect())
        items = chain.from_iterable(client.job(builder.named_jobs["after_each"]).input_pages())
    for index, value in items:
        words = template.filled(argv, None if has_items else 0, index, value, job.shell)
        line = words[0] if job.shell else shlex.join(words)
        sys.stdout.buffer.write(os.fsencode(printable(line) if sys.stdout.isatty() else line) + b"\n")
    return ExitCode.OK


def _report(printer: "ResultPrinter", status: "JobStatus", *, private: bool) -> None:
    """Says how a job ended that did not succeed, and which commands inspect and retry it."""
    if status.state == "done":
        if not status.total:
            printer.say(f"job {status.id} had no items")
        return
    printer.say(outcome_line(status))
    printer.summarize()
    if private:
        printer.say("a private fleet forgets its job; with `meshd serve` running, `meshd retry` would work")
    elif status.state != "rejected" and not status.service:
        if (index := printer.failures.first_index) is not None:
            closer = (command_line(verb, status.id, index) for verb in ("status", "logs"))
            printer.say(f"to look closer: {'; '.join(closer)}")
        printer.say(f"to retry what did not succeed: {command_line('retry', status.id)}")


def connect_or_start(
    say: Callable[[str], None], started: LocalFleet | None, *, local: bool
) -> tuple["Client", LocalFleet | None]:
    """Connects to the configured fleet, or else to a private one, which it then returns too."""
    from meshd.client.blocking import Client
    from meshd.client.discovery import HOW_TO_LOG_IN, NoFleetError

    if not started:
        with suppress(NoFleetError):
            return connect(say), None
    private = started or LocalFleet()
    try:
        client = Client(private, notify=say)
    except MeshdError as error:
        if local or "not installed" not in error.message:
            raise
        alone = "--local runs on this machine alone"
        raise NoFleetError(error.code, f"you have no login to a fleet: {HOW_TO_LOG_IN}; {alone}") from None
    say(f"{'' if local else 'no fleet is configured; '}running on this machine alone, on a private bus")
    return client, private
