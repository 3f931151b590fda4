"""Keeps a gang whole: its parts start once all hold their claims, and all stop when one is gone.

A part often fails only because a peer has gone. So a failure is charged last, when every part has
ended and none turned out to be evicted or lost.
"""

from meshd.leader.books import Gang, Job
from meshd.leader.leasing import leases
from meshd.leader.term import Term
from meshd_protocol.journal import Evicted, Judged


def review(term: Term, job: Job) -> None:
    changed, job.changed_gangs = job.changed_gangs, {}
    for gang in [each for each in changed.values() if job.gangs.get(each.token) is each]:
        if not gang.broken and not _whole(job, gang):
            if gang.adopted:
                # What became of the missing parts was known only to an earlier leader.
                excuse(term, job, gang)
            gang.broken = True
        gang.adopted = False
        if gang.broken:
            for lease in gang.parts.values():
                leases.revoke(term, lease)
        elif gang.started or all(lease.listed for lease in gang.parts.values()):
            _start(term, gang)
        if not gang.parts:
            _close(term, job, gang)


def excuse(term: Term, job: Job, gang: Gang) -> None:
    """The gang broke through no fault of its item."""
    gang.broken = True
    job.changed_gangs[gang.token] = gang
    term.touch(job)
    run = job.record.gangs.get(gang.token)
    if not job.document.service and not (run and run.judged) and gang.items - job.record.settled:
        term.record(Judged(job=job.id, gang=gang.token, items=gang.items, charged=False))


def hear_eviction(term: Term, job: Job, token: str, member: str) -> None:
    """Members repeat it, and several parts may report it. It counts once."""
    gang = job.gangs.get(token)
    if gang and not gang.interrupted and not job.record.outcome:
        gang.interrupted = True
        if gang.started and gang.items - job.record.settled:
            term.record(Evicted(job=job.id, member=member, items=gang.items))
        excuse(term, job, gang)


def _whole(job: Job, gang: Gang) -> bool:
    run = job.record.gangs.get(gang.token)
    if (run and (run.failure or run.judged)) or not gang.items - job.record.settled:
        return False
    if gang.adopted and any(
        other is not gang and other.items == gang.items and not (other.broken or other.adopted)
        for other in job.gangs.values()
    ):
        return False
    running = {rank for rank, lease in gang.parts.items() if not lease.revoked}
    return len(running.union(run.succeeded if run else ())) == gang.size


def _start(term: Term, gang: Gang) -> None:
    gang.started = True
    for lease in gang.parts.values():
        if lease.holding.waiting and not lease.told:
            lease.told = True
            term.draft(lease.member).start.append(lease.id)


def _close(term: Term, job: Job, gang: Gang) -> None:
    del job.gangs[gang.token]
    job.running -= 1
    run = job.record.gangs.get(gang.token)
    if run and run.failure and not run.judged and not job.record.outcome and gang.items - job.record.settled:
        term.record(Judged(job=job.id, gang=gang.token, items=gang.items, charged=True))
        job.queue -= job.record.settled
