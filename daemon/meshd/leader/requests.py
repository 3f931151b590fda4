"""Answers the API. A request that waits is parked until its job changes or its time is up."""

from heapq import nsmallest
from typing import Any

from meshd.leader import leases, lifecycle, selection
from meshd.leader.events import Answer, Asked, Reply
from meshd.leader.job_record import JobRecord
from meshd.leader.pages import plan_page, undelivered
from meshd.leader.status import status_of, why_waiting
from meshd.leader.term import Member, Term
from meshd.leader.timers import Alarm
from meshd.scheduling.picks import pick
from meshd.scheduling.score import natural
from meshd_protocol import api
from meshd_protocol.errors import ErrorCode, MeshdError, invalid
from meshd_protocol.job import JobState
from meshd_protocol.journal import Cordoned

_PAGE_ROWS = 200


class Requests:
    def __init__(self, term: Term) -> None:
        self._term = term
        self._parked: dict[int, dict[int, api.JobRequest]] = {}
        self._job_of: dict[int, int] = {}
        self._due: dict[int, api.Request] = {}

    def ask(self, asked: Asked) -> None:
        term, request = self._term, asked.request
        try:
            self._act(request)
            if isinstance(request, api.JobRequest) and (wait := self._wait_of(request)):
                job_id = self._job_of[asked.ticket] = self._record(request.job).admitted.job
                self._parked.setdefault(job_id, {})[asked.ticket] = request
                term.timers.set(term.now + min(wait, api.LONGEST_WAIT), Alarm.WAITER, asked.ticket)
            else:
                self._due[asked.ticket] = request
        except MeshdError as error:
            self._reply(asked.ticket, error)

    def job_changed(self, job_id: int) -> None:
        for ticket, request in list(self._parked.get(job_id, {}).items()):
            if self._term.ledger.job(job_id) is None or not self._wait_of(request):
                self.unpark(ticket)

    def unpark(self, ticket: int) -> None:
        job_id = self._job_of.pop(ticket)
        self._due[ticket] = self._parked[job_id].pop(ticket)
        if not self._parked[job_id]:
            del self._parked[job_id]
        self._term.timers.cancel(Alarm.WAITER, ticket)

    def answer(self) -> None:
        """Call it once the event's consequences are complete, so that a reply shows them."""
        due, self._due = self._due, {}
        for ticket, request in due.items():
            try:
                self._reply(ticket, self._answer(request))
            except MeshdError as error:
                self._reply(ticket, error)

    def _reply(self, ticket: int, answer: Answer) -> None:
        # A deposed leader folds results that the job's real final record may leave out.
        self._term.writer.confirm()
        self._term.emit(Reply(ticket, answer))

    def _wait_of(self, request: api.JobRequest) -> float:
        """How long the request would wait for its job as it is now."""
        if not isinstance(request, api.WaitRequest | api.ResultsRequest):
            return 0
        record = self._record(request.job)
        if isinstance(request, api.WaitRequest):
            return 0 if record.final else request.timeout
        return 0 if record.final or undelivered(record, request) else request.wait

    def _act(self, request: api.Request) -> None:
        term = self._term
        if isinstance(request, api.CancelRequest):
            if job := term.jobs.get(self._record(request.job).admitted.job):
                lifecycle.stop(term, job, JobState.CANCELLED)
        elif isinstance(request, api.ForgetRequest):
            record = self._record(request.job)
            if not record.final:
                raise MeshdError(ErrorCode.NOT_FINAL, f"job {request.job} has not ended; cancel it first")
            lifecycle.forget(term, record)
        elif isinstance(request, api.MemberRequest):
            self._cordon(self._member(request.member), request)

    def _answer(self, request: api.Request) -> Answer:
        term = self._term
        match request:
            case api.ForgetRequest():
                return {"job": request.job}
            case api.ResultsRequest():
                record = self._record(request.job)
                return plan_page(record, request, status_of(term, record))
            case api.ExplainRequest():
                return self._explain(self._record(request.job))
            case api.JobRequest():
                return status_of(term, self._record(request.job)).model_dump()
            case api.MemberRequest():
                return _described(self._member(request.member))
            case api.MembersRequest():
                later = (name for name in term.members if natural(name) > natural(request.after))
                names = nsmallest(_PAGE_ROWS + 1, later, key=natural)
                rows = [_described(term.members[name]) for name in names[:_PAGE_ROWS]]
                return {"members": rows, "more": len(names) > _PAGE_ROWS}
            case api.JobsRequest():
                every = term.ledger.ids
                ids = nsmallest(_PAGE_ROWS + 1, (each for each in every if each > request.after))
                rows = [status_of(term, self._record(each)).model_dump() for each in ids[:_PAGE_ROWS]]
                return {"jobs": rows, "more": len(ids) > _PAGE_ROWS}
        raise invalid("this leader does not know that request")

    def _explain(self, record: JobRecord) -> dict[str, Any]:
        term = self._term
        status = status_of(term, record)
        if job := term.jobs.get(status.id):
            picks, reason = selection.picks_of(term, job), why_waiting(term, job) or status.reason
        else:
            views = (member.view for member in term.members.values())
            picks = pick(record.document, views)[: selection.MOST_PICKS] if record.admitted.spec else []
            reason = status.reason
        rows = [each.model_dump() for each in picks]
        return {"job": status.id, "state": status.state, "reason": reason, "picks": rows}

    def _cordon(self, member: Member, request: api.MemberRequest) -> None:
        term = self._term
        cordoned = not isinstance(request, api.UncordonRequest)
        evict_at = member.record.evict_at if cordoned else None
        if isinstance(request, api.DrainRequest):
            evict_at = None if request.timeout is None else term.clock + request.timeout
        term.record(Cordoned(member=member.name, cordoned=cordoned, evict_at=evict_at))
        term.log("info", "member cordoned" if cordoned else "member uncordoned", member=member.name)
        selection.refresh(term, member)
        evict_when_due(term, member)

    def _record(self, job_id: int) -> JobRecord:
        if record := self._term.ledger.job(job_id):
            return record
        gone = 0 < job_id <= self._term.ledger.submissions_seq
        raise MeshdError(ErrorCode.UNKNOWN_JOB, f"there is no job {job_id}{': it was forgotten' * gone}")

    def _member(self, name: str) -> Member:
        if member := self._term.members.get(name):
            return member
        raise MeshdError(ErrorCode.UNKNOWN_MEMBER, f"the fleet has no member named {name!r}")


def evict_when_due(term: Term, member: Member) -> None:
    if member.record.evict_at is not None:
        due = member.record.evict_at - term.clock_offset
        if due > term.now:
            term.timers.set(due, Alarm.EVICT, 0, member.name)
        else:
            for lease in member.leases.values():
                leases.revoke(term, lease)


def _described(member: Member) -> dict[str, Any]:
    known = member.reconciled is not None or not member.record.up
    return member.view.model_dump() | {"slots": len(member.slots) + len(member.strays) if known else None}
