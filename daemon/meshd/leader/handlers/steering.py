"""Changes the course of a job that has not ended: cancel, hold, release and update."""

from dataclasses import dataclass

from meshd.leader.handlers.jobs import JobHandler
from meshd.leader.handlers.results import position_of
from meshd.leader.state.entities import OpenJob
from meshd.leader.state.leader_state import LeaderState
from meshd_protocol import api, codec
from meshd_protocol.errors import forbidden, invalid, over_limit
from meshd_protocol.job import JobDocument, JobState
from meshd_protocol.journal import Held, Updated
from meshd_protocol.models import validate
from meshd_protocol.ranges import Ranges

SteeringRequest = api.CancelRequest | api.HoldRequest | api.ReleaseRequest | api.UpdateRequest
_MAX_CANCELLED_ITEMS = 10_000


@dataclass(eq=False)
class SteeringHandler:
    _state: LeaderState
    _jobs: JobHandler

    def steer(self, request: SteeringRequest, caller: str | None) -> None:
        """A job that has ended, or is ending, stays as it is."""
        record = self._state.ledger.known_job(request.job)
        job = self._state.jobs.find(record.admitted.job)
        if job is None or record.outcome:
            return
        other = caller if caller not in record.readers else None
        why = f"{other} cancelled it" if other else None
        match request:
            case api.CancelRequest(index=int(index)):
                self._cancel_item(job, index, why or "it was cancelled", caller)
            case api.CancelRequest():
                self._state.journal.log("info", "job cancelled", job=job.id, user=caller)
                self._jobs.stop(job, JobState.CANCELLED, why)
            case api.UpdateRequest():
                self._update(job, request, caller)
            case _:
                self._hold(job, Held(job=job.id, held=isinstance(request, api.HoldRequest), by=other), caller)

    def _cancel_item(self, job: OpenJob, index: int, why: str, caller: str | None) -> None:
        if job.document.service:
            raise invalid(f"job {job.id} is a service, whose replicas start again; cancel the whole of it")
        if len(job.record.dropped) >= _MAX_CANCELLED_ITEMS:
            raise over_limit(f"{_MAX_CANCELLED_ITEMS:,} items of job {job.id} are cancelled; cancel the job")
        if items := Ranges.of([position_of(job.record, index)]) - job.record.settled:
            self._state.journal.log("info", "item cancelled", job=job.id, index=index, user=caller)
            self._jobs.drop(job, items, why)

    def _hold(self, job: OpenJob, change: Held, caller: str | None) -> None:
        state, earlier = self._state, job.record.hold
        if earlier and earlier.by and not state.people.is_admin(caller):
            if change.held:
                return
            raise forbidden(f"{earlier.by} has held job {job.id}, so only an administrator can release it")
        if change != earlier and (change.held or earlier):
            state.journal.record(change)
            state.journal.log("info", "job held" if change.held else "job released", job=job.id, user=caller)
            state.agenda.ask_for_review(job)

    def _update(self, job: OpenJob, request: api.UpdateRequest, caller: str | None) -> None:
        state, changes = self._state, request.model_dump(exclude={"job"}, exclude_unset=True)
        most = state.people.limits(caller).max_priority
        if most is not None and "priority" in changes and (request.priority or 0) > most:
            raise forbidden(f"the highest priority that {caller} may give is {most} (max_priority)")
        fields = codec.unpack(job.record.admitted.spec) | changes
        document = validate(JobDocument, {name: each for name, each in fields.items() if each is not None})
        state.journal.record(Updated(job=job.id, spec=document.packed()))
        state.journal.log("info", "job updated", job=job.id, user=caller, **changes)
        state.jobs.update(job)
        state.agenda.ask_for_dispatch()
