"""The leader's account of who holds what.

Every unsettled item of an open job is in its queue or in a lease. A lease shrinks when its results are
folded or when its holder's heartbeat lists less, and it ends when nothing is left.
"""

from meshd.leader.term import Job, Lease, Member, Slot, Term
from meshd_protocol.messages import Heartbeat, Holding
from meshd_protocol.ranges import NOTHING, Ranges


def hold(term: Term, lease: Lease) -> None:
    job, member = lease.job, lease.member
    job.contested |= lease.items - job.queue
    job.queue -= lease.items
    job.leases[lease.id] = member.leases[lease.id] = lease
    job.started = True
    if lease.holding.slot not in member.slots:
        member.slots[lease.holding.slot] = Slot(job)
        _claim(term, job, member, 1)
    member.slots[lease.holding.slot].leases.append(lease)
    term.hosting_grew |= member.record.incarnation == term.setting.me and not lease.presumed
    term.touch(job)


def shrink(term: Term, lease: Lease, keep: Ranges) -> None:
    """What the lease no longer holds goes back to the queue, unless it is settled or held elsewhere."""
    job = lease.job
    freed = lease.items - keep
    lease.items &= keep
    if not lease.items:
        _end(term, lease)
    if freed:
        job.queue |= uncontested(lease, freed - job.record.settled)
        term.touch(job)


def release(term: Term, lease: Lease) -> None:
    shrink(term, lease, NOTHING)


def uncontested(lease: Lease, items: Ranges) -> Ranges:
    """Those of `items` that no other lease holds."""
    if items & lease.job.contested:
        for other in lease.job.leases.values():
            if other is not lease:
                items -= other.items
    return items


def revoke(term: Term, lease: Lease) -> None:
    """Its items stay held until the member says that they have stopped."""
    if not lease.revoked:
        lease.revoked = True
        term.draft(lease.member)


def detach(term: Term, lease: Lease) -> None:
    """Frees the slot and leaves the items held."""
    member = lease.member
    if member.leases.get(lease.id) is lease:
        del member.leases[lease.id]
        slot = member.slots[lease.holding.slot]
        slot.leases.remove(lease)
        if not slot.leases:
            del member.slots[lease.holding.slot]
            _claim(term, lease.job, member, -1)
        term.freed_members.add(member.name)


def reconcile(term: Term, member: Member, heartbeat: Heartbeat) -> None:
    """Believes a heartbeat whose results have all been folded."""
    listed = {holding.id: holding for holding in heartbeat.leases}
    for lease in list(member.leases.values()):
        if lease.presumed:
            release(term, lease)
        elif lease.id in listed:
            shrink(term, lease, listed[lease.id].items)
        elif lease.serial <= heartbeat.serial:
            release(term, lease)
    strays, member.strays = member.strays, []
    for holding in heartbeat.leases:
        if holding.id not in member.leases:
            _adopt(term, member, holding)
    if strays or member.reconciled is None:
        term.freed_members.add(member.name)
    member.reconciled = heartbeat.beat
    if member.strays or any(lease.revoked for lease in member.leases.values()):
        term.draft(member)


def presume(term: Term, member: Member) -> None:
    for holding in member.record.hosting or ():
        if (job := term.open_job(holding.job, holding.token)) and (items := _unreported(job, holding)):
            hold(term, Lease(holding, job, member, items, presumed=True))


def _adopt(term: Term, member: Member, holding: Holding) -> None:
    job = term.open_job(holding.job, holding.token)
    # A lost member's `no_overlap` lease is kept for it. The member's own account replaces that.
    if job and (kept := job.leases.get(holding.id)):
        release(term, kept)
    if job is None or not (items := _unreported(job, holding)):
        member.strays.append(holding.id)
        return
    lease = Lease(holding, job, member, items)
    rivals = [other for other in job.leases.values() if other.items & items] if items - job.queue else []
    hold(term, lease)
    for rival in rivals:
        if not rival.presumed and not rival.revoked:
            older, newer = sorted((rival, lease), key=lambda each: each.holding.age)
            # The older run is further on, unless it is `no_overlap`: then it ran out before the newer began.
            revoke(term, older if job.document.no_overlap else newer)
    evict_at = member.record.evict_at
    if job.record.outcome or (evict_at is not None and evict_at <= term.clock):
        revoke(term, lease)


def _unreported(job: Job, holding: Holding) -> Ranges:
    # The list can be older than results that are already folded.
    return (holding.items & job.record.unsettled) - job.record.failed_under(holding.id)


def _end(term: Term, lease: Lease) -> None:
    detach(term, lease)
    lease.job.leases.pop(lease.id, None)
    if not lease.job.leases:
        lease.job.contested = NOTHING


def _claim(term: Term, job: Job, member: Member, slots: int) -> None:
    needs = job.document.needs
    member.used_millicpus += slots * needs.millicpus
    member.used_memory += slots * needs.memory
    job.slots[member.name] += slots
    if not job.slots[member.name]:
        del job.slots[member.name]
    term.backlog.charge(job.document.user or "", slots * needs.millicpus, term.now)
