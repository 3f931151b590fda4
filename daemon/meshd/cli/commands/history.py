"""The commands that tell what has run: `jobs`, `items` and `usage`."""

import datetime
import time
from typing import TYPE_CHECKING, Any

import click

from meshd.cli import options
from meshd.cli.render.history import print_csv, print_items, print_usage
from meshd.cli.render.jobs import print_jobs
from meshd.cli.terminal import print_json, say
from meshd_protocol.errors import invalid

if TYPE_CHECKING:
    from meshd_protocol.history import UsageKey

_RECENT_JOBS = 20
_csv_option = click.option("--csv", "as_csv", is_flag=True, help="Print CSV, in seconds and bytes.")


def _moment(text: str) -> datetime.datetime:
    """A duration ago, or a date with an optional time."""
    try:
        if "-" in text[1:]:
            return datetime.datetime.fromisoformat(text)
        return datetime.datetime.fromtimestamp(max(0, time.time() - options.duration(text)), datetime.UTC)
    except ValueError:
        raise ValueError(
            f"{text[:40]!r} is neither a time ago, such as 12h or 7d, nor a date such as 2027-01-31"
        ) from None


def _states(text: str) -> list[str]:
    from meshd_protocol.job import STATE_GROUPS, JobState

    known: dict[str, list[JobState]] = {**{each: [each] for each in JobState}, **STATE_GROUPS}
    names = [name.strip().lower() for name in text.split(",")]
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"{unknown[0][:40]!r} is no state; choose from {', '.join(known)}")
    return [state for name in names for state in known[name]]


def _one_format(*, as_json: bool, as_csv: bool) -> None:
    if as_json and as_csv:
        raise invalid("--json and --csv cannot be combined")


@click.command()
@click.option("--since", type=_moment, metavar="T", help="Open at any time since, such as 12h or 2027-01-31.")
@click.option("--user", metavar="U", help="Only this person's.")
@click.option(
    "--state",
    "states",
    type=_states,
    multiple=True,
    metavar="S",
    help="Such as running or failed; or open, ended or unsuccessful. May be repeated.",
)
@click.option("--all", "-a", "everything", is_flag=True, help="Every job that the fleet remembers.")
@options.json_option
@options.fleet_options
def jobs(
    since: datetime.datetime | None,
    user: str | None,
    states: tuple[list[str], ...],
    everything: bool,
    as_json: bool,
) -> None:
    """List the open jobs, and the last twenty to end.

    With a filter or --json, it lists all that match.
    """
    from meshd_protocol.job import STATE_GROUPS

    given = {
        "since": since and since.timestamp(),
        "user": user,
        "states": sorted(set().union(*states)) or None,
    }
    filters: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    with options.connect() as client:
        if filters or everything or as_json:
            found, left_out = client.jobs(**filters), 0
        else:
            still_open = client.jobs(states=STATE_GROUPS["open"])
            ended = client.current_jobs(_RECENT_JOBS, states=STATE_GROUPS["ended"])
            found = sorted(
                {job.id: job for job in (*still_open, *ended.jobs)}.values(), key=lambda job: job.id
            )
            left_out = ended.finished - len(ended.jobs)
    if as_json:
        print_json([each.model_dump() for each in found])
    else:
        print_jobs(found)
    if left_out:
        say(f"{left_out:,} ended before these; --all, --since, --user or --state lists them")


@click.command()
@options.job_argument
@_csv_option
@options.json_option
@options.fleet_options
def items(job: int | str, as_csv: bool, as_json: bool) -> None:
    """List a job's items, with the time and memory that each took."""
    from meshd_protocol.codec import to_json
    from meshd_protocol.history import ItemRow

    _one_format(as_json=as_json, as_csv=as_csv)
    with options.connect() as client:
        handle = client.job(job)
        # So that a refusal comes before any output.
        handle.item_page(0, 1)
        rows = handle.items()
        if as_csv:
            print_csv([name for name in ItemRow.model_fields if name != "files"], map(vars, rows))
        elif as_json:
            print("[", end="")
            for number, row in enumerate(rows):
                print(",\n" if number else "", to_json(vars(row)), sep="", end="")
            print("]")
        else:
            print_items(rows)


@click.command()
@click.option(
    "--since", type=_moment, default="30d", metavar="T", help="Such as 7d or 2027-01-31. Default: 30d."
)
@click.option("--by", type=click.Choice(["user", "member", "day"]), default="user", help="Default: user.")
@_csv_option
@options.json_option
@options.fleet_options
def usage(since: datetime.datetime, by: "UsageKey", as_csv: bool, as_json: bool) -> None:
    """Show how much of the fleet has been used, in whole days of UTC."""
    from meshd_protocol.history import UsageRow

    _one_format(as_json=as_json, as_csv=as_csv)
    with options.connect() as client:
        table = client.usage(by, max(0, since.replace(tzinfo=since.tzinfo or datetime.UTC).timestamp()))
    if as_json:
        print_json([each.model_dump() for each in table.rows])
    elif as_csv:
        others = {"user", "member", "day"} - {by} | (set() if by == "user" else {"stored_bytes"})
        print_csv([name for name in UsageRow.model_fields if name not in others], map(vars, table.rows))
    else:
        print_usage(table.rows, by)
        say(f"counted from {table.first_day}" if table.first_day else "nothing has run in that time")
