"""The commands that follow and end jobs."""

import json

import click

from meshd.cli.exits import Exit
from meshd.cli.options import command_line, connect, duration, fleet_options, job_argument, json_option
from meshd.cli.progress import ProgressBar
from meshd.cli.terminal import say


@click.command()
@job_argument
@click.option("--timeout", type=duration, metavar="T", help="Give up after this long, with exit code 124.")
@json_option
@fleet_options
def wait(job: int, timeout: float | None, as_json: bool) -> Exit:
    """Wait for a job to end. Exit 0 only if it is done."""
    from meshd.cli.outputs import ending

    with connect() as client:
        handle = client.job(job)
        try:
            final = handle.wait(timeout)
        except TimeoutError as error:
            say(f"timed out: {error}" + (f": {handle.reason}" if handle.reason else ""))
            return Exit.TIMED_OUT
    if as_json:
        print(json.dumps(final.model_dump()))
    if final.state != "done":
        say(ending(final))
    if final.failed and not final.service:
        say(f"to see why: {command_line('results', job, '--failed')}")
    return Exit.OK if final.state == "done" else Exit.JOB_FAILED


@click.command()
@job_argument
@click.option("--failed", is_flag=True, help="Only the items that failed.")
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the job ends.")
@click.option("--json", "as_json", is_flag=True, help="Print one result record a line.")
@fleet_options
def results(job: int, failed: bool, follow: bool, as_json: bool) -> Exit:
    """Print a job's outputs or values in item order."""
    from meshd.cli.outputs import Outputs, ending
    from meshd.client.for_commands import pages

    bar = ProgressBar(wanted=follow)
    outputs = Outputs(bar, as_json=as_json)
    shown = None
    with connect(bar.say) as client:
        handle = client.job(job)
        try:
            for page in pages(handle, failed=failed, follow=follow):
                if page.status.service:
                    bar.say(f"job {job} is a service, with no results; see `meshd logs`")
                    break
                outputs.print(handle, page)
                # Without --follow, what was printed is the job as the first page found it.
                shown = page.status if follow or shown is None else shown
        finally:
            bar.hide()
    if shown and shown.state != "done":
        bar.say(ending(shown) + ("" if shown.state.final else "; --follow waits for the rest"))
        outputs.summarize()
    return Exit.JOB_FAILED if outputs.truncated else Exit.OK


@click.command()
@job_argument
@fleet_options
def cancel(job: int) -> None:
    """Stop a job. Its results so far are kept."""
    with connect() as client:
        now = client.job(job).cancel()
    if now.state not in ("cancelling", "cancelled"):
        say(f"job {job} had ended already: {now.state}")


@click.command()
@job_argument
@fleet_options
def forget(job: int) -> None:
    """Delete a job that has ended, with its results."""
    with connect() as client:
        client.job(job).forget()
