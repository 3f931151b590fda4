"""A job's place in the backlog, and the members that are held for it while it waits."""

from meshd.leader.books import Job, Member, Wait
from meshd.leader.leasing.retries import likeness
from meshd.leader.term import Term
from meshd.scheduling.capacity import Capacity

# A review visits every shape. Beyond these, a new one waits for the next that is due.
_FEW_SHAPES = 16


def enlist(term: Term, job: Job) -> None:
    document = job.document
    # Results touch a job all the time. Only retries, which choose among members, make that worth a look.
    term.stirred |= job.wait is None or bool(job.record.setbacks)
    if job.wait is None:
        job.wait = Wait(term.now)
        # A reservation that turned away the others of its shape may not bind this one.
        job.shape.hopeful |= term.reserved & job.eligible
    term.unreviewed |= job.shape not in term.backlog.kinds and len(term.backlog.kinds) < _FEW_SHAPES
    term.backlog.add(
        job.id,
        document.priority,
        document.user or "",
        job.shape,
        overdue=job.wait.overdue,
        likeness=likeness(job),
    )


def withdraw(term: Term, job: Job) -> None:
    if job.wait:
        unreserve(term, job.wait)
        job.wait = None
        term.backlog.discard(job.id)


def served(term: Term, job: Job, members: list[Member]) -> None:
    """The job has just got a slot on each of these members."""
    if not job.leasable or job.at_cap:
        withdraw(term, job)
    elif wait := job.wait:
        if wait.overdue or len(members) > 1 or len(wait.reserved) > len(job.queue):
            unreserve(term, wait)
        for member in filter(wait.reserved.__contains__, members):
            wait.reserved.remove(member)
            _free(term, member)
        wait.since, wait.patience = term.now, 0
        if wait.overdue:
            wait.overdue = False
            enlist(term, job)


def unreserve(term: Term, wait: Wait) -> None:
    for member in wait.reserved:
        _free(term, member)
    wait.reserved, wait.outsized = [], False


def yields(term: Term, job: Job, member: Member) -> bool:
    """Whether the member is held for a job that goes before this one."""
    held = member.reservation
    return held is not None and member.name in held.job.eligible and term.turn(held.job) < term.turn(job)


def room_for(term: Term, job: Job, member: Member) -> Capacity:
    if member.reservation and yields(term, job, member):
        return member.room.setting_aside(member.reservation.claim, member.standing.devices)
    return member.room


def _free(term: Term, member: Member) -> None:
    member.reservation = None
    term.reserved.remove(member.name)
    term.freed_members.add(member.name)
