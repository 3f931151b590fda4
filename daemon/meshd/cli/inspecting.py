"""The commands that show where a job or an item stands, and what it has printed."""

import json
import shlex
import sys
import time
from typing import TYPE_CHECKING

import click

from meshd.cli.options import connect, fleet_options, index_argument, job_argument, json_option
from meshd.cli.pace import format_duration
from meshd.cli.terminal import print_table, printable, say

if TYPE_CHECKING:
    from meshd_protocol.answers import ItemRun, ItemStatus, JobStatus

_LONGEST_INPUT = 1000


@click.command()
@job_argument
@index_argument
@json_option
@fleet_options
def status(job: int, index: int | None, as_json: bool) -> None:
    """Show where a job stands, or each run of one item."""
    from meshd_protocol.answers import JobStatus
    from meshd_protocol.codec import to_json

    with connect() as client:
        now = client.job(job).status() if index is None else client.job(job).item(index)
    if as_json:
        print(to_json(now.model_dump()))
    elif isinstance(now, JobStatus):
        _print_job(now)
    else:
        _print_item(now)


@click.command()
@job_argument
@index_argument
@click.option("--attempt", type=click.IntRange(1, 100), metavar="N", help="Default for an item: its latest.")
@click.option("--rank", type=click.IntRange(0, 10**6), metavar="N", help="Only this part of a gang.")
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the item, or the job, ends.")
@click.option("--json", "as_json", is_flag=True, help="Print one entry a line, with the two streams apart.")
@fleet_options
def logs(
    job: int, index: int | None, attempt: int | None, rank: int | None, follow: bool, as_json: bool
) -> None:
    """Print what a job's items, or one of them, wrote to stdout and stderr."""
    from meshd.cli.log_printer import LogPrinter
    from meshd_protocol.codec import to_json
    from meshd_protocol.results import with_text

    with connect() as client:
        handle = client.job(job)
        several = index is None and handle.status().total > 1
        printer = LogPrinter(sys.stdout.buffer, items=several, ranks=rank is None)
        first = None
        for entry in handle.logs(index, attempt=attempt, rank=rank, follow=follow):
            first = first or entry
            if as_json:
                print(to_json(with_text(entry.model_dump())), flush=True)
            else:
                printer.print(entry)
    if first is None:
        say(f"{'' if index is None else f'item {index} of '}job {job} has no output to show")
    elif index is not None and attempt is None and first.attempt > 1:
        printer.say(f"--attempt {first.attempt - 1} shows the attempt before")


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
        counts = (None if job.service else f"{job.succeeded}/{job.total}", job.failed, job.running)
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


def _print_job(now: "JobStatus") -> None:
    kinds = {"total", "running", "queued"} | (set() if now.service else {"succeeded", "failed"})
    counts = ", ".join(f"{count:,} {kind}" for kind, count in now.model_dump(include=kinds).items())
    rows = {
        "job": now.id,
        "state": now.state,
        "reason": now.reason,
        "warning": now.warning,
        "transfers": ", ".join(map(str, now.transfers)) or None,
        "name": now.name,
        "program": now.program,
        "retry of": now.retry_of and f"job {now.retry_of}, where {now.inherited:,} succeeded",
        "user": now.user,
        "priority": now.priority or None,
        "submitted": _local_time(now.submitted_at),
        "elapsed": format_duration(now.seconds),
        "replicas" if now.service else "items": counts,
        "by member": ", ".join(f"{name} {count:,}" for name, count in sorted(now.by_member.items())) or None,
    }
    print_table(row for row in rows.items() if row[1] is not None)


def _print_item(item: "ItemStatus") -> None:
    from meshd.runner.template import as_text

    given = None if item.input is None else as_text(item.input)
    rows: list[tuple[str, object]] = [
        ("item", f"{item.index} of job {item.job}"),
        ("state", item.state),
        ("input", given and given[:_LONGEST_INPUT] + "..." * (len(given) > _LONGEST_INPUT)),
        ("not shown", f"{item.earlier_runs:,} earlier runs" if item.earlier_runs else None),
    ]
    for run in item.runs:
        rows += [("", ""), *_run_rows(run)]
    print_table(row for row in rows if row[1] is not None)


def _run_rows(run: "ItemRun") -> list[tuple[str, object]]:
    from meshd.cli.member_text import size

    return [
        ("attempt", run.attempt),
        ("rank", run.rank),
        ("member", run.member),
        ("arguments", None if run.arguments is None else shlex.join(run.arguments)),
        ("directory", run.directory),
        ("devices", ", ".join(run.devices) or None),
        ("peak memory", size(run.peak_memory)),
        ("time", None if run.seconds is None else format_duration(run.seconds)),
        ("ending", f"{run.ending}: {run.error}" if run.error else run.ending),
    ]


def _local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
