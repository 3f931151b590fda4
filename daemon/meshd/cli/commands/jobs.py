"""The commands that inspect and follow jobs."""

import sys

import click

from meshd.cli import options
from meshd.cli.render.jobs import outcome_line, print_item, print_job
from meshd.cli.render.progress import ProgressBar, counted
from meshd.cli.terminal import ExitCode, print_json, printable, say
from meshd_protocol.errors import invalid


@click.command()
@options.job_argument
@options.index_argument
@options.json_option
@options.fleet_options
def status(job: int | str, index: int | None, as_json: bool) -> None:
    """Show where a job stands, or each run of one item."""
    from meshd_protocol.answers import JobStatus

    with options.connect() as client:
        now = client.job(job).status() if index is None else client.job(job).item(index)
    if as_json:
        print_json(now.model_dump())
    elif isinstance(now, JobStatus):
        print_job(now)
    else:
        print_item(now)


@click.command()
@options.job_argument
@options.index_argument
@click.option("--attempt", type=click.IntRange(1, 100), metavar="N", help="Default for an item: its latest.")
@click.option("--rank", type=click.IntRange(0, 10**6), metavar="N", help="Only this part of a gang.")
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the item, or the job, ends.")
@click.option("--json", "as_json", is_flag=True, help="Print one entry a line, with the two streams apart.")
@options.fleet_options
def logs(
    job: int | str, index: int | None, attempt: int | None, rank: int | None, follow: bool, as_json: bool
) -> None:
    """Print what a job's items, or one of them, wrote to stdout and stderr."""
    from meshd.cli.render.logs import LogPrinter
    from meshd_protocol.results import with_text

    with options.connect() as client:
        handle = client.job(job)
        several = index is None and handle.status().total > 1
        printer = LogPrinter(sys.stdout.buffer, items=several, ranks=rank is None)
        first = None
        for entry in handle.logs(index, attempt=attempt, rank=rank, follow=follow):
            first = first or entry
            if as_json:
                print_json(with_text(entry.model_dump()))
            else:
                printer.print(entry)
    if first is None:
        subject = f"job {job}" if index is None else f"item {index} of job {job}"
        say(f"{subject} has no output to show")
    elif index is not None and attempt is None and first.attempt > 1:
        printer.say(f"--attempt {first.attempt - 1} shows the attempt before")


@click.command()
@options.job_argument
@options.json_option
@options.fleet_options
def explain(job: int | str, as_json: bool) -> None:
    """Show each member's pick for a job, and why it waits."""
    with options.connect() as client:
        answer = client.job(job).explain()
    if as_json:
        print_json(answer)
        return
    for pick in answer["picks"]:
        print(printable(pick["line"]))
    because = f": {answer['reason']}" if answer["reason"] else ""
    print(printable(f"job {answer['job']} is {answer['state']}{because}"))


@click.command()
@options.job_argument
@click.option(
    "--timeout", type=options.duration, metavar="T", help="Give up after this long, with exit code 124."
)
@options.json_option
@options.fleet_options
def wait(job: int | str, timeout: float | None, as_json: bool) -> ExitCode:
    """Wait for a job to end. Exit 0 only if it is done."""
    with options.connect() as client:
        handle = client.job(job)
        try:
            final = handle.wait(timeout)
        except TimeoutError as error:
            say(f"timed out: {error}" + (f": {handle.reason}" if handle.reason else ""))
            return ExitCode.TIMED_OUT
    if as_json:
        print_json(final.model_dump())
    if final.state != "done":
        say(outcome_line(final))
    if final.failed and not final.service:
        say(f"to see why: {options.command_line('results', final.id, '--failed')}")
    return ExitCode.OK if final.state == "done" else ExitCode.JOB_FAILED


@click.command()
@options.job_argument
@click.option("--failed", is_flag=True, help="Only the items that failed.")
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the job ends.")
@click.option("--tag", is_flag=True, help="Begin each line with its item's input and a tab.")
@click.option("--json", "as_json", is_flag=True, help="Print one result record a line.")
@options.fleet_options
def results(job: int | str, failed: bool, follow: bool, tag: bool, as_json: bool) -> ExitCode:
    """Print a job's outputs or values in item order."""
    from meshd.cli.render.outputs import ResultPrinter

    bar = ProgressBar(wanted=follow)
    printer = ResultPrinter(bar, as_json=as_json, tag=tag)
    shown = None
    with options.connect(bar.say) as client, bar:
        handle = client.job(job)
        for page in handle.pages(failed=failed, follow=follow):
            if page.status.service:
                bar.say(f"job {job} is a service, with no results; see `meshd logs`")
                break
            printer.print(handle, page)
            # Without --follow, what was printed is the job as the first page found it.
            shown = page.status if follow or shown is None else shown
    if shown and shown.state != "done":
        bar.say(outcome_line(shown, suggest_follow=True))
        printer.summarize()
    return ExitCode.JOB_FAILED if printer.truncated else ExitCode.OK


@click.command()
@options.job_argument
@options.fleet_options
def forget(job: int | str) -> None:
    """Delete a job that has ended, with its results."""
    with options.connect() as client:
        client.job(job).forget()


@click.command()
@options.job_argument
@click.argument("folder", metavar="DIR", type=click.Path())
@click.option("--failed", is_flag=True, help="Those that the failed items left, in their last attempt.")
@click.option("--follow", is_flag=True, help="Keep fetching until the job ends.")
@click.option("--flat", is_flag=True, help="Write all of them to DIR itself.")
@click.option("--checkpoint", is_flag=True, help="The latest checkpoints, in place of collected files.")
@options.json_option
@options.fleet_options
def fetch(
    job: int | str, folder: str, failed: bool, follow: bool, flat: bool, checkpoint: bool, as_json: bool
) -> None:
    """Write a job's collected files to DIR/INDEX/, or to a DIR such as 'out/{sample}'."""
    if checkpoint:
        if failed or follow or flat:
            raise invalid("--checkpoint cannot be combined with --failed, --follow or --flat")
        _fetch_checkpoints(job, folder, as_json=as_json)
        return
    bar, count = ProgressBar(wanted=follow), 0
    with options.connect(bar.say) as client, bar:
        handle = client.job(job)
        for page in handle.pages(failed=failed, follow=follow):
            count += handle.fetch_page(page, folder, failed=failed, flat=flat)
            bar.show(page.status)
    if as_json:
        print_json({"job": page.status.id, "state": page.status.state, "files": count})
    elif count:
        bar.say(f"wrote {counted(count, 'file')} to {folder}")
    else:
        wanted = "files of failed items" if failed else "files"
        bar.say(f"job {job} has no {wanted}; --collect says which an item keeps")
    if page.status.state != "done":
        bar.say(outcome_line(page.status, suggest_follow=True))


def _fetch_checkpoints(job: int | str, folder: str, *, as_json: bool) -> None:
    with options.connect() as client:
        handle = client.job(job)
        count, status = handle.fetch(folder, checkpoint=True), handle.status()
    if as_json:
        print_json({"job": status.id, "state": status.state, "files": count})
    elif count:
        say(f"wrote the latest checkpoints to {folder}")
    else:
        say(f"job {job} has no saved checkpoint; an item's is removed once it has succeeded")
