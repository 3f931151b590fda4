"""Answers the API. A request that waits is parked until its job changes or its time is up."""

import contextlib
from dataclasses import dataclass
from functools import partial
from typing import Any

from meshd.leader.events import Answer, Asked, BeginUpload, ObjectsPlan, Reply, Submit
from meshd.leader.handlers import history, membership, pipelines
from meshd.leader.handlers.access import check_caller, check_request
from meshd.leader.handlers.admission import Admission
from meshd.leader.handlers.appends import AppendHandler
from meshd.leader.handlers.backups import BackupHolds
from meshd.leader.handlers.jobs import JobHandler
from meshd.leader.handlers.listing import Lister
from meshd.leader.handlers.members import MemberHandler
from meshd.leader.handlers.objects import ObjectLifetime, Retention
from meshd.leader.handlers.people import PeopleHandler
from meshd.leader.handlers.procedures import Procedure, Procedures, catch_up_with_submissions
from meshd.leader.handlers.results import (
    not_rejected,
    plan_inputs,
    plan_page,
    plan_record,
    plan_runs,
    undelivered,
)
from meshd.leader.handlers.services import ServiceDirectory
from meshd.leader.handlers.sizing import ModelSizer
from meshd.leader.handlers.status import StatusReader, describe
from meshd.leader.handlers.steering import SteeringHandler
from meshd.leader.log.job_record import JobRecord
from meshd.leader.state.agenda import Timer
from meshd.leader.state.leader_state import LeaderState
from meshd_protocol import api
from meshd_protocol.answers import Forgot
from meshd_protocol.errors import ErrorCode, MeshdError, invalid


@dataclass(eq=False)
class RequestHandler:
    _state: LeaderState
    _procedures: Procedures
    _jobs: JobHandler
    _members: MemberHandler
    _admission: Admission
    _objects: ObjectLifetime
    _retention: Retention
    _sizer: ModelSizer
    _reader: StatusReader
    _people: PeopleHandler
    _appends: AppendHandler
    _services: ServiceDirectory
    _membership: membership.MembershipHandler
    _backups: BackupHolds

    def __post_init__(self) -> None:
        # By job and ticket.
        self._parked: dict[int, dict[int, api.JobRequest]] = {}
        self._steering = SteeringHandler(self._state, self._jobs)
        self._listing = Lister(self._state, self._reader)
        self._due: dict[int, api.Request] = {}
        # By ticket, the caller of each request that is parked or due.
        self._callers: dict[int, str | None] = {}

    def on_request(self, asked: Asked) -> None:
        if (
            isinstance(asked.request, api.JobRequest)
            and asked.request.job > self._state.ledger.submissions_seq
        ):
            self._procedures.start(self._route_after_catching_up(asked))
        else:
            self._route(asked)

    def _route(self, asked: Asked) -> None:
        ticket, request, caller = asked.ticket, asked.request, asked.caller
        if isinstance(request, api.JoinRequest):
            # Its caller is no person.
            self._answer_in_steps(ticket, self._membership.join(request, caller))
            return
        try:
            check_caller(self._state, caller)
            if isinstance(request, api.Request):
                check_request(self._state, caller, request)
        except MeshdError as error:
            self._reply(ticket, error)
        else:
            self._carry_out(asked)

    def _carry_out(self, asked: Asked) -> None:
        ticket, request, caller = asked.ticket, asked.request, asked.caller
        match request:
            case Submit():
                self._answer_in_steps(ticket, self._admission.submit(request.data, asked.message_id, caller))
            case api.RetryRequest():
                self._answer_in_steps(ticket, self._admission.retry(request, asked.message_id, caller))
            case api.AppendRequest():
                self._answer_in_steps(ticket, self._appends.append(request, asked.message_id))
            case BeginUpload():
                self._answer_in_steps(ticket, self._objects.begin_upload(request, caller), gated=False)
            case api.SizeModelRequest():
                self._answer_in_steps(ticket, self._sizer.size(request, caller), gated=False)
            case api.StoreRequest():
                # At once: it is what `doctor` asks when the store is in trouble.
                self._state.journal.emit_now(Reply(ticket, {"job_bytes": self._state.job_quota}))
            case api.AddUserRequest():
                self._answer_in_steps(ticket, self._people.add(request, caller))
            case api.LoginRequest():
                self._answer_in_steps(ticket, self._people.log_in(request))
            case api.RemoveUserRequest():
                self._answer_in_steps(ticket, self._people.remove(request, caller))
            case api.BackupRequest():
                self._answer_in_steps(ticket, self._backups.hold(request))
            case _ if isinstance(request, membership.Request):
                self._answer_in_steps(ticket, self._membership.answer(request, caller))
            case _:
                self._take(ticket, request, caller)

    def on_job_changed(self, job_id: int) -> None:
        for ticket, request in list(self._parked.get(job_id, {}).items()):
            if not self._wait_or_zero(request):
                self._unpark(job_id, ticket)

    def answer_due(self) -> None:
        """Call it once the event's consequences are complete, so that a reply shows them."""
        due, self._due = self._due, {}
        for ticket, request in due.items():
            try:
                # Again, since the caller may have been removed while the request waited.
                check_caller(self._state, caller := self._callers.pop(ticket))
                self._reply(ticket, self._answer(request, caller), sure=self._holds_under_any_leader(request))
            except Exception as error:
                self._reply(ticket, self._as_answer(error))

    def _answer_in_steps(self, ticket: int, steps: Procedure[dict[str, Any]], *, gated: bool = True) -> None:
        """Replies with what a procedure returns. A `gated` reply waits for the records before it."""
        send = self._state.journal.emit if gated else self._state.journal.emit_now

        def run() -> Procedure[None]:
            try:
                answer: Answer = yield from steps
            except Exception as error:
                answer = self._as_answer(error)
            send(Reply(ticket, answer))

        self._procedures.start(run())

    def _as_answer(self, error: Exception) -> MeshdError:
        """Makes a fault in answering one request that request's error. Answering changes no table."""
        if isinstance(error, MeshdError):
            return error
        self._state.journal.log("error", "a request failed", why=repr(error))
        return MeshdError(ErrorCode.INTERNAL, f"the leader failed on this request: {error!r:.200}")

    def _route_after_catching_up(self, asked: Asked) -> Procedure[None]:
        """The stream can acknowledge a job to its submitter before this leader has read it."""
        try:
            yield from catch_up_with_submissions(self._state)
        except MeshdError as error:
            self._reply(asked.ticket, error, sure=True)
        else:
            self._route(asked)

    def _take(self, ticket: int, request: api.Request, caller: str | None) -> None:
        """Acts on a request, and then parks it or leaves it for `answer_due`."""
        state = self._state
        try:
            # Any other fault in here may have left the state half changed, so it ends the term.
            self._act(request, caller)
        except MeshdError as error:
            self._reply(ticket, error)
            return
        self._callers[ticket] = caller
        if isinstance(request, api.JobRequest) and (wait := self._wait_or_zero(request)):
            # Under its own id, since an alias can be dropped meanwhile.
            job_id = state.ledger.known_job(request.job).admitted.job
            self._parked.setdefault(job_id, {})[ticket] = request.model_copy(update={"job": job_id})
            due = state.now + min(wait, api.LONGEST_WAIT)
            state.timers.set(due, partial(self._unpark, job_id, ticket), Timer.LONG_POLL, ticket)
        else:
            self._due[ticket] = request

    def _unpark(self, job_id: int, ticket: int) -> None:
        self._due[ticket] = self._parked[job_id].pop(ticket)
        if not self._parked[job_id]:
            del self._parked[job_id]
        self._state.timers.cancel(Timer.LONG_POLL, ticket)

    def _reply(self, ticket: int, answer: Answer, *, sure: bool = False) -> None:
        if not sure:
            # A deposed leader folds results that the job's real final record may leave out.
            self._state.journal.writer.confirm()
        self._state.journal.emit(Reply(ticket, answer))

    def _holds_under_any_leader(self, request: api.Request) -> bool:
        """Whether the answer needs no proof that this leader still leads, as with an ended job's results."""
        if isinstance(request, api.ResultsRequest | api.WaitRequest):
            return self._state.ledger.known_job(request.job).final
        return isinstance(
            request,
            api.AttendRequest
            | api.CheckpointsRequest
            | api.FilesRequest
            | api.TerminalRequest
            | api.ServicesRequest,
        )

    def _wait_or_zero(self, request: api.JobRequest) -> float:
        """Like `_wait_of`. A request that cannot be judged is answered at once, and meets its error there."""
        with contextlib.suppress(Exception):
            return self._wait_of(request)
        return 0

    def _wait_of(self, request: api.JobRequest) -> float:
        """How long the request would wait for its job as it is now."""
        if not isinstance(request, api.WaitRequest | api.ResultsRequest | api.EndpointsRequest):
            return 0
        record = self._state.ledger.known_job(request.job)
        if isinstance(request, api.WaitRequest):
            return 0 if record.final else request.timeout
        if isinstance(request, api.EndpointsRequest):
            placed = self._services.placed_replicas(record)
            return 0 if record.final or (placed and all(each.ready for each in placed)) else request.wait
        return 0 if record.final or undelivered(record, request) else request.wait

    def _act(self, request: api.Request, caller: str | None) -> None:
        """Makes the change that a request asks for, if any."""
        state = self._state
        match request:
            case api.CancelRequest() | api.HoldRequest() | api.ReleaseRequest() | api.UpdateRequest():
                self._steering.steer(request, caller)
            case api.ForgetRequest():
                self._retention.check_unneeded(record := state.ledger.known_job(request.job))
                if request.keep_status:
                    self._retention.empty(record)
                else:
                    state.journal.log("info", "job forgotten", job=record.admitted.job, user=caller)
                    self._retention.forget(record)
            case api.CloseRequest():
                self._appends.close(request)
            case api.ResultsRequest() if request.discard:
                self._appends.discard(request.job, request.discard)
            case api.EndpointsRequest(wake=True):
                self._services.wake([request.job], caller)
            case api.ServicesRequest():
                self._services.wake(request.wake, caller)
            case api.SetUserRequest():
                self._people.change(request, caller)
            case api.AttendRequest():
                self._jobs.on_client(request.jobs)
            case api.MemberRequest():
                if request.member not in state.members:
                    why = f"the fleet has no member named {request.member!r}"
                    raise MeshdError(ErrorCode.UNKNOWN_MEMBER, why)
                self._members.cordon(state.members[request.member], request, caller)

    def _answer(self, request: api.Request, caller: str | None) -> Answer:
        match request:
            case api.ForgetRequest():
                return Forgot(job=request.job).model_dump()
            case api.JobRequest():
                return self._answer_about(self._state.ledger.known_job(request.job), request, caller)
            case api.MemberRequest():
                return describe(self._state.members[request.member]).model_dump()
            case _:
                return self._answer_about_fleet(request, caller)

    def _answer_about_fleet(self, request: api.Request, caller: str | None) -> Answer:
        match request:
            case api.AttendRequest():
                return self._jobs.attended(request.jobs).model_dump()
            case api.FindRequest():
                return self._reader.find(request, caller)
            case api.MembersRequest():
                return self._listing.members(request, caller)
            case api.JobsRequest():
                return self._listing.jobs(request, caller)
            case api.UsageRequest():
                return history.usage(self._state, request).model_dump()
            case api.ServicesRequest():
                return self._services.page(request, caller).model_dump()
            case api.EventsRequest():
                return self._reader.events(caller).model_dump()
            case api.WhoamiRequest():
                return self._state.people.view(caller).model_dump()
            case api.SetUserRequest():
                return self._state.people.view(request.user).model_dump()
            case api.UsersRequest():
                return self._people.listed().model_dump()
        raise invalid("this leader does not know that request")

    def _answer_about(self, record: JobRecord, request: api.JobRequest, caller: str | None) -> Answer:
        match request:
            case (
                api.ResultsRequest()
                | api.RecordRequest()
                | api.LogsRequest()
                | api.FilesRequest()
                | api.InputsRequest()
                | api.ItemsRequest()
                | api.StatusRequest(index=int())
            ) if record.emptied:
                why = f"the results of job {request.job} were deleted, as a map's are once it has been read"
                raise MeshdError(ErrorCode.RESULTS_LOST, why)
            case api.ExplainRequest():
                return self._reader.explain(record).model_dump()
            case api.TimelineRequest():
                return history.timeline(self._state, record).model_dump()
            case api.CodeRequest():
                return pipelines.code_of(self._state.ledger, record, caller).model_dump()
            case api.EndpointsRequest():
                return self._services.describe(record, caller).model_dump()
        return self._plan(record, request) or self._reader.status_for(caller, record)

    def _plan(self, record: JobRecord, request: api.JobRequest) -> Answer | None:
        """Plans an answer that needs the store."""
        match request:
            case api.ResultsRequest():
                return plan_page(record, request, self._reader.status(record))
            case api.RecordRequest():
                return plan_record(record, request.index, self._reader.status(record))
            case api.LogsRequest() | api.StatusRequest(index=int()):
                return plan_runs(self._state.jobs, record, request.index)
            case api.FilesRequest():
                page = api.ResultsRequest(job=request.job, cursor=request.cursor)
                return plan_page(record, page, self._reader.status(record))
            case api.InputsRequest():
                return plan_inputs(record, request)
            case api.ItemsRequest():
                return history.plan_items(self._state, not_rejected(record), request)
            case api.TerminalRequest():
                return plan_runs(self._state.jobs, record, None)
            case api.DownloadRequest() | api.CheckpointsRequest():
                return ObjectsPlan(record.tokens)
        return None
