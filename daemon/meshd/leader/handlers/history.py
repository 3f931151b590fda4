"""Answers what has run: a job's timeline, the plan for its items, and the fleet's usage."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from meshd.leader.events import ItemsPlan
from meshd.leader.log.indexes import Trace
from meshd.leader.log.job_record import JobRecord
from meshd.leader.log.metering import unreported
from meshd.leader.log.usage import Amounts, UsageBook, date_of
from meshd.leader.state.entities import Member, OpenJob, Slot
from meshd.leader.state.leader_state import LeaderState
from meshd_protocol.api import ItemsRequest, UsageRequest
from meshd_protocol.history import DAY_SECONDS, Span, Timeline, UsageRow, UsageTable
from meshd_protocol.ranges import Ranges

_MAX_LIVE_SPANS = 400
_MAX_BATCHES = 256


def timeline(state: LeaderState, record: JobRecord) -> Timeline:
    live = record.timeline.copy()
    now = record.wall_time(state.journal.clock)
    if job := state.jobs.find(record.admitted.job):
        # The estimate is early by any time that nobody led, which the latest result makes up for.
        now = max([now, *(end for _, _, _, end, _, _ in live)])
        for member, slot in islice(_slots_of(job), _MAX_LIVE_SPANS):
            if run := state.leases.unreported(slot, state.now):
                live.add(member.name, "running", now, run.seconds, 1, run.position)
    spans = [
        Span(member=member, ending=ending, start=start, end=end, runs=runs, index=_index(record, position))
        for member, ending, start, end, runs, position in live
    ]
    return Timeline(spans=sorted(spans, key=lambda span: span.start))


def _index(record: JobRecord, position: int) -> int:
    return next(record.document.indexes.of(Ranges.of([position])), position)


def _slots_of(job: OpenJob) -> Iterator[tuple[Member, Slot]]:
    for lease in job.leases.values():
        if (slot := lease.member.slots.get(lease.holding.slot)) and slot.leases[0] is lease:
            yield lease.member, slot


def plan_items(state: LeaderState, record: JobRecord, request: ItemsRequest) -> ItemsPlan:
    """Plans a page of items whose inputs are in one chunk, and whose runs are in few enough batches."""
    left = Ranges.span(min(request.after, record.total), record.total) - record.discarded
    items, bounds = left.slice(0, request.most), record.admitted.chunks
    if items and bounds and items.first < bounds[-1]:
        items &= Ranges.span(0, bounds[bisect_right(bounds, items.first)])
    recorded = list(islice(record.segments.find(items), _MAX_BATCHES))
    if len(recorded) == _MAX_BATCHES:
        items &= Ranges.span(0, recorded[-1][1])
    traces = [(Ranges.span(start, stop), Trace(seq)) for start, stop, seq in recorded]
    traces += record.history.over(items) if items else ()
    job = state.jobs.find(record.admitted.job)
    heads = [(member.name, slot.leases[0].items) for member, slot in _slots_of(job)] if job else []
    crashed = [(each.items, "it was running on members as each was lost") for each in record.crashed]
    following = left - items
    return ItemsPlan(
        admitted=record.admitted,
        document=record.document,
        items=items,
        traces=sorted(traces, key=lambda each: each[1]),
        lost_seconds=[each for each in record.lost_runs.values() if each[0] in items],
        running={held.first: member for member, held in heads if held},
        settled=record.settled & items,
        failed=record.failed & items,
        causes=[*crashed, *((each.items, each.why) for each in record.dropped)],
        final=record.final,
        next=following.first if following else None,
    )


def usage(state: LeaderState, request: UsageRequest) -> UsageTable:
    """It counts what runs now too, as far as that has got."""
    by, since, live = request.by, int(request.since // DAY_SECONDS), UsageBook()
    for member in state.members.up.values():
        for slot in member.slots.values():
            if run := state.leases.unreported(slot, state.now):
                live.add(unreported(slot.job.record, member.name, run, state.journal.clock))
    sums: dict[str, list[int]] = {}
    days = set()
    for day, name, amounts in chain(state.ledger.usage_book.totals(by, since), live.totals(by, since)):
        key = date_of(day).isoformat() if by == "day" else name
        sums[key] = [a + b for a, b in zip(sums.get(key, [0] * len(amounts)), amounts, strict=True)]
        days.add(day)
    stored = _stored_bytes(state) if by == "user" else None
    for name in +stored if stored else ():
        sums.setdefault(name, [0] * len(Amounts._fields))
    rows = [
        _row(Amounts(*row)).model_copy(
            update={by: name or None, "stored_bytes": None if stored is None else stored[name]}
        )
        for name, row in sorted(sums.items())
    ]
    return UsageTable(rows=rows, first_day=date_of(min(days)).isoformat() if days else None)


def _row(amounts: Amounts) -> UsageRow:
    return UsageRow(
        runs=amounts.runs,
        cpu_seconds=amounts.cpu / 1000,
        gpu_seconds=amounts.gpu / 1000,
        used_cpu_seconds=amounts.used_cpu / 1000,
        evictions=amounts.evictions,
        evicted_cpu_seconds=amounts.evicted_cpu / 1000,
        evicted_gpu_seconds=amounts.evicted_gpu / 1000,
    )


def _stored_bytes(state: LeaderState) -> Counter[str]:
    """A person's are what counts toward their limit. For any other user, they are their jobs' results."""
    ledger = state.ledger
    stored = Counter(ledger.stored.by_person)
    for record in ledger.open.values():
        stored[record.user or ""] += 0 if record.owner else record.size
    for entry in ledger.finished.entries.values():
        if not entry.owner:
            user, _, size = ledger.finished.facts(entry)
            stored[user] += size
    return stored
