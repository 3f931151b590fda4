"""Holds an attached job while its client is silent. The client may be dead, or only asleep."""

from meshd.leader.books import Job
from meshd.leader.term import Term
from meshd.leader.timers import Alarm
from meshd_protocol.answers import Attended
from meshd_protocol.journal import Attendance

# A client reports this often within `client_silence`. The job is held one period early, since the leases
# that members hold already go on starting items for a moment.
_REPORTS = 10


def set_alarm(term: Term, job: Job) -> None:
    """For when the job is to be held, or if it is held already, cancelled."""
    timings, since = term.setting.timings, job.record.unattended_since
    if since is None:
        due = term.now + timings.client_silence * (1 - 1 / _REPORTS)
    else:
        due = since + timings.client_patience - term.clock_offset
    term.timers.set(due, Alarm.CLIENT, job.id)


def note(term: Term, job: Job, *, present: bool) -> None:
    if present == job.unattended:
        term.record(Attendance(job=job.id, present=present))
        term.log("info", "a job's client is back" if present else "a job's client is silent", job=job.id)
        term.touch(job)
    set_alarm(term, job)


def hear(term: Term, job_ids: list[int]) -> None:
    for job_id in job_ids:
        if (job := _open_job(term, job_id)) and job.document.attached:
            note(term, job, present=True)


def answer(term: Term, job_ids: list[int]) -> Attended:
    ended = [each for each in job_ids if each <= term.ledger.submissions_seq and not _open_job(term, each)]
    return Attended(again_in=term.setting.timings.client_silence / _REPORTS, ended=ended)


def obstacle(job: Job) -> str | None:
    if not job.unattended:
        return None
    return "its client is silent, so no item starts until it returns; or cancel the job, and retry it"


def _open_job(term: Term, job_id: int) -> Job | None:
    return term.jobs.get(term.ledger.aliases.get(job_id, job_id))
