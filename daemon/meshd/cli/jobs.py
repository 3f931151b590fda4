"""The commands that follow, inspect and end jobs."""

import json
import time

import click

from meshd.cli.exits import Exit
from meshd.cli.options import connect, duration, fleet_options, job_argument, json_option
from meshd.cli.progress import ProgressBar
from meshd.cli.terminal import print_table, printable, say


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

    bar = ProgressBar(wanted=follow)
    outputs = Outputs(bar, as_json=as_json)
    shown = None
    with connect(bar.say) as client:
        try:
            for page in client.job(job).pages(failed=failed, follow=follow):
                outputs.print(page)
                # Without --follow, what was printed is the job as the first page found it.
                shown = page.status if follow or shown is None else shown
        finally:
            bar.hide()
    if shown and shown.state != "done":
        bar.say(ending(shown) + ("" if shown.state.final else "; --follow waits for the rest"))
    return Exit.JOB_FAILED if outputs.truncated else Exit.OK


@click.command()
@job_argument
@json_option
@fleet_options
def status(job: int, as_json: bool) -> None:
    """Show where a job stands."""
    with connect() as client:
        now = client.job(job).status()
    if as_json:
        print(json.dumps(now.model_dump()))
        return
    counts = now.model_dump(include={"total", "succeeded", "failed", "running", "queued"})
    rows = {
        "job": now.id,
        "state": now.state,
        "reason": now.reason,
        "name": now.name,
        "program": now.program,
        "user": now.user,
        "priority": now.priority or None,
        "submitted": _local_time(now.submitted_at),
        "items": ", ".join(f"{count:,} {kind}" for kind, count in counts.items()),
        "by member": ", ".join(f"{name} {count:,}" for name, count in sorted(now.by_member.items())) or None,
    }
    print_table(row for row in rows.items() if row[1] is not None)


@click.command()
@json_option
@fleet_options
def jobs(as_json: bool) -> None:
    """List the jobs that the fleet remembers."""
    with connect() as client:
        every = client.jobs()
    if as_json:
        print(json.dumps([each.model_dump() for each in every]))
        return
    rows: list[tuple[object, ...]] = [
        ("JOB", "STATE", "SUCCEEDED", "FAILED", "RUNNING", "USER", "SUBMITTED", "NAME")
    ]
    for job in every:
        counts = (f"{job.succeeded}/{job.total}", job.failed, job.running)
        rows.append(
            (job.id, job.state, *counts, job.user, _local_time(job.submitted_at), job.name or job.program)
        )
    print_table(rows)


@click.command()
@job_argument
@json_option
@fleet_options
def explain(job: int, as_json: bool) -> None:
    """Show each member's pick for a job, and why it waits."""
    with connect() as client:
        answer = client.job(job).explain()
    if as_json:
        print(json.dumps(answer))
        return
    for pick in answer["picks"]:
        print(printable(pick["line"]))
    because = f": {answer['reason']}" if answer["reason"] else ""
    print(printable(f"job {answer['job']} is {answer['state']}{because}"))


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


def _local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
