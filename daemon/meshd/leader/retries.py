"""Which items a member gets next. Retries go first, and to a member that has not failed them."""

from dataclasses import dataclass

from meshd.leader.job_record import CRASH_LIMIT, Setback
from meshd.leader.term import Job, Member
from meshd_protocol.ranges import Ranges

# A member that fails fast could otherwise spend an attempt of every item before one retry has finished.
_MOST_SETBACKS_A_MEMBER = 64


@dataclass(frozen=True)
class Work:
    items: Ranges
    attempt: int = 1
    start: int = 1
    crashes: int = 0

    @property
    def isolated(self) -> bool:
        """One more loss fails these items, so each has to be tried apart from the other suspects."""
        return self.crashes >= CRASH_LIMIT - 1


def next_work(job: Job, member: Member) -> Work | None:
    setbacks = job.record.setbacks
    for setback in setbacks:
        if (items := setback.items & job.queue) and _suits(job, member, setback):
            work = Work(items, setback.charged + 1, setback.starts + 1, setback.crashes)
            if not (work.isolated and _holds_isolated(member)):
                return work
    if sum(member.name in setback.failed_on for setback in setbacks) >= _MOST_SETBACKS_A_MEMBER:
        return None
    fresh = job.queue - Ranges.union(setback.items for setback in setbacks)
    return Work(fresh) if fresh else None


def suspect(job: Job, name: str) -> bool:
    """It has failed items of this job and finished none."""
    return name in job.suspicions and name not in job.record.by_member


def _suits(job: Job, member: Member, setback: Setback) -> bool:
    last_attempt = setback.charged + 1 >= job.document.attempts

    def risk(name: str) -> tuple[bool, bool]:
        return name in setback.failed_on, last_attempt and bool(setback.charged) and suspect(job, name)

    own = risk(member.name)
    return not any(own) or all(own <= risk(name) for name in job.eligible)


def _holds_isolated(member: Member) -> bool:
    return any(
        setback.crashes >= CRASH_LIMIT - 1 and setback.items & lease.items
        for lease in member.leases.values()
        for setback in lease.job.record.setbacks
    )
