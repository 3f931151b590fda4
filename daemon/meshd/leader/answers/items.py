"""One item's runs: where they are to be found, and what they come to."""

from bisect import bisect_left
from typing import Any

from meshd.leader.answers.plans import ItemPlan, RunsPlan
from meshd.leader.durable.history import Kind, Trace
from meshd.leader.durable.job_record import JobRecord
from meshd.leader.term import Term
from meshd.runner import template
from meshd_protocol.answers import Ending, ItemRun
from meshd_protocol.errors import invalid
from meshd_protocol.ranges import Ranges
from meshd_protocol.results import Body, ResultBatch
from meshd_protocol.runs import LiveRun

_LONGEST_TEXT = 8000


def position_of(record: JobRecord, index: int) -> int:
    indexes, total = _document_checked(record).document.indexes, record.admitted.total

    def index_at(position: int) -> int:
        return next(indexes.of(Ranges.span(position, position + 1)))

    position = bisect_left(range(total), index, key=index_at)
    if position == total or index_at(position) != index:
        span = f"its indexes lie between {index_at(0)} and {index_at(total - 1)}" if total else "it is empty"
        raise invalid(f"job {record.admitted.job} has no item {index}; {span}")
    return position


def plan_runs(term: Term, record: JobRecord, index: int | None) -> RunsPlan:
    item = None if index is None else _plan_item(record, index)
    job = term.jobs.get(record.admitted.job)
    # A gang's other parts still run for a moment after one has settled its item.
    leases = [
        lease
        for lease in (job.leases.values() if job else ())
        if item is None or item.position in lease.items
    ]
    return RunsPlan(
        admitted=record.admitted,
        document=_document_checked(record).document,
        item=item,
        first_seq=record.first_seq,
        last_seq=record.last_seq,
        holders=sorted({lease.member.name for lease in leases if lease.member.record.up}),
        leases=None if job and term.adopting(job) else frozenset(lease.id for lease in leases),
        final=record.final or (item is not None and item.position in record.settled and not leases),
    )


def offset_of(batch: ResultBatch, position: int) -> int | None:
    """Where the item is in the batch's columns, if it is in them."""
    items = batch.items or batch.stopped
    return len(items & Ranges.span(0, position)) if position in items else None


def stored_run(plan: RunsPlan, item: ItemPlan, value: Any, batch: ResultBatch, body: Body) -> ItemRun:
    """`value` is what the item's placeholders stood for."""
    details, run = body.details.get(offset_of(batch, item.position) or 0, {}), body.run or {}
    failed = item.position in batch.failed
    arguments = run.get("argv", plan.document.command)
    if arguments and run.get("kind", "command") == "command":
        arguments = template.filled(arguments, run.get("templated"), item.index, value)
    error = details.get("error", batch.error) if failed else None
    return ItemRun(
        attempt=batch.attempt,
        member=batch.member,
        rank=batch.part.rank if batch.part else None,
        ending="stopped" if batch.stopped else "failed" if failed else "succeeded",
        exit_code=details.get("exit_code"),
        error=error and clipped(error),
        arguments=_shortened(arguments),
        directory=run.get("cwd"),
        devices=run.get("devices") or [],
        peak_memory=details.get("peak_memory") or run.get("peak_memory"),
        seconds=batch.seconds if len(batch.items) <= 1 else None,
    )


def live_run(member: str, run: LiveRun) -> ItemRun:
    shown = run.model_dump(include={"attempt", "rank", "directory", "devices", "peak_memory", "seconds"})
    return ItemRun(member=member, ending="running", arguments=_shortened(run.arguments), **shown)


def with_interruptions(found: list[tuple[Trace, ItemRun | None]]) -> list[ItemRun]:
    """An eviction is known twice: from the journal, and from the batch that holds what the run printed."""
    runs: list[ItemRun] = []
    # By member and attempt, where the run is that has only one of the two so far.
    halves: dict[tuple[str, int, Kind], int] = {}
    for trace, stored in found:
        ending: Ending = "lost" if trace.kind is Kind.LOST else "evicted"
        run = stored or ItemRun(attempt=trace.attempt, member=trace.member, ending=ending)
        if run.ending in ("stopped", "evicted"):
            other = Kind.EVICTED if stored else Kind.STORED
            if (at := halves.pop((run.member, run.attempt, other), None)) is not None:
                runs[at] = (stored or runs[at]).model_copy(update={"ending": "evicted"})
                continue
            halves[run.member, run.attempt, trace.kind] = len(runs)
        runs.append(run)
    return runs


def clipped(text: str, most: int = _LONGEST_TEXT) -> str:
    return text if len(text) <= most else text[:most] + "..."


def _shortened(arguments: list[str] | None) -> list[str] | None:
    if arguments is None:
        return None
    shown, room = [], _LONGEST_TEXT
    for each in arguments:
        shown.append(clipped(each, room))
        if (room := room - len(each) - 1) < 0:
            break
    return shown


def _document_checked(record: JobRecord) -> JobRecord:
    if record.admitted.rejected:
        raise invalid(f"job {record.admitted.job} was rejected, so nothing ran: {record.admitted.rejected}")
    return record


def _plan_item(record: JobRecord, index: int) -> ItemPlan:
    position = position_of(record, index)
    recorded = [Trace(seq) for _, _, seq in record.segments.find(Ranges.span(position, position + 1))]
    traces = record.history.of(position)
    return ItemPlan(
        position=position,
        index=index,
        state=(
            ("failed" if position in record.failed else "succeeded")
            if position in record.settled
            else ("unfinished" if record.final else "queued")
        ),
        traces=sorted([*traces, *(each for each in recorded if each not in traces)]),
        attempt=record.next_attempt(position),
    )
