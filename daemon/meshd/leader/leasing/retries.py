"""Which items a member gets next. Retries go first, and to a member that has not failed them."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from meshd.leader.books import Job, Member
from meshd.leader.durable.setbacks import CRASH_LIMIT, Setback
from meshd.scheduling.claims import claim_for
from meshd_protocol.ranges import Ranges

# A member that fails fast could otherwise spend an attempt of every item before one retry has finished.
_MOST_SETBACKS_A_MEMBER = 64
_FEW_SETBACKS = 8


@dataclass(frozen=True)
class Work:
    items: Ranges
    attempt: int = 1
    start: int = 1
    crashes: int = 0
    # Members that it has failed on. A gang or a replica goes there last.
    shunned: frozenset[str] = frozenset()

    @property
    def isolated(self) -> bool:
        """One more loss fails these items, so each has to be tried apart from the other suspects."""
        return self.crashes >= CRASH_LIMIT - 1


def next_work(job: Job, member: Member, members: Mapping[str, Member]) -> Work | None:
    setbacks = job.record.setbacks
    if not setbacks:
        return Work(job.queue) if job.queue else None
    for setback in setbacks:
        if (items := setback.items & job.queue) and _suits(job, member, setback, members):
            work = Work(items, setback.charged + 1, setback.starts + 1, setback.crashes)
            if not (work.isolated and _holds_isolated(member)):
                return work
    if sum(member.name in setback.failed_on for setback in setbacks) >= _MOST_SETBACKS_A_MEMBER:
        return None
    fresh = job.queue - Ranges.union(setback.items for setback in setbacks)
    return Work(fresh) if fresh else None


def likeness(job: Job) -> Hashable:
    """For a job with only a few retries queued: all that `next_work` asks of it. Otherwise None."""
    setbacks = job.record.setbacks
    if not 0 < len(setbacks) <= _FEW_SETBACKS or job.queue - Ranges.union(each.items for each in setbacks):
        return None
    retries = frozenset(
        (each.failed_on, _last_attempt(job, each), each.crashes)
        for each in setbacks
        if each.items & job.queue
    )
    return retries, frozenset(name for name in job.suspicions if suspect(job, name))


def first_item(job: Job) -> Work:
    """For a gang or a service, whose leases have one item each."""
    item = job.leasable.first
    items, attempt = Ranges.span(item, item + 1), job.record.next_attempt(item)
    setback = next((each for each in job.record.setbacks if item in each.items), Setback(items=items))
    if not job.document.service:
        return Work(items, attempt, setback.starts + 1, shunned=setback.failed_on)
    relapse = job.relapses.get(item)
    shunned = frozenset([relapse.member] if relapse and relapse.streak else [])
    return Work(items, attempt, attempt + setback.starts, shunned=shunned)


def suspect(job: Job, name: str) -> bool:
    """It has failed items of this job and finished none."""
    return name in job.suspicions and name not in job.record.by_member


def _suits(job: Job, member: Member, setback: Setback, members: Mapping[str, Member]) -> bool:
    last_attempt = _last_attempt(job, setback)

    def risk(name: str) -> tuple[bool, bool]:
        return name in setback.failed_on, last_attempt and suspect(job, name)

    own = risk(member.name)
    return not any(own) or all(own <= risk(name) or _shut_out(job, members[name]) for name in job.eligible)


def _last_attempt(job: Job, setback: Setback) -> bool:
    return 0 < setback.charged >= job.document.max_attempts - 1


def _shut_out(job: Job, member: Member) -> bool:
    """Replicas never end, so a member that they fill is not worth waiting for."""
    if not member.room.ports:
        return False
    room = member.room_without(slot for slot in member.slots.values() if not slot.job.document.service)
    return claim_for(job.shape.document, member.standing, room) is None


def _holds_isolated(member: Member) -> bool:
    return any(
        setback.crashes >= CRASH_LIMIT - 1 and setback.items & lease.items
        for lease in member.leases.values()
        for setback in lease.job.record.setbacks
    )
