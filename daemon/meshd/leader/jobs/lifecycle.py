"""A job from admission to its final state, and on to being forgotten."""

from meshd.leader.books import Job
from meshd.leader.durable.job_record import JobRecord
from meshd.leader.jobs import attendance, dependencies, gangs, models, services
from meshd.leader.leasing import leases, waiting
from meshd.leader.members import marks, selection
from meshd.leader.term import Term, weight
from meshd.leader.timers import Alarm
from meshd.scheduling.filter import Outlook, outlook
from meshd.scheduling.gangs import gang_shortfall
from meshd.scheduling.lease_size import measured
from meshd_protocol import limits
from meshd_protocol.job import JobState, unpacked_job
from meshd_protocol.journal import Admitted, Aliased, Emptied, Ended, Fetched, Forgotten, Stopped
from meshd_protocol.results import ResultBatch
from meshd_protocol.units import format_size

# Jobs that nobody has fetched are never dropped early, so new ones are refused once there are this many.
_MAX_UNFETCHED = 200_000


def refusal_to_admit(term: Term) -> str | None:
    limit, finished = term.setting.quotas.open_jobs, term.ledger.finished
    if len(finished) - len(finished.spare) >= (
        most := max(_MAX_UNFETCHED, term.setting.quotas.finished_jobs)
    ):
        return (
            f"the fleet keeps {most:,} ended jobs that nobody has fetched; read their results, or forget some"
        )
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
    if not admitted.rejected and (refusal := refusal_to_admit(term) or _unknown_dependency(term, admitted)):
        admitted = Admitted(**admitted.model_dump(include={"job", "token", "submitted_at"}), rejected=refusal)
    term.record(admitted)
    if admitted.rejected:
        term.log("warning", "job rejected", job=admitted.job, reason=admitted.rejected)
        expire_finished(term)
    else:
        job = open_job(term, term.ledger.open[admitted.job], inherited=False)
        term.log("info", "job admitted", job=job.id, program=job.document.label, items=admitted.total)


def open_job(term: Term, record: JobRecord, *, inherited: bool) -> Job:
    document = record.document
    job = Job(record, record.unsettled, selection.shape_for(term, document), inherited, bool(record.size))
    job.model = document.model if document.model and document.model.sized else None
    term.jobs[job.id] = job
    selection.enter(term, job)
    timings = term.setting.timings
    if job.document.deadline is not None:
        due = record.admitted_clock + job.document.deadline
        term.timers.set(due - term.clock_offset, Alarm.DEADLINE, job.id)
        term.timed_jobs.add(job.id)
    if document.attached:
        attendance.set_alarm(term, job)
    if document.no_overlap:
        term.exclusive_jobs[job.id] = job
    if inherited and job.document.no_overlap:
        # A member that this leader cannot hear may still run items under the last leader's answer.
        job.held_back = True
        term.timers.set(term.now + timings.lease + timings.margin, Alarm.OVERLAP_HOLD, job.id)
    if not job.started and (reason := dependencies.link(term, job)):
        stop(term, job, JobState.CANCELLED, reason)
    return job


def fold(term: Term, seq: int, batch: ResultBatch | None) -> None:
    folded = term.ledger.fold(seq, batch)
    term.debt += weight(batch.size if batch else 0)
    if batch is None or folded is None:
        return
    job = term.jobs[batch.job]
    job.queue -= folded.settled
    if not batch.saving and (lease := job.leases.get(batch.lease)):
        if job.document.service:
            services.ended(term, job, lease, batch)
        leases.shrink(term, lease, lease.items - batch.items)
    if batch.items and not (batch.part or job.document.service):
        marks.weigh(term, job, batch, folded)
        job.pace = job.paces[batch.member] = measured(
            job.paces.get(batch.member), len(batch.items), batch.seconds, batch.size
        )
    if failed := folded.settled & batch.failed:
        index = next(job.document.indexes.of(failed))
        fields = {"job": job.id, "member": batch.member, "index": index, "count": len(failed)}
        term.log("warning", "items failed", **fields, error=batch.error)
    if batch.saving and batch.error:
        term.log("warning", "a checkpoint was not saved", job=job.id, member=batch.member, why=batch.error)
    if batch.member in term.members:
        term.freed_members.add(batch.member)
    term.touch(job)


def stop(term: Term, job: Job, state: JobState, reason: str | None = None) -> None:
    if job.record.outcome is None:
        term.record(Stopped(job=job.id, state=state, reason=reason))
        for lease in job.leases.values():
            leases.revoke(term, lease)
            # One that was revoked before may be waiting for room in the store.
            term.draft(lease.member)
        term.touch(job)


def review(term: Term, job: Job) -> None:
    """Moves a job on after a change: to its end, or into or out of the backlog."""
    record = job.record
    if job.changed_gangs and not term.adopting(job):
        gangs.review(term, job)
    complete = record.settled.bounds == (0, record.admitted.total) or not record.admitted.total
    if record.outcome is None and complete and not job.blockers and len(record.failed) <= _tolerated(job):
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
    elif _may_start(term, job):
        waiting.enlist(term, job)
    else:
        waiting.withdraw(term, job)
        models.ask_for_size(term, job)


def shortfall(term: Term, job: Job) -> str | None:
    """What the fleet lacks for the job, even if it were empty."""
    if not job.shape.able:
        return job.shape.shortfall(job.document, job.refusals)
    if job.shape.viable and not job.document.slice_type:
        return None
    lack = gang_shortfall(job.document, [term.members[name].standing for name in job.eligible])
    if lack and job.shape.rejected:
        others = job.shape.shortfall(job.document, job.refusals)
        return f"{lack} {others.removeprefix('no member can run it ')}"
    return lack


def forget(term: Term, record: JobRecord) -> None:
    term.record(Forgotten(job=record.admitted.job))
    term.emit(term.ledger.leftovers(record.owns, record.tokens))


def empty(term: Term, record: JobRecord) -> None:
    """Deletes what an ended job has stored, and keeps its status."""
    if not record.emptied and not record.admitted.rejected:
        owned = record.owns
        term.record(Emptied(job=record.admitted.job))
        term.emit(term.ledger.leftovers(owned, record.tokens))
        expire_finished(term)


def note_fetched(term: Term) -> None:
    records = filter(None, map(term.ledger.finished.get, term.delivered))
    jobs, term.delivered = [each.admitted.job for each in records if each.unfetched == "records"], {}
    if jobs:
        term.record(Fetched(jobs=jobs))
        expire_finished(term)


def expire_finished(term: Term) -> None:
    while oldest := term.ledger.next_to_expire(term.setting.quotas):
        clock, record = oldest
        if (due := clock - term.clock_offset) > term.now:
            term.timers.set(due, Alarm.RETENTION)
            return
        forget(term, record)


def _unknown_dependency(term: Term, admitted: Admitted) -> str | None:
    return dependencies.unknown(term.ledger, unpacked_job(admitted.spec), admitted.job)


def _may_start(term: Term, job: Job) -> bool:
    held = job.record.outcome or job.held_back or job.blockers or term.adopting(job) or job.at_cap
    unsized = job.document.model and not job.model
    return bool(job.shape.viable and job.leasable and not held and not unsized and not job.unattended)


def _tolerated(job: Job) -> int:
    limit = job.document.max_failures
    return limits.ITEMS if limit is None else limit


def _reason_to_fail(term: Term, job: Job) -> str | None:
    record, quota = job.record, term.job_bytes
    if len(record.failed) > _tolerated(job):
        return f"{len(record.failed):,} items failed, more than max_failures ({_tolerated(job):,})"
    if record.size > quota:
        return f"its results are over the quota of {format_size(quota)} a job ([limits] job_bytes)"
    exits = 0 if job.document.max_failures is None else sum(count for count, _ in record.exits.values())
    if exits > _tolerated(job):
        return f"its replicas ended {exits:,} times, more than max_failures ({_tolerated(job):,})"
    if not job.queue or term.awaited or term.joining:
        return None
    if job.shape.viable:
        return models.refused_everywhere(term, job) if job.document.model else None
    return _reason_if_stranded(term, job) if job.refusals or job.document.program_key in term.marked else None


def _reason_if_stranded(term: Term, job: Job) -> str | None:
    members = list(term.listening.values())
    outlooks = [outlook(job.document, member.standing, job.refusals.get(member.name)) for member in members]
    if outlooks.count(Outlook.WHEN_FREED) >= job.document.gang_size:
        return None
    # A member that has run its items is down. It may come back, where a marked one would burn attempts.
    if any(name not in term.listening for name in job.record.by_member):
        return None
    if Outlook.WHEN_UNMARKED in outlooks:
        # Nobody else can, and the cause of the mark may have been mended since.
        for member, prospect in zip(members, outlooks, strict=True):
            if prospect is Outlook.WHEN_UNMARKED:
                marks.unmark(term, member, job.document.program_key)
        return None
    return shortfall(term, job) if job.refusals and not job.leases else None


def _end(term: Term, job: Job, state: JobState, reason: str | None = None) -> None:
    term.record(Ended(job=job.id, state=state, reason=reason))
    for lease in list(job.leases.values()):
        if lease.id in lease.member.leases:
            lease.member.strays.append(lease.id)
            term.draft(lease.member)
        leases.release(term, lease)
    if job.document.function and (job.document.send or not job.document.runner_key):
        for member in filter(None, map(term.listening.get, job.paces)):
            term.draft(member).ended.append(job.token)
    waiting.withdraw(term, job)
    selection.leave(term, job)
    del term.jobs[job.id]
    term.exclusive_jobs.pop(job.id, None)
    term.timed_jobs.discard(job.id)
    term.touch(job)
    for alarm in (Alarm.DEADLINE, Alarm.OVERLAP_HOLD, Alarm.SIZING, Alarm.CLIENT):
        term.timers.cancel(alarm, job.id)
    failed = len(job.record.failed)
    counts = {"succeeded": len(job.record.settled) - failed, "failed": failed}
    term.log("info", "job ended", job=job.id, state=state.value, **counts, reason=reason)
    for dependent, why in dependencies.release(term, job):
        stop(term, dependent, JobState.CANCELLED, why)
    expire_finished(term)
