"""The commands that change the course of a job."""

from typing import TYPE_CHECKING

import click

from meshd.cli import options
from meshd.cli.terminal import say
from meshd_protocol.errors import invalid

if TYPE_CHECKING:
    from meshd_protocol.answers import JobStatus


@click.command()
@options.job_argument
@options.index_argument
@options.fleet_options
def cancel(job: int | str, index: int | None) -> None:
    """Stop a job, or one item of it. Its results so far are kept."""
    with options.connect() as client:
        handle = client.job(job)
        if index is not None and (state := handle.item(index).state) not in ("queued", "running"):
            say(f"item {index} of job {handle.id} had ended already: {state}")
            return
        now = handle.cancel(index)
    if index is None and now.state not in ("cancelling", "cancelled"):
        _say_if_ended(now)


@click.command()
@options.job_argument
@options.fleet_options
def hold(job: int | str) -> None:
    """Start no more items of a job. Those that run go on."""
    with options.connect() as client:
        _say_if_ended(client.job(job).hold())


@click.command()
@options.job_argument
@options.fleet_options
def release(job: int | str) -> None:
    """Let a held job go on."""
    with options.connect() as client:
        _say_if_ended(client.job(job).release())


@click.command()
@options.job_argument
@click.option(
    "--max-parallel", "-j", type=click.IntRange(0), metavar="N", help="Items at a time; 0 is no limit."
)
@click.option("--priority", type=int, metavar="N", help="Higher goes first.")
@options.fleet_options
def update(job: int | str, max_parallel: int | None, priority: int | None) -> None:
    """Change how many items of a job run at once, or its priority."""
    given = {"max_parallel": max_parallel, "priority": priority}
    if not (changes := {name: value or None for name, value in given.items() if value is not None}):
        raise invalid("nothing to change: give --max-parallel or --priority")
    with options.connect() as client:
        _say_if_ended(client.job(job).update(**changes))


def _say_if_ended(now: "JobStatus") -> None:
    if now.state.final:
        say(f"job {now.id} had ended already: {now.state}")
