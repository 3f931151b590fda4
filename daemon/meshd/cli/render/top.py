"""Lays out one screen of `meshd top`. What needs attention comes first, since not everything fits."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

from meshd.cli.render import members as text
from meshd.cli.render.progress import format_count, format_duration, format_rate
from meshd.cli.terminal import printable, width_of
from meshd.client.rates import seconds_left
from meshd_protocol.answers import FleetEvent, JobPage, JobStatus, StoreUse
from meshd_protocol.codec import to_json
from meshd_protocol.fleet import MemberView
from meshd_protocol.job import JobState

T = TypeVar("T")
# A style, and the cells.
_Row = tuple[str, Sequence[object]]

_BAR_WIDTH = 10
_MAX_ENDED = 3
_GAP = "  "
_MAX_CELL_WIDTH, _MIN_LAST_WIDTH = 26, 16


@dataclass(frozen=True)
class _Column:
    """A column of a table. On a narrow screen the highest `drop_order` goes first, and 0 stays."""

    heading: str
    drop_order: int = 0
    numeric: bool = False


_MEMBERS = (
    _Column("MEMBER"),
    _Column("STATE", 1),
    _Column("CPUS", 2, numeric=True),
    _Column("OTHERS", 4, numeric=True),
    _Column("MEMORY", 5, numeric=True),
    _Column("DEVICES", 3, numeric=True),
    _Column("LOAD", 6, numeric=True),
    _Column("USERS", 2),
    _Column("OWNER"),
)
_JOBS = (
    _Column("JOB", numeric=True),
    _Column("STATE", 1),
    _Column("PROGRESS", 8),
    _Column("DONE", numeric=True),
    _Column("FAILED", 4, numeric=True),
    _Column("RUNNING", 5, numeric=True),
    _Column("RATE", 3, numeric=True),
    _Column("ELAPSED", 6, numeric=True),
    _Column("LEFT", 2, numeric=True),
    _Column("USER", 7),
    _Column("NAME"),
)
_EVENTS = (_Column("TIME", 1), _Column("EVENT"))


class Line(NamedTuple):
    text: str
    style: str = ""


@dataclass(frozen=True)
class TopSample:
    """The fleet at one moment, `at` on the wall clock. `rates` are items a second, by job."""

    at: float
    members: list[MemberView]
    jobs: JobPage
    rates: dict[int, float]
    events: list[FleetEvent]
    store: StoreUse | None = None


def frame(sample: TopSample, width: int | None = None, height: int | None = None) -> list[Line]:
    """The lines of one screen. With no size, only the jobs that ended earlier are left out."""
    members = sorted(sample.members, key=_attention_order) if height else sample.members
    ended = [job for job in sample.jobs.jobs if job.state.final][:_MAX_ENDED]
    jobs, events = [*(job for job in sample.jobs.jobs if not job.state.final), *ended], sample.events[::-1]
    head = [Line(_truncate(printable(line), width), "bold") for line in _summary(sample)]
    all_jobs = sample.jobs.open + len(ended)
    wanted = [len(members), min(all_jobs, len(jobs) + 1), len(events)]
    # Each table also takes a blank line and a heading.
    for_members, for_jobs, for_events = _share_rows(height - len(head) - 6, wanted) if height else wanted

    return [
        *head,
        *_table(_MEMBERS, members, _member_row, for_members, len(members), width),
        *_table(_JOBS, jobs, partial(_job_row, rates=sample.rates), for_jobs, all_jobs, width),
        *_table(_EVENTS, events[:for_events], partial(_event_row, now=sample.at), for_events, 0, width),
    ][:height]


def outage_frame(sample: TopSample, outage: str, width: int, height: int) -> list[Line]:
    """The last sample, under a line that says why there is no newer one."""
    notice = f"as of {time.strftime('%H:%M:%S', time.localtime(sample.at))}: {outage}"
    return [Line(_truncate(printable(notice), width), "bold red"), *frame(sample, width, max(height - 1, 1))]


def _share_rows(room: int, wanted: list[int]) -> list[int]:
    """Shares rows among members, jobs and events as 2:2:1. What one does not need goes to the others."""
    given = [0, 0, 0]
    while room > 0 and given != wanted:
        for table in (1, 0, 1, 0, 2):
            if room and given[table] < wanted[table]:
                given[table] += 1
                room -= 1
    return given


def _table(
    columns: Sequence[_Column],
    things: Sequence[T],
    row: Callable[[T], _Row],
    room: int,
    total: int,
    width: int | None,
) -> list[Line]:
    if not room:
        return []
    rows = [row(each) for each in things[: room - 1 if total > room > 1 else room]]
    heading, *body = _fit_table(columns, [cells for _, cells in rows], width)
    lines = [Line(""), Line(heading, "reverse")]
    lines += [Line(line, style) for line, (style, _) in zip(body, rows, strict=True)]
    if total > len(rows) < room:
        lines.append(Line(_truncate(f"and {total - len(rows):,} more", width), "dim"))
    return lines


def _summary(sample: TopSample) -> list[str]:
    up = [member for member in sample.members if member.up]
    devices = [device for member in up for device in member.devices]
    members = {
        "down": len(sample.members) - len(up),
        "with their owners": sum(bool(member.busy) for member in up),
        "cordoned": sum(member.cordoned for member in up),
    }
    states = "".join(f", {count:,} {state}" for state, count in members.items() if count)
    leader = "".join(f"; {member.name} leads" for member in up if member.leader)
    claimed, offered = sum(each.cpus_claimed for each in up), sum(each.cpus or 0 for each in up)
    claims = f"{round(claimed, 1):,g}/{round(offered, 1):,g} CPUs"
    if devices:
        claims += f", {sum(map(text.is_claimed, devices)):,}/{len(devices):,} devices"
    lines = [
        f"members: {len(up):,} up{states}{leader}",
        f"jobs: {sample.jobs.open:,} open, {sample.jobs.finished:,} ended; claimed: {claims}",
    ]
    if sample.store:
        warning = " NEARLY FULL, forget some jobs" if sample.store.nearly_full else ""
        lines.append(f"store{warning}: {sample.store}")
    return lines


def _attention_order(member: MemberView) -> tuple[bool, bool, bool, float]:
    """Sorts faults first, and members that are down last: a fleet remembers many laptops."""
    held = member.unavailable or member.cordoned or member.busy
    return not member.up, not text.faults(member), not (member.cpus_claimed or held), -member.cpus_claimed


def _member_row(member: MemberView) -> _Row:
    if not member.up:
        return "red", (member.name, text.member_state(member), *[None] * 7)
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
        text.member_state(member),
        text.cpu_claims(member),
        text.percent(member.others_cpu),
        text.percent(used),
        text.device_claims(member),
        text.percent(sum(loads) / len(loads) if loads else None),
        ",".join(dict.fromkeys(each.user for each in member.holders if each.user)) or None,
        "; ".join(notes),
    )


def _job_row(job: JobStatus, rates: dict[int, float]) -> _Row:
    rate = rates.get(job.id)
    settled, left = job.succeeded + job.failed, seconds_left(job, rate)
    filled = _BAR_WIDTH * settled // job.total if job.total else _BAR_WIDTH
    style = "dim" if job.state.final else "yellow" if job.reason or job.failed else ""
    return style, (
        job.id,
        "failures" if job.state is JobState.DONE_WITH_FAILURES else job.state,
        "service" if job.service else "#" * filled + "." * (_BAR_WIDTH - filled),
        None if job.service else f"{format_count(settled)}/{format_count(job.total)}",
        format_count(job.failed),
        f"{job.running:,}/{job.total:,}" if job.service else f"{job.running:,}",
        None if rate is None else format_rate(rate),
        format_duration(job.seconds),
        None if left is None else format_duration(left),
        job.user,
        "; ".join(filter(None, (job.name or job.program, job.reason))),
    )


def _event_row(event: FleetEvent, now: float) -> _Row:
    fields = " ".join(f"{key}={value}" for key, value in event.fields.items() if value is not None)
    when = time.strftime("%H:%M:%S", time.localtime(now - event.age))
    return "" if event.level == "info" else "yellow", (when, f"{event.event} {fields}")


def _fit_table(columns: Sequence[_Column], rows: Sequence[Sequence[object]], width: int | None) -> list[str]:
    """Lays out a heading and rows. The last column takes the room left. With no `width`, nothing is cut."""
    cells = [[column.heading for column in columns]]
    cells += [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    *widths, last = (max(map(width_of, column)) for column in zip(*cells, strict=True))
    kept = list(range(len(widths)))
    if width is not None:
        widths = [min(each, _MAX_CELL_WIDTH, max(width // 3, 9)) for each in widths]
        for number in sorted(kept, key=lambda number: -columns[number].drop_order):
            needed = sum(widths[each] + len(_GAP) for each in kept) + min(last, _MIN_LAST_WIDTH, width // 5)
            if needed > width and columns[number].drop_order:
                kept.remove(number)
    lines = (
        _GAP.join([*(_padded(row[each], widths[each], columns[each]) for each in kept), row[-1]])
        for row in cells
    )
    return [_truncate(line.rstrip(), width) for line in lines]


def _truncate(text: str, width: int | None) -> str:
    if width is None or width_of(text) <= width:
        return text
    text = text[:width]
    while text and width_of(text) >= width:
        text = text[:-1]
    return text + "~"


def _padded(text: str, width: int, column: _Column) -> str:
    text = _truncate(text, width)
    padding = " " * (width - width_of(text))
    return padding + text if column.numeric else text + padding


def sample_json(sample: TopSample) -> str:
    jobs = []
    for job in sample.jobs.jobs:
        rate = sample.rates.get(job.id)
        jobs.append(job.model_dump() | {"rate": rate, "seconds_left": seconds_left(job, rate)})
    members, events = ([each.model_dump() for each in rows] for rows in (sample.members, sample.events))
    counts = {"open": sample.jobs.open, "finished": sample.jobs.finished}
    store = sample.store.model_dump() if sample.store else None
    return to_json({"members": members, "jobs": jobs, **counts, "events": events, "store": store})
