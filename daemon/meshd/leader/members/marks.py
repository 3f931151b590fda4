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
# Each ad-hoc command line is a program. Beyond these, a refusal keeps only its own job from the member.
_MOST_MARKS = 32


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
            if refusal.kind == "start" and (job.document.program or len(member.record.marks) < _MOST_MARKS):
                _mark(term, member, job, refusal.why)
            selection.reshape(term, job)


def unmark(term: Term, member: Member, program: str) -> None:
    if program in member.record.marks:
        term.record(Unmarked(member=member.name, program=program))
        selection.refresh(term, member)


def expire(term: Term, member: Member, program: str) -> None:
    """The member gets another chance, from the jobs that it refused too."""
    unmark(term, member, program)
    for job in term.jobs.values():
        refusal = job.refusals.get(member.name)
        if refusal and refusal.kind == "start" and job.document.program_key == program:
            del job.refusals[member.name]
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
