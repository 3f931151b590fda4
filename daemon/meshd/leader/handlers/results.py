"""Plans the answers that need the results stream: which items come next, and which batches hold them."""

from bisect import bisect_left, bisect_right
from itertools import islice

from meshd.leader.events import InputsPlan, ItemPlan, ItemState, PagePlan, PageSource, RunsPlan
from meshd.leader.log.indexes import Trace
from meshd.leader.log.job_record import JobRecord
from meshd.leader.log.retry_state import RetryState
from meshd.leader.state.jobs import JobTable
from meshd_protocol.answers import JobStatus
from meshd_protocol.api import InputsRequest, ResultsRequest
from meshd_protocol.errors import ErrorCode, MeshdError, invalid
from meshd_protocol.limits import MIB
from meshd_protocol.ranges import Indexes, Ranges
from meshd_protocol.results import NO_MEMBER, Body, ResultBatch

_MAX_SEGMENTS = 256
_PLANNED_BYTES = 4 * MIB
_MAX_CURSOR_SPANS = 1000
_MAX_INPUTS = 5000
_MAX_DROPPED = 2000


def undelivered(record: JobRecord, request: ResultsRequest) -> Ranges:
    ready = (record.failed if request.failed else record.settled) - request.cursor - record.discarded
    # A cursor has a span for each gap that it passed over, and has to stay small.
    if (request.in_order or request.cursor.span_count > _MAX_CURSOR_SPANS) and not record.final:
        unsettled = record.unsettled
        return ready & Ranges.span(0, unsettled.first) if unsettled else ready
    return ready


def plan_page(record: JobRecord, request: ResultsRequest, status: JobStatus) -> PagePlan:
    every = ready = undelivered(record, request)
    if record.dropped:
        # Their records are made here, so a page has only so many.
        dropped = Ranges.union(each.items for each in record.dropped) & ready
        if len(dropped) > _MAX_DROPPED:
            ready &= Ranges.span(0, dropped.slice(_MAX_DROPPED, _MAX_DROPPED + 1).first)
    # Of large batches a page holds only a few, and planning the rest for each page would be wasted.
    most = min(_MAX_SEGMENTS, 2 + _PLANNED_BYTES * len(record.segments) // max(1, record.size))
    rows = list(islice(record.segments.find(ready), most))
    planned = ready & Ranges.span(0, rows[-1][1]) if len(rows) == most else ready
    spans: dict[int, list[Ranges]] = {}
    for start, stop, seq in rows:
        spans.setdefault(seq, []).append(Ranges.span(start, stop))
    sources = [PageSource(Ranges.union(parts), seq) for seq, parts in spans.items()]
    crashed = ((retry.items & planned, retry) for retry in record.crashed)
    sources += [PageSource(items, _crash_batch(record, retry)) for items, retry in crashed if items]
    unrun = ((each.items & planned, each.why) for each in record.dropped)
    sources += [
        PageSource(items, _made_up_batch(record, items, why, NO_MEMBER, 0)) for items, why in unrun if items
    ]
    sources.sort(key=lambda source: source.items.first)
    # What can never be delivered counts as delivered, which closes the cursor's gaps.
    possible = Ranges.span(0, record.total) if record.final else record.settled
    skipped = possible - (record.failed if request.failed else record.settled)
    skipped &= Ranges.span(0, planned.first if planned else record.total)
    return PagePlan(
        token=record.admitted.token,
        lineage=record.admitted.lineage,
        array=record.document.array if record.admitted.spec else None,
        indexes=record.document.indexes if record.admitted.spec else Indexes(()),
        sources=sources,
        delivered=request.cursor | skipped | record.discarded,
        final=record.final and planned == every,
        status=status,
    )


def plan_record(record: JobRecord, index: int, status: JobStatus) -> PagePlan:
    """A page of one item."""
    position = position_of(record, index)
    if position not in record.settled:
        why = f"item {index} of job {status.id} has no record"
        raise invalid(why) if record.final else MeshdError(ErrorCode.NOT_FINAL, f"{why} yet")
    if position in record.discarded:
        raise MeshdError(
            ErrorCode.RESULTS_LOST, f"the record of item {index} of job {status.id} was discarded"
        )
    others = Ranges.span(0, record.total) - Ranges.span(position, position + 1)
    return plan_page(record, ResultsRequest(job=status.id, cursor=others), status)


def _crash_batch(record: JobRecord, retry: RetryState) -> ResultBatch:
    members = [each.member for each in retry.tries if each.ending == "lost"]
    error = f"it was running on {len(members)} members as each was lost ({', '.join(members)})"
    return _made_up_batch(record, retry.items, error, members[-1], retry.charged + 1)


def _made_up_batch(record: JobRecord, items: Ranges, error: str, member: str, attempt: int) -> ResultBatch:
    return ResultBatch(
        job=record.admitted.job,
        token=record.admitted.token,
        lease="lost",
        member=member,
        attempt=attempt,
        items=items,
        failed=items,
        seconds=0,
        body=Body(details={offset: {"error": error} for offset in range(len(items))}).packed(),
    )


def plan_inputs(record: JobRecord, request: InputsRequest) -> InputsPlan:
    document, bounds = not_rejected(record).document, record.admitted.chunks
    if document.open:
        raise invalid(f"job {request.job} is open; read its inputs from its records")
    left = Ranges.span(min(request.after, record.total), record.total)
    if request.unsuccessful:
        left -= record.succeeded
    items = left.slice(0, _MAX_INPUTS)
    if items and bounds:
        items &= Ranges.span(0, bounds[bisect_right(bounds, items.first)])
    return InputsPlan(record.admitted, document, items, None if items == left else items.bounds[-1])


def plan_runs(jobs: JobTable, record: JobRecord, index: int | None) -> RunsPlan:
    item = None if index is None else _plan_item(record, index)
    job = jobs.find(record.admitted.job)
    # A gang's other parts still run for a moment after one has settled its item.
    every = job.leases.values() if job else ()
    leases = [lease for lease in every if item is None or item.position in lease.items]
    return RunsPlan(
        admitted=record.admitted,
        document=not_rejected(record).document,
        total=record.total,
        item=item,
        appended=next((each for each in record.chunks if each.start <= item.position < each.stop), None)
        if item
        else None,
        first_seq=record.first_seq,
        last_seq=record.last_seq,
        holders=sorted({lease.member.name for lease in leases if lease.member.record.up}),
        leases=None if job and jobs.adopting(job) else frozenset(lease.id for lease in leases),
        final=record.final or (item is not None and item.position in record.settled and not leases),
    )


def position_of(record: JobRecord, index: int) -> int:
    indexes, total = not_rejected(record).document.indexes, record.total

    def index_at(position: int) -> int:
        return next(indexes.of(Ranges.span(position, position + 1)))

    position = bisect_left(range(total), index, key=index_at)
    if position == total or index_at(position) != index:
        span = f"its indexes lie between {index_at(0)} and {index_at(total - 1)}" if total else "it is empty"
        raise invalid(f"job {record.admitted.job} has no item {index}; {span}")
    return position


def not_rejected(record: JobRecord) -> JobRecord:
    if record.admitted.rejected:
        raise invalid(f"job {record.admitted.job} was rejected, so nothing ran: {record.admitted.rejected}")
    return record


def _plan_item(record: JobRecord, index: int) -> ItemPlan:
    position = position_of(record, index)
    recorded = [Trace(seq) for _, _, seq in record.segments.find(Ranges.span(position, position + 1))]
    others = record.history.of(position)
    traces = sorted([*others, *(each for each in recorded if each not in others)])
    state: ItemState = "unfinished" if record.final else "queued"
    if position in record.settled:
        state = "failed" if position in record.failed else "succeeded"
    return ItemPlan(position, index, state, traces, record.next_attempt(position))
