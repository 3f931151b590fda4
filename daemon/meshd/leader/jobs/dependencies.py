"""`after` and `after_any`. A job can name only earlier jobs, so there are no cycles."""

from meshd.leader.books import Job
from meshd.leader.durable.ledger import Ledger
from meshd.leader.term import Term
from meshd_protocol.job import JobDocument, JobState


def unknown(ledger: Ledger, document: JobDocument, own_id: int) -> str | None:
    """Why the jobs that a new one names cannot be waited for."""
    for field, ids in (("after", document.after), ("after_any", document.after_any)):
        for job_id in ids:
            if job_id >= own_id:
                return f"{field}: there is no job {job_id}"
            if field == "after" and ledger.job(job_id) is None:
                return f"after: job {job_id} was forgotten, so it is not known whether it was done"
    return None


def link(term: Term, job: Job) -> str | None:
    """Returns why the job can never start. One that is no longer in the ledger was heeded before it went."""
    document = job.document
    for record in filter(None, map(term.ledger.job, (*document.after, *document.after_any))):
        if not record.final and record.admitted.job not in job.blockers:
            job.blockers.add(record.admitted.job)
            term.dependents.setdefault(record.admitted.job, []).append(job)
    for job_id in document.after:
        if (ended := term.ledger.job(job_id)) and ended.final and ended.outcome is not JobState.DONE:
            return _unmet(job_id, ended.outcome)
    return None


def release(term: Term, ended: Job) -> list[tuple[Job, str]]:
    """Returns the jobs that now can never start, each with the reason."""
    doomed = []
    names = {ended.id, *ended.record.aliases}
    for job in term.dependents.pop(ended.id, ()):
        if term.jobs.get(job.id) is job:
            job.blockers.remove(ended.id)
            term.touch(job)
            if ended.record.outcome is not JobState.DONE and not names.isdisjoint(job.document.after):
                doomed.append((job, _unmet(ended.id, ended.record.outcome)))
    return doomed


def obstacle(job: Job) -> str | None:
    if not job.blockers:
        return None
    more = f" and {len(job.blockers) - 1:,} more" if len(job.blockers) > 1 else ""
    return f"it comes after job {min(job.blockers)}{more}"


def _unmet(job_id: int, state: JobState | None) -> str:
    return f"it comes after job {job_id}, which ended {state}"
