"""The answers that describe the whole fleet."""

from bisect import bisect_right
from heapq import nsmallest
from itertools import chain, islice

from meshd.leader.answers.status import status_of
from meshd.leader.books import Member
from meshd.leader.members import views
from meshd.leader.term import Term
from meshd.scheduling.score import natural
from meshd_protocol.answers import FleetEvent, FleetEvents, JobPage, MemberPage
from meshd_protocol.api import JobsRequest, MembersRequest
from meshd_protocol.fleet import MemberView
from meshd_protocol.limits import PAGE_ROWS

_LONGEST_FIELD = 200


def jobs(term: Term, request: JobsRequest) -> JobPage:
    ledger = term.ledger
    if rows := request.current:
        ids = list(
            islice(
                chain(
                    (job.id for job in term.jobs.values() if job.leases),
                    (job.id for job in term.jobs.values() if not job.leases),
                    reversed(ledger.finished.entries),
                ),
                rows + 1,
            )
        )
    else:
        rows, start = PAGE_ROWS, bisect_right(ledger.ids, request.after)
        ids = ledger.ids[start : start + rows + 1]
    return JobPage(
        jobs=[status_of(term, record) for each in ids[:rows] if (record := ledger.job(each))],
        more=len(ids) > rows,
        open=len(ledger.open),
        finished=len(ledger.ids) - len(ledger.open),
    )


def members(term: Term, request: MembersRequest) -> MemberPage:
    after = natural(request.after)
    names = nsmallest(PAGE_ROWS + 1, (name for name in term.members if natural(name) > after), key=natural)
    rows = [described(term.members[name]) for name in names[:PAGE_ROWS]]
    return MemberPage(members=rows, more=len(names) > PAGE_ROWS)


def described(member: Member) -> MemberView:
    known = member.reconciled is not None or not member.record.up
    slots = len(member.slots) + len(member.strays) if known else None
    return views.claimed(member).model_copy(update={"slots": slots})


def events(term: Term) -> FleetEvents:
    return FleetEvents(
        events=[
            FleetEvent(
                age=term.now - at,
                level=log.level,
                event=log.event,
                fields={
                    name: value[:_LONGEST_FIELD] if isinstance(value, str) else value
                    for name, value in log.fields.items()
                    if value is not None
                },
            )
            for at, log in term.recent
        ]
    )
