"""Tells a broken member from a broken item, and keeps a program away from a member that it fails on."""

from meshd.leader.books import Job, Member, Suspicion
from meshd.leader.durable.job_record import Folded
from meshd.leader.members import selection
from meshd.leader.term import Term
from meshd.leader.timers import Alarm
from meshd_protocol.journal import Marked, Unmarked
from meshd_protocol.messages import Heartbeat
from meshd_protocol.results import ResultBatch

MARK_SECONDS = 300.0
# Fewer would mark a healthy member for one or two flaky items.
_EVIDENCE = 3
# With any of these, a program that does not start may be the job's own fault.
_JOBS_OWN = frozenset(
    ("args", "setup", "setup_timeout", "batch", "env", "cwd", "stdin", "send", "collect", "needs.memory")
)


def weigh(term: Term, job: Job, batch: ResultBatch, folded: Folded) -> None:
    if batch.failed == batch.items:
        suspicion = job.suspicions.setdefault(batch.member, Suspicion())
        suspicion.failed += len(batch.failed)
        suspicion.why = batch.error or "its items fail"
    else:
        job.suspicions.pop(batch.member, None)
    for name, count in sorted(folded.redeemed.items()):
        if name in job.suspicions and name in term.members:
            suspicion = job.suspicions[name]
            suspicion.redeemed += count
            if min(suspicion.failed, suspicion.redeemed) >= _EVIDENCE:
                _mark(term, term.members[name], job, suspicion.why)


def hear_refusals(term: Term, heartbeat: Heartbeat) -> None:
    member = term.members.get(heartbeat.member.name)
    if member is None or member.record.incarnation != heartbeat.member:
        return
    for refusal in heartbeat.refusals:
        job = term.open_job(refusal.job, refusal.token)
        if job and member.name not in job.refusals:
            job.refusals[member.name] = refusal
            term.log("warning", "member cannot run the job", job=job.id, member=member.name, why=refusal.why)
            if refusal.kind == "start":
                term.timers.set(term.now + MARK_SECONDS, Alarm.REFUSAL, job.id, member.name)
                if job.document.program and not job.document.fields_used & _JOBS_OWN:
                    _mark(term, member, job, refusal.why)
            selection.reshape(term, job)


def unmark(term: Term, member: Member, program: str) -> None:
    if program in member.record.marks:
        term.record(Unmarked(member=member.name, program=program))
        selection.refresh(term, member)


def forget_refusal(term: Term, job: Job, member: str) -> None:
    """Gives the member another chance to start the job's program."""
    if job.refusals.pop(member, None):
        selection.reshape(term, job)


def set_alarm(term: Term, mark: Marked) -> None:
    term.timers.set(mark.until - term.clock_offset, Alarm.MARK, 0, mark.member, mark.program)


def _mark(term: Term, member: Member, job: Job, why: str) -> None:
    program = job.document.program_key
    if program not in member.record.marks:
        mark = Marked(member=member.name, program=program, why=why, until=term.clock + MARK_SECONDS)
        term.record(mark)
        term.log("warning", "member marked", job=job.id, member=member.name, program=program, why=why)
        set_alarm(term, mark)
        selection.refresh(term, member)
