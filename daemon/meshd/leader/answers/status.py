"""A job's state in the words of the API."""

from typing import Any, get_args

from meshd.leader.books import Job
from meshd.leader.durable.job_record import JobRecord
from meshd.leader.jobs import attendance, dependencies, lifecycle, models, services
from meshd.leader.term import Term
from meshd.scheduling.claims import others_hold
from meshd_protocol.answers import JobStatus
from meshd_protocol.job import JobState
from meshd_protocol.messages import Doing, Transfer
from meshd_protocol.ranges import Ranges

_STORE_FULL = (
    "the objects stream is full, so members hold its files, outputs or checkpoints; forget some jobs"
)


def status_of(term: Term, record: JobRecord) -> JobStatus:
    return JobStatus(**status_fields(term, record))


def status_fields(term: Term, record: JobRecord) -> dict[str, Any]:
    """A `JobStatus` as it is sent, without the cost of a model."""
    admitted = record.admitted
    job = term.jobs.get(admitted.job)
    document = record.document if admitted.spec else None
    unsettled = admitted.total - len(record.settled)
    # A slot runs one item at a time; the rest of its leases are queued like any other items.
    running = min(job.running, unsettled) if job else 0
    transfers = _transfers(term, admitted.job) if job and term.transferring else []
    held = _STORE_FULL if any(each.waits_for_room for each in transfers) else None
    return {
        "id": admitted.job,
        "state": state_of(record, job),
        "reason": record.reason or held or (_obstacle(term, job) if job else None),
        "name": document.name if document else None,
        "user": document.user if document else None,
        "program": document.label if document else None,
        "priority": document.priority if document else 0,
        "submitted_at": admitted.submitted_at,
        "total": admitted.total,
        "succeeded": len(record.settled) - len(record.failed),
        "failed": len(record.failed),
        "running": running,
        "queued": 0 if record.outcome else unsettled - running,
        "by_member": record.credits,
        "retry_of": admitted.retry_of,
        "inherited": sum(record.inherited.values()),
        "transfers": [each.model_dump() for each in transfers],
        "warning": _unsaved(record, *record.unsaved) if record.unsaved else None,
        "service": bool(document and document.service),
        "seconds": (term.clock if record.ended_clock is None else record.ended_clock) - record.admitted_clock,
    }


def why_waiting(term: Term, job: Job) -> str | None:
    """Unlike a status's reason, this includes the ordinary wait for a turn."""
    if job.record.outcome or not job.queue:
        return None
    if obstacle := _obstacle(term, job):
        return obstacle
    if term.adopting(job):
        return "a new leader is waiting for the members to report their leases"
    if job.at_cap:
        return f"max_parallel allows {job.document.max_parallel} at a time"
    if job.wait and (names := [member.name for member in job.wait.reserved]):
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        return f"it has reserved {', '.join(names[:3])}{more}, and starts there when enough is free"
    if job.document.gang_size > 1:
        return f"it needs room on {job.document.gang_size} members at once"
    if not job.document.service and not job.queue - Ranges.union(
        setback.items for setback in job.record.setbacks
    ):
        return "its retries wait for a member that has not failed them"
    devices = (device for name in job.eligible for device in term.members[name].view.devices)
    if job.document.needs.vram and any(map(others_hold, devices)):
        return "every eligible member is full, counting the device memory that other people hold"
    return "every eligible member is full"


def state_of(record: JobRecord, job: Job | None) -> JobState:
    if job is None:
        return record.outcome or JobState.FAILED
    if record.outcome:
        return JobState.CANCELLING
    return JobState.RUNNING if job.started else JobState.WAITING


def _transfers(term: Term, job_id: int) -> list[Transfer]:
    """One for each kind, over all members."""
    heartbeats = (member.heartbeat for member in term.transferring.values())
    every = [each for beat in heartbeats if beat for each in beat.transfers if each.job == job_id]
    return [
        Transfer(
            job=job_id,
            doing=doing,
            done=sum(each.done for each in alike),
            size=sum(each.size for each in alike),
            waits_for_room=any(each.waits_for_room for each in alike),
        )
        for doing in get_args(Doing)
        if (alike := [each for each in every if each.doing == doing])
    ]


def _unsaved(record: JobRecord, position: int, why: str) -> str:
    index = next(record.document.indexes.of(Ranges.span(position, position + 1)))
    return f"the checkpoint of item {index} was not saved: {why}"


def _obstacle(term: Term, job: Job) -> str | None:
    if job.record.outcome or term.awaited:
        return None
    if job.held_back and job.queue:
        return "no_overlap: the leases of the last leader have to run out first"
    if reason := attendance.obstacle(job) or dependencies.obstacle(job) or services.obstacle(job):
        return reason
    if not term.members or term.joining:
        return None
    lack = lifecycle.shortfall(term, job)
    return lack or (models.obstacle(term, job) if job.document.model and job.queue else None)
