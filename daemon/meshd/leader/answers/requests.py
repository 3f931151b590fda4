"""Answers the API. A request that waits is parked until its job changes or its time is up."""

import contextlib

from meshd.leader.answers import listings
from meshd.leader.answers.items import plan_runs
from meshd.leader.answers.pages import plan_page, plan_record, undelivered
from meshd.leader.answers.status import status_fields, status_of, why_waiting
from meshd.leader.books import Member
from meshd.leader.durable.job_record import JobRecord
from meshd.leader.durable.ledger import Ledger
from meshd.leader.events import Answer, Asked, Receipt, Reply
from meshd.leader.jobs import attendance, lifecycle, models, retrying, services
from meshd.leader.leasing import leases, pick_feed
from meshd.leader.members import selection
from meshd.leader.term import Term
from meshd.leader.timers import Alarm
from meshd.scheduling.picks import pick
from meshd_protocol import api
from meshd_protocol.answers import Endpoint, Endpoints, Explanation, Forgot, JobCode
from meshd_protocol.errors import ErrorCode, MeshdError, invalid
from meshd_protocol.job import JobState
from meshd_protocol.journal import Cordoned


class Requests:
    def __init__(self, term: Term) -> None:
        self._term = term
        self._parked: dict[int, dict[int, api.JobRequest]] = {}
        self._job_of: dict[int, int] = {}
        self._due: dict[int, api.Request] = {}

    def ask(self, asked: Asked) -> None:
        term, request = self._term, asked.request
        try:
            # A fault in here may have left the state half changed, so it alone may end the term.
            self._act(request)
        except MeshdError as error:
            self._reply(asked.ticket, error)
            return
        if isinstance(request, api.JobRequest) and (wait := self._wait_or_none(request)):
            # Under its own id, since an alias can be dropped meanwhile.
            job_id = self._job_of[asked.ticket] = self._record(request.job).admitted.job
            self._parked.setdefault(job_id, {})[asked.ticket] = request.model_copy(update={"job": job_id})
            term.timers.set(term.now + min(wait, api.LONGEST_WAIT), Alarm.WAITER, asked.ticket)
        else:
            self._due[asked.ticket] = request

    def job_changed(self, job_id: int) -> None:
        for ticket, request in list(self._parked.get(job_id, {}).items()):
            if not self._wait_or_none(request):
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
                answer = self._answer(request)
                self._reply(ticket, answer, sure=self._holds_under_any_leader(request))
            except MeshdError as error:
                self._reply(ticket, error)
            except Exception as error:
                self._term.log("error", "a request failed", request=type(request).__name__, why=repr(error))
                self._reply(
                    ticket,
                    MeshdError(ErrorCode.INTERNAL, f"the leader failed on this request: {error!r:.200}"),
                )

    def _wait_or_none(self, request: api.JobRequest) -> float:
        """A request that cannot be judged is answered at once, and meets its error there."""
        with contextlib.suppress(Exception):
            return self._wait_of(request)
        return 0

    def _reply(self, ticket: int, answer: Answer, *, sure: bool = False) -> None:
        if not sure:
            # A deposed leader folds results that the job's real final record may leave out.
            self._term.writer.confirm()
        self._term.emit(Reply(ticket, answer))

    def _holds_under_any_leader(self, request: api.Request) -> bool:
        """The stream has given a new job its id, and a final record fixes a job's results."""
        if isinstance(request, api.ResultsRequest | api.WaitRequest):
            return self._record(request.job).final
        return isinstance(request, Receipt | api.AttendRequest)

    def _wait_of(self, request: api.JobRequest) -> float:
        """How long the request would wait for its job as it is now."""
        if not isinstance(request, api.WaitRequest | api.ResultsRequest | api.EndpointsRequest):
            return 0
        record = self._record(request.job)
        if isinstance(request, api.WaitRequest):
            return 0 if record.final else request.timeout
        if isinstance(request, api.EndpointsRequest):
            placed = self._placed(record)
            return 0 if record.final or (placed and all(each.ready for each in placed)) else request.wait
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
            (lifecycle.empty if request.keep_status else lifecycle.forget)(term, record)
        elif isinstance(request, api.AttendRequest):
            attendance.hear(term, request.jobs)
        elif isinstance(request, api.MemberRequest):
            self._cordon(self._member(request.member), request)

    def _answer(self, request: api.Request) -> Answer:
        term = self._term
        match request:
            case api.ForgetRequest():
                return Forgot(job=request.job).model_dump()
            case api.JobRequest():
                return self._about(self._record(request.job), request)
            case api.MemberRequest():
                return listings.described(self._member(request.member)).model_dump()
            case api.AttendRequest():
                return attendance.answer(term, request.jobs).model_dump()
            case api.MembersRequest():
                return listings.members(term, request).model_dump()
            case api.JobsRequest():
                return listings.jobs(term, request).model_dump()
            case api.EventsRequest():
                return listings.events(term).model_dump()
        raise invalid("this leader does not know that request")

    def _about(self, record: JobRecord, request: api.JobRequest) -> Answer:
        term = self._term
        match request:
            case (
                api.ResultsRequest()
                | api.RecordRequest()
                | api.LogsRequest()
                | api.StatusRequest(index=int())
            ) if record.emptied:
                why = f"the results of job {request.job} were deleted, as a map's are once it has been read"
                raise MeshdError(ErrorCode.RESULTS_LOST, why)
            case api.ResultsRequest():
                return plan_page(record, request, status_of(term, record))
            case api.RecordRequest():
                return plan_record(record, request.index, status_of(term, record))
            case api.LogsRequest() | api.StatusRequest(index=int()):
                return plan_runs(term, record, request.index)
            case api.ExplainRequest():
                return self._explain(record).model_dump()
            case api.CodeRequest():
                retrying.check_retriable(record)
                job = record.document
                return JobCode(
                    cwd=job.cwd, in_scratch=bool(job.send or job.collect), code=job.code
                ).model_dump()
            case api.EndpointsRequest():
                return self._endpoints(record).model_dump()
        return status_fields(term, record)

    def _explain(self, record: JobRecord) -> Explanation:
        term = self._term
        status = status_of(term, record)
        picks, reason, candidates = [], status.reason, []
        if job := term.jobs.get(status.id):
            picks, reason = pick_feed.picks_of(term, job), why_waiting(term, job) or status.reason
            candidates = models.candidates_of(term, job) if job.document.model else []
        elif record.admitted.spec:
            picks = pick(record.document, (each.view for each in term.members.values()))[
                : pick_feed.MOST_PICKS
            ]
        return Explanation(
            job=status.id, state=status.state, reason=reason, picks=picks, candidates=candidates
        )

    def _endpoints(self, record: JobRecord) -> Endpoints:
        status, placed = status_of(self._term, record), self._placed(record)
        return Endpoints(
            job=status.id,
            state=status.state,
            reason=status.reason,
            replicas=status.total,
            urls=[each.url for each in placed if each.ready],
            endpoints=placed,
        )

    def _placed(self, record: JobRecord) -> list[Endpoint]:
        if record.admitted.spec and not record.document.service:
            raise invalid(f"job {record.admitted.job} is no service: it has neither replicas nor a model")
        job = self._term.jobs.get(record.admitted.job)
        return services.endpoints(self._term, job) if job else []

    def _cordon(self, member: Member, request: api.MemberRequest) -> None:
        term = self._term
        cordoned = not isinstance(request, api.UncordonRequest)
        evict_at = member.record.evict_at if cordoned else None
        if isinstance(request, api.DrainRequest):
            evict_at = None if request.timeout is None else term.clock + request.timeout
        term.record(Cordoned(member=member.name, cordoned=cordoned, evict_at=evict_at))
        term.log("info", "member cordoned" if cordoned else "member uncordoned", member=member.name)
        selection.refresh(term, member)
        if isinstance(request, api.DrainRequest):
            services.evict(term, member)
        evict_when_due(term, member)

    def _record(self, job_id: int) -> JobRecord:
        return record_of(self._term.ledger, job_id)

    def _member(self, name: str) -> Member:
        if member := self._term.members.get(name):
            return member
        raise MeshdError(ErrorCode.UNKNOWN_MEMBER, f"the fleet has no member named {name!r}")


def record_of(ledger: Ledger, job_id: int) -> JobRecord:
    if record := ledger.job(job_id):
        return record
    gone = 0 < job_id <= ledger.submissions_seq
    raise MeshdError(ErrorCode.UNKNOWN_JOB, f"there is no job {job_id}{': it was forgotten' * gone}")


def evict_when_due(term: Term, member: Member) -> None:
    if member.record.evict_at is not None:
        due = member.record.evict_at - term.clock_offset
        if due > term.now:
            term.timers.set(due, Alarm.EVICT, 0, member.name)
        else:
            for lease in member.leases.values():
                leases.revoke(term, lease)
