"""`meshd endpoints`, and `meshd run` of a service."""

import json
import sys
from typing import TYPE_CHECKING

import click

from meshd.cli.exits import Exit
from meshd.cli.options import connect, duration, fleet_options, job_argument, json_option
from meshd.cli.terminal import printable, say
from meshd_protocol.errors import invalid

if TYPE_CHECKING:
    from collections.abc import Iterator

    from meshd.client.blocking import Job
    from meshd_protocol.answers import JobStatus


@click.command()
@job_argument
@click.option("--wait", is_flag=True, help="Wait until its replicas are ready.")
@click.option("--timeout", type=duration, metavar="T", help="Give up waiting after this long, with 124.")
@json_option
@fleet_options
def endpoints(job: int, wait: bool, timeout: float | None, as_json: bool) -> Exit:
    """Print the URLs of a service's ready replicas."""
    if timeout is not None and not wait:
        raise invalid("--timeout goes with --wait")
    with connect() as client:
        handle = client.job(job)
        try:
            urls = handle.endpoints(wait=wait, timeout=timeout)
        except TimeoutError as error:
            say(f"timed out: {error}")
            return Exit.TIMED_OUT
        for line in [json.dumps(urls)] if as_json else urls:
            print(printable(line))
        if urls:
            return Exit.OK
        now = handle.status()
    because = f": {now.reason}" if now.reason else ""
    say(f"no replica is ready; job {job} is {now.state}{because}")
    return Exit.JOB_FAILED if now.state.final else Exit.OK


def watch(job: "Job", *, as_json: bool) -> "Iterator[JobStatus]":
    """Prints each URL as it becomes ready, and the replicas' output on stderr. The last status is final."""
    from meshd.cli.log_printer import LogPrinter
    from meshd.client.for_commands import live_logs

    yield (now := job.status())
    printer = LogPrinter(sys.stderr.buffer, items=now.total > 1)
    printer.say(f"job {job.id} is a service, and runs until Ctrl-C; its URLs follow as they become ready")
    ready: list[str] = []
    for entries in live_logs(job):
        for entry in entries:
            printer.print(entry)
        before, ready = set(ready), job.endpoints()
        for url in ready:
            if url not in before:
                print(json.dumps({"url": url}) if as_json else printable(url), flush=True)
        for url in sorted(before.difference(ready)):
            printer.say(f"{url} is gone")
        yield job.status()
