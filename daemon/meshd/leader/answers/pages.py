"""Plans a page of results: which items come next, and which batches hold them."""

from itertools import islice

from meshd.leader.answers.items import position_of
from meshd.leader.answers.plans import PagePlan, Source
from meshd.leader.durable.job_record import JobRecord
from meshd.leader.durable.setbacks import Setback
from meshd_protocol.answers import JobStatus
from meshd_protocol.api import ResultsRequest
from meshd_protocol.errors import ErrorCode, MeshdError, invalid
from meshd_protocol.indexes import Indexes
from meshd_protocol.limits import MIB
from meshd_protocol.ranges import Ranges
from meshd_protocol.results import Body, ResultBatch

_MOST_SEGMENTS = 256
_PLANNED_BYTES = 4 * MIB
_MOST_CURSOR_SPANS = 1000


def undelivered(record: JobRecord, request: ResultsRequest) -> Ranges:
    ready = (record.failed if request.failed else record.settled) - request.cursor
    # A cursor has a span for each gap that it passed over, and has to stay small.
    if (request.in_order or request.cursor.span_count > _MOST_CURSOR_SPANS) and not record.final:
        unsettled = record.unsettled
        return ready & Ranges.span(0, unsettled.first) if unsettled else ready
    return ready


def plan_page(record: JobRecord, request: ResultsRequest, status: JobStatus) -> PagePlan:
    ready = undelivered(record, request)
    # Of large batches a page holds only a few, and planning the rest for each page would be wasted.
    most = min(_MOST_SEGMENTS, 2 + _PLANNED_BYTES * len(record.segments) // max(1, record.size))
    rows = list(islice(record.segments.find(ready), most))
    planned = ready & Ranges.span(0, rows[-1][1]) if len(rows) == most else ready
    spans: dict[int, list[Ranges]] = {}
    for start, stop, seq in rows:
        spans.setdefault(seq, []).append(Ranges.span(start, stop))
    sources = [Source(Ranges.union(parts), seq) for seq, parts in spans.items()]
    sources += [
        Source(items, _crash_batch(record, setback))
        for setback in record.crashed
        if (items := setback.items & planned)
    ]
    sources.sort(key=lambda source: source.items.first)
    # What can never be delivered counts as delivered, which closes the cursor's gaps.
    possible = Ranges.span(0, record.admitted.total) if record.final else record.settled
    skipped = possible - (record.failed if request.failed else record.settled)
    skipped &= Ranges.span(0, planned.first if planned else record.admitted.total)
    return PagePlan(
        token=record.admitted.token,
        lineage=record.admitted.lineage,
        array=record.document.array if record.admitted.spec else None,
        indexes=record.document.indexes if record.admitted.spec else Indexes(()),
        sources=sources,
        delivered=request.cursor | skipped,
        final=record.final and planned == ready,
        status=status,
    )


def plan_record(record: JobRecord, index: int, status: JobStatus) -> PagePlan:
    """A page of one item."""
    position = position_of(record, index)
    if position not in record.settled:
        why = f"item {index} of job {status.id} has no record"
        raise invalid(why) if record.final else MeshdError(ErrorCode.NOT_FINAL, f"{why} yet")
    others = Ranges.span(0, record.admitted.total) - Ranges.span(position, position + 1)
    return plan_page(record, ResultsRequest(job=status.id, cursor=others), status)


def _crash_batch(record: JobRecord, setback: Setback) -> ResultBatch:
    members = [each.member for each in setback.tries if each.ending == "lost"]
    error = f"it was running on {len(members)} members as each was lost ({', '.join(members)})"
    return ResultBatch(
        job=record.admitted.job,
        token=record.admitted.token,
        lease="lost",
        member=members[-1],
        attempt=setback.charged + 1,
        items=setback.items,
        failed=setback.items,
        seconds=0,
        body=Body(details={offset: {"error": error} for offset in range(len(setback.items))}).packed(),
    )
