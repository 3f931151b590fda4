"""What becomes of a member's leases when it falls silent, restarts or leaves."""

from meshd.leader.books import Member
from meshd.leader.jobs import gangs
from meshd.leader.leasing import leases
from meshd.leader.members import selection
from meshd.leader.term import Term
from meshd.leader.timers import Alarm
from meshd_protocol.journal import Lost
from meshd_protocol.messages import Availability
from meshd_protocol.ranges import NOTHING, Ranges

_LONG_RUN_SECONDS = 120


def lose(term: Term, member: Member, event: str, *, clean: bool = False) -> None:
    timings = term.setting.timings
    running, long_running = ({}, {}) if clean else _running(member, term.now - _LONG_RUN_SECONDS)
    start = member.record.incarnation.label
    term.record(Lost(member=member.name, running=running, long_running=long_running, start=start))
    term.transferring.pop(member.name, None)
    term.log("info" if clean else "warning", event, member=member.name)
    member.kept = [lease for lease in member.kept if lease.items]
    for lease in list(member.leases.values()):
        if part := lease.holding.part:
            gangs.excuse(term, lease.job, lease.job.gangs[part.gang])
        if lease.job.document.no_overlap and not clean:
            leases.detach(term, lease)
            member.kept.append(lease)
            # The last heartbeat that was answered was sent no later than it was heard.
            until = term.now if lease.presumed else member.heard
            term.timers.set(
                until + timings.lease + timings.margin, Alarm.LEASE_EXPIRY, lease.job.id, lease.id
            )
        else:
            leases.release(term, lease)
    for job_id in running:
        term.jobs[job_id].queue -= term.jobs[job_id].record.settled
        term.touch(term.jobs[job_id])
    member.reconciled, member.rival, member.availability = None, None, Availability()
    member.deferred, member.strays = [], []
    del term.listening[member.name]
    term.drafts.pop(member.name, None)
    selection.refresh(term, member)
    stop_awaiting(term, member)


def stop_awaiting(term: Term, member: Member) -> None:
    if member.name in term.awaited:
        term.awaited.remove(member.name)
        if not term.awaited:
            term.changed_jobs |= term.jobs


def _running(member: Member, long_ago: float) -> tuple[dict[int, Ranges], dict[int, Ranges]]:
    """By job, the items at the head of each slot; and those that have been there since `long_ago`."""
    running: dict[int, Ranges] = {}
    long_running: dict[int, Ranges] = {}
    for slot in member.slots.values():
        lease = slot.leases[0]
        if part := lease.holding.part:
            gang = slot.job.gangs[part.gang]
            # A peer may have failed for want of it, before the loss was noticed.
            items = gang.items if (gang.started or lease.presumed) and not gang.interrupted else NOTHING
            gang.interrupted = True
        else:
            items = NOTHING if lease.revoked else leases.uncontested(lease, lease.items)
        for found in (running, long_running) if lease.since < long_ago else (running,):
            if items:
                found[slot.job.id] = found.get(slot.job.id, NOTHING) | items
    return running, long_running
