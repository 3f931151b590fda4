"""Replicas: each is started again whenever it ends, later and later while it keeps ending soon."""

from meshd.leader.books import Job, Lease, Member, Relapse
from meshd.leader.leasing import leases
from meshd.leader.term import Term
from meshd.leader.timers import Alarm
from meshd_protocol.answers import Endpoint
from meshd_protocol.ranges import Ranges
from meshd_protocol.results import ResultBatch

_FIRST_REST = 0.5
_LONGEST_REST = 60.0
# A replica that was up this long has not been crashing in a loop.
_STABLE_SECONDS = 60.0


def ended(term: Term, job: Job, lease: Lease, batch: ResultBatch) -> None:
    """The replica's program exited. Call it before the lease is released."""
    part = lease.holding.part
    if not batch.items or lease.revoked or (part and job.gangs[part.gang].broken):
        return
    if part:
        job.gangs[part.gang].broken = True
    replica, why = lease.items.first, batch.error or "exit code 0"
    last = job.relapses.get(replica)
    streak = last.streak + 1 if last and term.now - lease.since < _STABLE_SECONDS else 0
    job.relapses[replica] = Relapse(batch.member, why, streak)
    rest = min(_LONGEST_REST, _FIRST_REST * 2 ** min(streak, 16))
    job.resting |= lease.items
    term.timers.set(term.now + rest, Alarm.REST, job.id, str(replica))
    term.log("warning", "replica ended", job=job.id, index=replica, member=batch.member, why=why, rest=rest)


def rested(term: Term, job: Job, replica: int) -> None:
    job.resting -= Ranges.span(replica, replica + 1)
    term.touch(job)


def evict(term: Term, member: Member) -> None:
    """A replica never finishes, so a drain does not wait for it."""
    for lease in member.leases.values():
        if lease.job.document.service:
            leases.revoke(term, lease)


def endpoints(term: Term, job: Job) -> list[Endpoint]:
    found = []
    for lease in job.leases.values():
        holding, member = lease.holding, lease.member
        serving = not (lease.revoked or lease.presumed) and lease.id in member.leases
        if serving and holding.claim and holding.claim.port and not (holding.part and holding.part.rank):
            host = member.standing.address or member.name
            url = f"http://{f'[{host}]' if ':' in host else host}:{holding.claim.port}"
            found.append(Endpoint(index=lease.items.first, member=member.name, url=url, ready=holding.ready))
    return sorted(found, key=lambda each: each.index)


def obstacle(job: Job) -> str | None:
    if not job.resting:
        return None
    relapse = job.relapses[job.resting.first]
    times = f" {relapse.streak + 1} times in a row, last" if relapse.streak else ""
    return (
        f"replica {job.resting.first} ended{times} on {relapse.member} ({relapse.why}); it starts again soon"
    )
