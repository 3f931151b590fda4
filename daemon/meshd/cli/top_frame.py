"""One screen of `meshd top`, as styled lines. What needs attention comes first, since not everything fits."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from meshd.cli import member_text as text
from meshd.cli.columns import Column, cut, fit
from meshd.cli.pace import format_count, format_duration, format_rate, seconds_left
from meshd.cli.terminal import printable
from meshd_protocol.answers import FleetEvent, JobPage, JobStatus, StoreUse
from meshd_protocol.fleet import MemberView
from meshd_protocol.job import JobState

T = TypeVar("T")

_BAR = 10
_MEMBERS = (
    Column("MEMBER"),
    Column("STATE", 1),
    Column("CPUS", 2, numeric=True),
    Column("OTHERS", 4, numeric=True),
    Column("MEMORY", 5, numeric=True),
    Column("DEVICES", 3, numeric=True),
    Column("LOAD", 6, numeric=True),
    Column("OWNER"),
)
_JOBS = (
    Column("JOB", numeric=True),
    Column("STATE", 1),
    Column("PROGRESS", 8),
    Column("DONE", numeric=True),
    Column("FAILED", 4, numeric=True),
    Column("RUNNING", 5, numeric=True),
    Column("RATE", 3, numeric=True),
    Column("LEFT", 2, numeric=True),
    Column("USER", 7),
    Column("NAME"),
)
_EVENTS = (Column("TIME", 1), Column("EVENT"))


class Line(NamedTuple):
    text: str
    style: str = ""


@dataclass(frozen=True)
class Sight:
    """The fleet at one moment, `at` on the wall clock. `rates` are items a second, by job."""

    at: float
    members: list[MemberView]
    jobs: JobPage
    rates: dict[int, float]
    events: list[FleetEvent]
    store: StoreUse | None = None


def frame(sight: Sight, width: int | None = None, height: int | None = None) -> list[Line]:
    """With no size, it has everything."""
    members = sorted(sight.members, key=_attention) if height else sight.members
    jobs, events = sight.jobs.jobs, sight.events[::-1]
    head = [Line(cut(printable(line), width), "bold") for line in _summary(sight)]
    all_jobs = sight.jobs.open + sight.jobs.finished
    wanted = [len(members), min(all_jobs, len(jobs) + 1), len(events)]
    # Each table also takes a blank line and a heading.
    for_members, for_jobs, for_events = _share(height - len(head) - 6, wanted) if height else wanted

    def event_row(event: FleetEvent) -> tuple[str, Sequence[object]]:
        return _event_row(event, sight.at)

    def job_row(job: JobStatus) -> tuple[str, Sequence[object]]:
        return _job_row(job, sight.rates.get(job.id))

    return [
        *head,
        *_table(_MEMBERS, members, _member_row, for_members, len(members), width),
        *_table(_JOBS, jobs, job_row, for_jobs, all_jobs, width),
        *_table(_EVENTS, events[:for_events], event_row, for_events, 0, width),
    ][:height]


def _share(room: int, wanted: list[int]) -> list[int]:
    """Two rows to members and to jobs for each one to events. What one does not need goes to the others."""
    given = [0, 0, 0]
    while room > 0 and given != wanted:
        for table in (1, 0, 1, 0, 2):
            if room and given[table] < wanted[table]:
                given[table] += 1
                room -= 1
    return given


def _table(
    columns: Sequence[Column],
    things: Sequence[T],
    row: Callable[[T], tuple[str, Sequence[object]]],
    room: int,
    total: int,
    width: int | None,
) -> list[Line]:
    if not room:
        return []
    rows = [row(each) for each in things[: room - 1 if total > room > 1 else room]]
    heading, *body = fit(columns, [cells for _, cells in rows], width)
    lines = [Line(""), Line(heading, "reverse")]
    lines += [Line(line, style) for line, (style, _) in zip(body, rows, strict=True)]
    if total > len(rows) < room:
        lines.append(Line(cut(f"and {total - len(rows):,} more", width), "dim"))
    return lines


def _summary(sight: Sight) -> list[str]:
    up = [member for member in sight.members if member.up]
    devices = [device for member in up for device in member.devices]
    members = {
        "down": len(sight.members) - len(up),
        "with their owners": sum(bool(member.busy) for member in up),
        "cordoned": sum(member.cordoned for member in up),
    }
    states = "".join(f", {count:,} {state}" for state, count in members.items() if count)
    leader = "".join(f"; {member.name} leads" for member in up if member.leader)
    claimed, offered = sum(each.cpus_claimed for each in up), sum(each.cpus or 0 for each in up)
    claims = f"{round(claimed, 1):,g}/{round(offered, 1):,g} CPUs"
    if devices:
        claims += f", {sum(map(text.claimed, devices)):,}/{len(devices):,} devices"
    return [
        f"members: {len(up):,} up{states}{leader}",
        f"jobs: {sight.jobs.open:,} open, {sight.jobs.finished:,} ended; claimed: {claims}",
        *(
            [f"store{' NEARLY FULL, forget some jobs' if sight.store.nearly_full else ''}: {sight.store}"]
            if sight.store
            else []
        ),
    ]


def _attention(member: MemberView) -> tuple[bool, bool, bool, float]:
    """Members that are down come last: a fleet remembers many laptops, and the summary counts them."""
    held = member.unavailable or member.cordoned or member.busy
    return not member.up, not text.faults(member), not (member.cpus_claimed or held), -member.cpus_claimed


def _member_row(member: MemberView) -> tuple[str, Sequence[object]]:
    if not member.up:
        return "red", (member.name, text.state(member), *[None] * 6)
    faults = text.faults(member)
    owner = member.unavailable or (f"busy: {member.busy}" if member.busy else "idle")
    held = Counter(device.unavailable for device in member.devices if device.unavailable)
    notes = [owner, *(f"{count} of its devices: {why}" for why, count in held.items()), *faults]
    loads = [device.utilization for device in member.devices if device.utilization is not None]
    used = None
    if member.memory and member.memory_available is not None:
        used = max(0, 1 - member.memory_available / member.memory)
    return "yellow" if faults else "", (
        member.name,
        text.state(member),
        text.cpus(member),
        text.percent(member.others_cpu),
        text.percent(used),
        text.devices(member),
        text.percent(sum(loads) / len(loads) if loads else None),
        "; ".join(notes),
    )


def _job_row(job: JobStatus, rate: float | None) -> tuple[str, Sequence[object]]:
    settled, left = job.succeeded + job.failed, seconds_left(job, rate)
    filled = _BAR * settled // job.total if job.total else _BAR
    style = "dim" if job.state.final else "yellow" if job.reason or job.failed else ""
    return style, (
        job.id,
        "failures" if job.state is JobState.DONE_WITH_FAILURES else job.state,
        "service" if job.service else "#" * filled + "." * (_BAR - filled),
        None if job.service else f"{format_count(settled)}/{format_count(job.total)}",
        format_count(job.failed),
        f"{job.running:,}" + f"/{job.total:,}" * job.service,
        None if rate is None else format_rate(rate),
        None if left is None else format_duration(left),
        job.user,
        "; ".join(filter(None, (job.name or job.program, job.reason))),
    )


def _event_row(event: FleetEvent, now: float) -> tuple[str, Sequence[object]]:
    fields = " ".join(f"{key}={value}" for key, value in event.fields.items() if value is not None)
    when = time.strftime("%H:%M:%S", time.localtime(now - event.age))
    return "" if event.level == "info" else "yellow", (when, f"{event.event} {fields}")
