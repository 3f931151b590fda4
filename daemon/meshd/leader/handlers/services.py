"""Tells callers where a service's replicas are, and how to call them."""

from dataclasses import dataclass
from heapq import nsmallest

from meshd.leader.handlers.status import StatusReader
from meshd.leader.log.job_record import JobRecord
from meshd.leader.state.leader_state import LeaderState
from meshd.leader.workloads.registry import Workloads
from meshd_protocol import answers, services
from meshd_protocol.api import ServicesRequest
from meshd_protocol.errors import invalid
from meshd_protocol.limits import PAGE_ROWS


@dataclass(eq=False)
class ServiceDirectory:
    _state: LeaderState
    _workloads: Workloads
    _reader: StatusReader

    def wake(self, job_ids: list[int], caller: str | None) -> None:
        state = self._state
        for job_id in job_ids:
            job = state.jobs.services.get(state.ledger.aliases.get(job_id, job_id))
            if job and state.people.may_call(caller, job.record):
                self._workloads[job].on_called()

    def page(self, request: ServicesRequest, caller: str | None) -> answers.ServicePage:
        jobs = (
            job
            for job in self._state.jobs.services.values()
            if job.id > request.after and not job.record.outcome
        )
        allowed = (job for job in jobs if self._state.people.may_call(caller, job.record))
        found = nsmallest(PAGE_ROWS + 1, allowed, key=lambda job: job.id)
        rows = [self.describe(job.record, caller) for job in found[:PAGE_ROWS]]
        return answers.ServicePage(services=rows, more=len(found) > PAGE_ROWS)

    def describe(self, record: JobRecord, caller: str | None) -> answers.Endpoints:
        status, placed = self._reader.status_for(caller, record), self.placed_replicas(record)
        known = answers.Endpoints(
            job=status["id"],
            state=status["state"],
            reason=status["reason"],
            replicas=status["total"],
            urls=[each.url for each in placed if each.ready],
            endpoints=placed,
            user=record.user,
            own=caller is None or caller in record.readers,
            idle=record.idle,
        )
        if record.final:
            return known
        job = record.document
        fields = {"name": job.name, "shared": job.shared, "ticket": services.tunnel_ticket(record.secret)}
        if job.model:
            key = services.engine_key(job, record.secret)
            fields |= {"path": job.model.path, "model": services.served_name(job), "key": key}
        return known.model_copy(update=fields)

    def placed_replicas(self, record: JobRecord) -> list[answers.Endpoint]:
        if record.admitted.spec and not record.document.service:
            raise invalid(f"job {record.admitted.job} is no service: it has neither replicas nor a model")
        job = self._state.jobs.find(record.admitted.job)
        return self._workloads[job].endpoints() if job else []
