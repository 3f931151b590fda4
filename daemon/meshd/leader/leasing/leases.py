"""The leader's account of who holds what.

Every unsettled item of an open job is in its queue or in a lease. A lease shrinks when its results are
folded or when its holder's heartbeat lists less, and it ends when nothing is left.
"""

from meshd.leader.books import Gang, Job, Lease, Member, Slot
from meshd.leader.term import Term
from meshd.scheduling.capacity import claim_of
from meshd_protocol.claims import WHOLE
from meshd_protocol.messages import Heartbeat, Holding
from meshd_protocol.ranges import NOTHING, Ranges

# In a user's share of the fleet, a whole device counts as this many CPUs.
_CPUS_A_DEVICE = 8


def hold(term: Term, lease: Lease) -> None:
    job, member = lease.job, lease.member
    job.contested |= lease.items - job.queue
    job.queue -= lease.items
    job.leases[lease.id] = member.leases[lease.id] = lease
    job.started = True
    if lease.holding.slot not in member.slots:
        slot = member.slots[lease.holding.slot] = Slot(
            job, lease.holding.claim or claim_of(job.document.needs)
        )
        _count(term, slot, lease, 1)
    member.slots[lease.holding.slot].leases.append(lease)
    lease.since = term.now
    if part := lease.holding.part:
        if part.gang not in job.gangs:
            adopted = lease.listed or lease.presumed
            job.gangs[part.gang] = Gang(part.gang, lease.items, part.size, adopted=adopted)
            job.running += 1
        job.gangs[part.gang].parts[part.rank] = lease
        _stir_gang(term, lease)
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
            if other is not lease and not (items := items - other.items):
                break
    return items


def revoke(term: Term, lease: Lease) -> None:
    """Its items stay held until the member says that they have stopped."""
    if not lease.revoked:
        lease.revoked = True
        term.draft(lease.member)
        term.touch(lease.job)
        _stir_gang(term, lease)


def detach(term: Term, lease: Lease) -> None:
    """Frees the slot and leaves the items held."""
    member = lease.member
    if member.leases.get(lease.id) is lease:
        del member.leases[lease.id]
        slot = member.slots[lease.holding.slot]
        slot.leases.remove(lease)
        if not slot.leases:
            del member.slots[lease.holding.slot]
            _count(term, slot, lease, -1)
        else:
            slot.leases[0].since = term.now
        term.touch(lease.job)
        term.freed_members.add(member.name)


def reconcile(term: Term, member: Member, heartbeat: Heartbeat) -> None:
    """Believes a heartbeat whose results have all been folded."""
    listed = {holding.id: holding for holding in heartbeat.leases}
    for lease in list(member.leases.values()):
        if lease.presumed:
            release(term, lease)
        elif holding := listed.get(lease.id):
            if holding.claim and holding.claim.port:
                _hear(term, lease, holding)
            if holding.items != lease.items:
                shrink(term, lease, holding.items)
        elif lease.serial <= heartbeat.serial:
            release(term, lease)
    strays, member.strays = member.strays, []
    for holding in heartbeat.leases:
        if holding.id in strays:
            member.strays.append(holding.id)
        # Later on, a lease that is not on the books has ended: the heartbeat crossed its last result.
        elif member.reconciled is None and holding.id not in member.leases:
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
    lease = Lease(holding, job, member, items, listed=True)
    # A gang's parts share their item. Which of two gangs goes on is settled when they are reviewed.
    overlaps = items - job.queue and not holding.part
    rivals = [other for other in job.leases.values() if other.items & items] if overlaps else []
    hold(term, lease)
    for rival in rivals:
        if not rival.presumed and not rival.revoked:
            older, newer = sorted((rival, lease), key=lambda each: each.holding.age)
            # The older run is further on, unless it is `no_overlap`: then it ran out before the newer began.
            revoke(term, older if job.document.no_overlap else newer)
    evict_at = member.record.evict_at
    if job.record.outcome or (evict_at is not None and evict_at <= term.clock):
        revoke(term, lease)


def _hear(term: Term, lease: Lease, holding: Holding) -> None:
    known = lease.holding
    # A part that still waits may have missed its start, which the gang's review repeats.
    if not lease.listed or holding.waiting or known.waiting or holding.ready != known.ready:
        lease.holding, lease.listed, lease.told = holding, True, False
        term.touch(lease.job)
        _stir_gang(term, lease)


def _stir_gang(term: Term, lease: Lease) -> None:
    if (part := lease.holding.part) and (gang := lease.job.gangs.get(part.gang)):
        gang.started |= not lease.holding.waiting
        lease.job.changed_gangs[gang.token] = gang
        term.touch(lease.job)


def _unreported(job: Job, holding: Holding) -> Ranges:
    # The list can be older than results that are already folded.
    record = job.record
    items = holding.items & Ranges.span(0, record.admitted.total)
    return items - record.settled - record.failed_under(holding.id)


def _end(term: Term, lease: Lease) -> None:
    detach(term, lease)
    lease.job.leases.pop(lease.id, None)
    if (part := lease.holding.part) and (gang := lease.job.gangs.get(part.gang)):
        gang.parts.pop(part.rank, None)
        _stir_gang(term, lease)
    if not lease.job.leases:
        lease.job.contested = NOTHING


def _count(term: Term, slot: Slot, lease: Lease, sign: int) -> None:
    job, member, claim = slot.job, lease.member, slot.claim
    member.room.add(claim) if sign > 0 else member.room.remove(claim)
    term.slots_held += sign
    job.running += 0 if lease.holding.part else sign
    job.slots[member.name] += sign
    if not job.slots[member.name]:
        del job.slots[member.name]
    devices = sum(each.millis or WHOLE // 2 for each in claim.devices)
    term.backlog.charge(
        job.document.user or "", sign * (claim.millicpus + _CPUS_A_DEVICE * devices), term.now
    )
