"""A job's state in the words of the API."""

from meshd.leader import selection
from meshd.leader.job_record import JobRecord
from meshd.leader.term import Job, Term
from meshd.scheduling.picks import shortfall
from meshd_protocol.api import JobStatus
from meshd_protocol.job import JobState
from meshd_protocol.ranges import Ranges


def status_of(term: Term, record: JobRecord) -> JobStatus:
    admitted = record.admitted
    job = term.jobs.get(admitted.job)
    document = record.document if admitted.spec else None
    unsettled = len(record.unsettled)
    # A slot runs one item at a time; the rest of its leases are queued like any other items.
    running = min(job.slots.total(), unsettled) if job else 0
    return JobStatus(
        id=admitted.job,
        state=_state(record, job),
        reason=record.reason or (_obstacle(term, job) if job else None),
        name=document.name if document else None,
        user=document.user if document else None,
        program=document.label if document else None,
        priority=document.priority if document else 0,
        submitted_at=admitted.submitted_at,
        total=admitted.total,
        succeeded=len(record.settled) - len(record.failed),
        failed=len(record.failed),
        running=running,
        queued=0 if record.outcome else unsettled - running,
        by_member=dict(record.by_member),
    )


def why_waiting(term: Term, job: Job) -> str | None:
    """Unlike a status's reason, this includes the ordinary wait for a turn."""
    if job.record.outcome or not job.queue:
        return None
    if obstacle := _obstacle(term, job):
        return obstacle
    if term.adopting(job):
        return "a new leader is waiting for the members to report their leases"
    if job.slots.total() >= (job.document.max_parallel or float("inf")):
        return f"max_parallel allows {job.document.max_parallel} at a time"
    if job.reserved:
        return f"it has reserved {job.reserved}, and starts there when enough is free"
    if not job.queue - Ranges.union(setback.items for setback in job.record.setbacks):
        return "its retries wait for a member that has not failed them"
    return "every eligible member is full"


def _state(record: JobRecord, job: Job | None) -> JobState:
    if job is None:
        return record.outcome or JobState.FAILED
    if record.outcome:
        return JobState.CANCELLING
    return JobState.RUNNING if job.started else JobState.WAITING


def _obstacle(term: Term, job: Job) -> str | None:
    if job.record.outcome or term.awaited:
        return None
    if job.held_back and job.queue:
        return "no_overlap: the leases of the last leader have to run out first"
    if job.eligible or not term.members or any(map(selection.joining, term.listening.values())):
        return None
    return shortfall(selection.picks_of(term, job))
