"""A job from admission to its final state, and on to being forgotten."""

from meshd.leader import leases, marks, selection
from meshd.leader.events import Purge
from meshd.leader.job_record import JobRecord
from meshd.leader.term import Job, Term, weight
from meshd.leader.timers import Alarm
from meshd.scheduling.filter import Outlook, outlook
from meshd.scheduling.lease_size import measured
from meshd.scheduling.picks import shortfall
from meshd_protocol.job import JobState
from meshd_protocol.journal import Admitted, Aliased, Ended, Forgotten, Stopped
from meshd_protocol.results import ResultBatch
from meshd_protocol.units import format_size


def refusal_to_admit(term: Term) -> str | None:
    limit = term.setting.quotas.open_jobs
    if len(term.jobs) < limit:
        return None
    return f"the fleet has reached its limit of {limit:,} open jobs; wait for some, or cancel them"


def admit(term: Term, admitted: Admitted) -> None:
    if displaced := term.jobs.get(admitted.job):
        _end(term, displaced, JobState.FAILED, "the store was rolled back, and gave its id to another job")
    first = term.ledger.keys.get(admitted.key or "")
    if first is not None and first != admitted.job:
        term.record(Aliased(alias=admitted.job, job=first))
        return
    if not admitted.rejected and (refusal := refusal_to_admit(term)):
        admitted = Admitted(**admitted.model_dump(include={"job", "token", "submitted_at"}), rejected=refusal)
    term.record(admitted)
    if admitted.rejected:
        term.log("warning", "job rejected", job=admitted.job, reason=admitted.rejected)
        expire_finished(term)
    else:
        job = open_job(term, term.ledger.open[admitted.job], inherited=False)
        term.log("info", "job admitted", job=job.id, program=job.document.label, items=admitted.total)


def open_job(term: Term, record: JobRecord, *, inherited: bool) -> Job:
    job = Job(record, record.unsettled, inherited, started=bool(record.size))
    term.jobs[job.id] = term.repicked_jobs[job.id] = job
    timings = term.setting.timings
    if job.document.deadline is not None:
        due = record.admitted_clock + job.document.deadline
        term.timers.set(due - term.clock_offset, Alarm.DEADLINE, job.id)
    if inherited and job.document.no_overlap:
        # A member that this leader cannot hear may still run items under the last leader's answer.
        job.held_back = True
        term.timers.set(term.now + timings.lease + timings.margin, Alarm.OVERLAP_HOLD, job.id)
    selection.reconsider(term, job, list(term.members.values()))
    return job


def fold(term: Term, seq: int, batch: ResultBatch | None) -> None:
    folded = term.ledger.fold(seq, batch)
    term.debt += weight(len(batch.body) if batch else 0)
    if batch is None or folded is None:
        return
    job = term.jobs[batch.job]
    job.queue -= folded.settled
    if lease := job.leases.get(batch.lease):
        leases.shrink(term, lease, lease.items - batch.items)
    if batch.items:
        job.paces[batch.member] = measured(
            job.paces.get(batch.member), len(batch.items), batch.seconds, batch.size
        )
    if failed := folded.settled & batch.failed:
        index = next(job.document.indexes.of(failed))
        fields = {"job": job.id, "member": batch.member, "index": index, "count": len(failed)}
        term.log("warning", "items failed", **fields, error=batch.error)
    marks.weigh(term, job, batch, folded)
    if batch.member in term.members:
        term.freed_members.add(batch.member)
    term.touch(job)


def stop(term: Term, job: Job, state: JobState, reason: str | None = None) -> None:
    if job.record.outcome is None:
        term.record(Stopped(job=job.id, state=state, reason=reason))
        for lease in job.leases.values():
            leases.revoke(term, lease)
        term.touch(job)


def review(term: Term, job: Job) -> None:
    """Moves a job on after a change: to its end, or into or out of the backlog."""
    record = job.record
    if record.outcome is None and not record.unsettled and len(record.failed) <= _tolerated(job):
        _end(term, job, JobState.DONE_WITH_FAILURES if record.failed else JobState.DONE)
        return
    if record.outcome is None and (reason := _reason_to_fail(term, job)):
        stop(term, job, JobState.FAILED, reason)
    # A lost member's `no_overlap` leases cannot be stopped from here, and they will never be moved.
    stopping = (
        any(lease.id in lease.member.leases for lease in job.leases.values()) if record.outcome else True
    )
    if record.outcome and not stopping and not term.adopting(job):
        _end(term, job, record.outcome, record.reason)
    elif record.outcome or job.held_back or term.adopting(job) or not job.queue or not job.eligible:
        _withdraw(term, job)
    elif job.id not in term.backlog or record.setbacks or job.document.max_parallel or job.reserved:
        term.backlog.add(job.id, job.document.priority, job.document.user or "")
        term.freed_members |= job.eligible


def forget(term: Term, record: JobRecord) -> None:
    token, upload = record.admitted.token, record.admitted.upload
    term.record(Forgotten(job=record.admitted.job))
    objects = {token, upload} if upload and upload not in term.ledger.uploads else {token}
    term.emit(Purge(results=frozenset({token}), objects=frozenset(objects)))


def expire_finished(term: Term) -> None:
    quotas, finished = term.setting.quotas, term.ledger.finished
    while oldest := next(iter(finished.values()), None):
        due = (oldest.ended_clock or 0) + quotas.retention - term.clock_offset
        if due > term.now and len(finished) <= quotas.finished_jobs:
            term.timers.set(due, Alarm.RETENTION)
            return
        forget(term, oldest)


def _tolerated(job: Job) -> int:
    limit = job.document.max_failures
    return job.record.admitted.total if limit is None else limit


def _reason_to_fail(term: Term, job: Job) -> str | None:
    record, quota = job.record, term.setting.quotas.job_bytes
    if len(record.failed) > _tolerated(job):
        return f"{len(record.failed):,} items failed, more than max_failures ({_tolerated(job):,})"
    if record.size > quota:
        return f"its results are over the quota of {format_size(quota)} a job ([limits] job_bytes)"
    if job.eligible or not job.queue or term.awaited:
        return None
    members = list(term.listening.values())
    outlooks = [outlook(job.document, member.view, job.refusals.get(member.name)) for member in members]
    if Outlook.WHEN_FREED in outlooks or any(map(selection.joining, members)):
        return None
    # A member that has run its items is down. It may come back, where a marked one would burn attempts.
    if any(name not in term.listening for name in record.by_member):
        return None
    if Outlook.WHEN_UNMARKED in outlooks:
        # Nobody else can, and the cause of the mark may have been mended since.
        for member, prospect in zip(members, outlooks, strict=True):
            if prospect is Outlook.WHEN_UNMARKED:
                marks.unmark(term, member, job.document.program_key)
        return None
    return shortfall(selection.picks_of(term, job)) if job.refusals and not job.leases else None


def _withdraw(term: Term, job: Job) -> None:
    if job.id in term.backlog:
        term.backlog.discard(job.id)
        # It may have been keeping later jobs waiting.
        term.freed_members |= job.eligible
    job.reserved = None


def _end(term: Term, job: Job, state: JobState, reason: str | None = None) -> None:
    term.record(Ended(job=job.id, state=state, reason=reason))
    for lease in list(job.leases.values()):
        if lease.id in lease.member.leases:
            lease.member.strays.append(lease.id)
            term.draft(lease.member)
        leases.release(term, lease)
    _withdraw(term, job)
    del term.jobs[job.id]
    term.repicked_jobs.pop(job.id, None)
    term.timers.cancel(Alarm.DEADLINE, job.id)
    term.timers.cancel(Alarm.OVERLAP_HOLD, job.id)
    failed = len(job.record.failed)
    counts = {"succeeded": len(job.record.settled) - failed, "failed": failed}
    term.log("info", "job ended", job=job.id, state=state.value, **counts, reason=reason)
    expire_finished(term)
