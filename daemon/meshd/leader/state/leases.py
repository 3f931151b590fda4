"""The leader's account of who holds what: leases, the slots that they run in, and gangs.

Every unsettled item of an open job is pending or in a lease. A lease shrinks when its results are folded
or when its holder's heartbeat lists less, and it ends when nothing is left. `lease_states.py` has the states.
"""

from collections import Counter
from dataclasses import dataclass

from meshd.leader.state.agenda import Agenda
from meshd.leader.state.entities import Gang, Lease, Member, OpenJob, Slot
from meshd.leader.state.jobs import JobTable
from meshd.leader.state.journal import Journal
from meshd.leader.state.lease_states import ACTIVE, BREAKING_UP, GangState, LeaseState, checked
from meshd.leader.state.members import MemberTable
from meshd.leader.state.orders import OrderBook
from meshd.leader.state.queue import JobQueue
from meshd.scheduling.capacity import claim_of
from meshd.scheduling.shares import Holdings
from meshd_protocol.journal import Hosting, UnreportedRun
from meshd_protocol.messages import Epoch, Heartbeat, Holding
from meshd_protocol.ranges import NOTHING, Ranges
from meshd_protocol.resources import Claim, Part


@dataclass(eq=False)
class LeaseTable:
    _epoch: Epoch
    _journal: Journal
    _agenda: Agenda
    _orders: OrderBook
    _members: MemberTable
    _jobs: JobTable
    _queue: JobQueue

    def __post_init__(self) -> None:
        self.granted = 0
        self.slots_held = 0
        # The leader's own member, while it has leases that are not in the journal.
        self._unjournalled: Member | None = None

    @property
    def next_id(self) -> str:
        """The id of the next lease. A slot and a gang are named after their first lease."""
        return f"{self._epoch.token}-{self.granted + 1}"

    def grant(
        self,
        job: OpenJob,
        member: Member,
        items: Ranges,
        claim: Claim | None,
        slot: str | None,
        part: Part | None,
    ) -> Lease:
        """Makes a lease, in a new slot unless one is named."""
        holding = Holding(
            epoch=self._epoch,
            number=self.granted + 1,
            job=job.id,
            token=job.token,
            slot=slot or self.next_id,
            items=items,
            claim=claim,
            part=part,
            waiting=part is not None,
            granted_at=self._journal.clock,
        )
        self.granted += 1
        return self._add(LeaseState.GRANTED, holding, job, member, items)

    def restore_unconfirmed(self, member: Member) -> None:
        """Takes in the leases that the member journalled while it led."""
        for holding in member.record.hosting or ():
            if (job := self._jobs.find(holding.job, holding.token)) and (items := _unreported(job, holding)):
                self._add(LeaseState.UNCONFIRMED, holding, job, member, items)

    def reconcile(self, member: Member, heartbeat: Heartbeat) -> None:
        """Makes the member's leases agree with a heartbeat whose results have all been folded."""
        first, listed = member.reconciled is None, {holding.id: holding for holding in heartbeat.leases}
        for lease in list(member.leases.values()):
            if not first and (holding := listed.get(lease.id)):
                self._confirm(lease, holding)
            elif first or lease.serial <= heartbeat.serial:
                self.release(lease)
        orphans, member.orphans = member.orphans, []
        for holding in heartbeat.leases:
            if holding.id in orphans:
                member.orphans.append(holding.id)
            # Later on, a lease that is not in the table has ended: the heartbeat crossed its last result.
            elif (first or holding.id in member.lost_leases) and holding.id not in member.leases:
                self._adopt(member, holding)
        if member.lost_leases:
            # A member ignores orders that come after later ones.
            caught_up = heartbeat.serial >= member.serial
            member.lost_leases = set() if caught_up else member.lost_leases - listed.keys()
        member.reconciled = heartbeat.beat
        if orphans or first:
            self._agenda.ask_for_dispatch([member.name])
        if member.orphans or any(lease.state is LeaseState.REVOKED for lease in member.leases.values()):
            self._orders.notify(member)
        if not self._members.is_leader(member):
            if member.record.hosting is not None:
                self._journal.record(Hosting(member=member.name))
        elif first:
            # Only now is it known what the leader's own member brought from earlier epochs.
            self._unjournalled = member

    def add_items(self, job: OpenJob, items: Ranges) -> None:
        job.pending |= items
        self._agenda.ask_for_review(job)
        # Nothing else would offer these items to the slots that the job holds already.
        self._agenda.ask_for_dispatch(job.slots)

    def drop_settled(self, job: OpenJob, items: Ranges) -> None:
        """Takes items that the ledger has settled out of the pending ones."""
        job.pending -= items

    def shrink(self, lease: Lease, keep: Ranges) -> None:
        """Cuts a lease down to `keep`. The rest is pending again, unless it is settled or held elsewhere."""
        job, freed = lease.job, lease.items - keep
        lease.items &= keep
        if not lease.items:
            self._end(lease)
        if freed:
            job.pending |= uncontested(lease, freed - job.record.settled)
            self._agenda.ask_for_review(job)

    def release(self, lease: Lease) -> None:
        self.shrink(lease, NOTHING)

    def revoke(self, lease: Lease) -> None:
        """Tells the holder to stop. The items stay held until it says that they have."""
        if lease.state not in (LeaseState.REVOKED, LeaseState.EXPIRING):
            _move(lease, LeaseState.REVOKED)
            self._orders.notify(lease.member)
            self._changed(lease)

    def let_expire(self, lease: Lease) -> None:
        """Frees the slot of a lost member's `no_overlap` lease, and leaves its items held."""
        self._leave_slot(lease)
        _move(lease, LeaseState.EXPIRING)

    def orphan(self, lease: Lease) -> None:
        """Ends a lease of a job that has ended. The member's slot counts as used until it has stopped it."""
        if lease.state is not LeaseState.EXPIRING:
            lease.member.orphans.append(lease.id)
            self._orders.notify(lease.member)
        self.release(lease)

    def unreported(self, slot: Slot, until: float) -> UnreportedRun | None:
        """The run at the head of a slot as of `until`, if it has begun and its job is open."""
        lease, held = slot.leases[0], Holdings.of([slot.claim])
        if lease.holding.waiting or not lease.items or not self._jobs.is_open(slot.job):
            return None
        granted_at = lease.holding.granted_at
        began = lease.since if granted_at is None else self._journal.local_time(granted_at)
        return UnreportedRun(
            job=slot.job.id,
            lease=lease.id,
            position=lease.items.first,
            seconds=max(0.0, until - began),
            age=self._journal.now - until,
            millicpus=held.millicpus,
            device_millis=held.device_millis,
        )

    def forget_member(self, member: Member, held: list[Lease]) -> None:
        """Makes a lost member's next heartbeat a first one, whose leases are adopted."""
        member.lost_leases |= {*member.orphans, *(lease.id for lease in held)}
        member.reconciled, member.orphans = None, []

    def journal_own_leases(self) -> None:
        """Records the leases of the leader's own member, which usually dies with it and cannot report."""
        if me := self._unjournalled:
            self._unjournalled = None
            recorded = {each.id: each for each in me.record.hosting or ()}
            changed = [
                lease.holding.model_copy(update={"items": lease.items})
                for lease in me.leases.values()
                # A gang's part or a replica also changes as it starts.
                if not (known := recorded.pop(lease.id, None)) or known.items != lease.items or lease.port
            ]
            self._journal.record(Hosting(member=me.name, leases=changed, ended=list(recorded)))

    def take_changed_gangs(self, job: OpenJob) -> list[Gang]:
        changed, job.changed_gangs = job.changed_gangs, {}
        return [gang for gang in changed.values() if gang.state is not GangState.ENDED]

    def start_gang_if_ready(self, gang: Gang) -> None:
        """Starts a whole gang's waiting parts, once heartbeats have listed them all."""
        listed = all(lease.state in (LeaseState.HELD, LeaseState.STARTING) for lease in gang.parts.values())
        gang.started |= listed
        _move_gang(gang, GangState.RUNNING if gang.started else GangState.WAITING)
        for lease in gang.parts.values() if gang.started else ():
            if lease.holding.waiting and lease.state is LeaseState.HELD:
                _move(lease, LeaseState.STARTING)
                self._orders.start(lease)

    def break_gang(self, job: OpenJob, gang: Gang, *, interrupted: bool = False) -> None:
        """Has the gang's next review stop all its parts."""
        if interrupted or gang.state not in BREAKING_UP:
            _move_gang(gang, GangState.INTERRUPTED if interrupted else GangState.BROKEN)
        job.changed_gangs[gang.token] = gang
        self._agenda.ask_for_review(job)

    def end_gang(self, job: OpenJob, gang: Gang) -> None:
        _move_gang(gang, GangState.ENDED)
        del job.gangs[gang.token]
        job.running -= 1

    def validate(self) -> None:
        """Raises if the table contradicts itself. It is slow: the simulation calls it after every event."""
        slots = [(member, slot) for member in self._members.values() for slot in member.slots.values()]
        assert self.slots_held == len(slots), "slots_held is wrong"
        for member in self._members.values():
            self._validate_member(member)
        for job in self._jobs.values():
            _validate_job(job, [(member, slot) for member, slot in slots if slot.job is job])

    def _validate_member(self, member: Member) -> None:
        slots = member.slots.values()
        in_slots = {lease.id: lease for slot in slots for lease in slot.leases}
        assert in_slots == member.leases, f"{member.name} has a lease with no slot"
        assert all(slot.leases for slot in slots), f"{member.name} has an empty slot"
        left = member.capacity_without(slots)
        assert not any((left.used_millicpus, left.used_memory, left.ports)), f"{member.name} miscounts claims"
        for lease in member.leases.values():
            assert self._jobs.is_open(lease.job), f"{lease.id} outlives its job"
            assert lease.job.leases.get(lease.id) is lease, f"{lease.id} is unknown to its job"
            if lease.state is not LeaseState.REVOKED:
                heard = member.reconciled is not None
                assert (lease.state in ACTIVE) == heard, f"{lease.id}: {lease.state}"

    def _add(self, state: LeaseState, holding: Holding, job: OpenJob, member: Member, items: Ranges) -> Lease:
        holder, now = member.record.incarnation, self._journal.now
        lease = Lease(holding.id, job, member, holder, state, holding, items, now)
        job.contested |= items - job.pending
        job.pending -= items
        job.leases[lease.id] = member.leases[lease.id] = lease
        job.started = True
        if holding.slot not in member.slots:
            member.slots[holding.slot] = Slot(job, holding.claim or claim_of(job.document.needs))
            self._count_slot(member.slots[holding.slot], lease, 1)
        member.slots[holding.slot].leases.append(lease)
        if part := holding.part:
            if part.gang not in job.gangs:
                first = GangState.WAITING if state is LeaseState.GRANTED else GangState.ADOPTED
                job.gangs[part.gang] = Gang(part.gang, items, part.size, first)
                job.running += 1
            job.gangs[part.gang].parts[part.rank] = lease
        if state is not LeaseState.UNCONFIRMED and self._members.is_leader(member):
            self._unjournalled = member
        self._changed(lease)
        return lease

    def _confirm(self, lease: Lease, holding: Holding) -> None:
        """Takes in what a heartbeat lists of a known lease."""
        known, unlisted = lease.holding, lease.state is LeaseState.GRANTED
        if lease.state in (LeaseState.GRANTED, LeaseState.STARTING):
            _move(lease, LeaseState.HELD)
        # A part that still waits may have missed its start, which the gang's review repeats.
        news = (holding.ready, holding.idle) != (known.ready, known.idle)
        if lease.port and (unlisted or holding.waiting or known.waiting or news):
            lease.holding = holding
            self._changed(lease)
        if holding.items != lease.items:
            self.shrink(lease, holding.items)

    def _adopt(self, member: Member, holding: Holding) -> None:
        job = self._jobs.find(holding.job, holding.token)
        # The member's own account replaces the lease that was left to expire when it was lost.
        if job and (expiring := job.leases.get(holding.id)):
            self.release(expiring)
        if job is None or not (items := _unreported(job, holding)):
            member.orphans.append(holding.id)
            return
        # A gang's parts share their item. Which of two gangs goes on is settled when they are reviewed.
        overlaps = items - job.pending and not holding.part
        rivals = [other for other in job.leases.values() if other.items & items] if overlaps else []
        lease = self._add(LeaseState.HELD, holding, job, member, items)
        for rival in rivals:
            if rival.state not in (LeaseState.UNCONFIRMED, LeaseState.REVOKED):
                older, newer = sorted((rival, lease), key=lambda each: each.holding.age)
                # The older run is further on, but a `no_overlap` one ran out before the newer began.
                self.revoke(older if job.document.no_overlap else newer)
        evict_at = member.record.evict_at
        if job.record.outcome or (evict_at is not None and evict_at <= self._journal.clock):
            self.revoke(lease)

    def _end(self, lease: Lease) -> None:
        if lease.state is LeaseState.ENDED:
            return
        if lease.state is not LeaseState.EXPIRING:
            self._leave_slot(lease)
        _move(lease, LeaseState.ENDED)
        job = lease.job
        del job.leases[lease.id]
        if part := lease.holding.part:
            job.gangs[part.gang].parts.pop(part.rank, None)
            self._changed(lease)
        if not job.leases:
            job.contested = NOTHING

    def _leave_slot(self, lease: Lease) -> None:
        member, slot = lease.member, lease.member.slots[lease.holding.slot]
        del member.leases[lease.id]
        slot.leases.remove(lease)
        if slot.leases:
            slot.leases[0].since = self._journal.now
        else:
            del member.slots[lease.holding.slot]
            self._count_slot(slot, lease, -1)
        self._agenda.ask_for_review(lease.job)
        self._agenda.ask_for_dispatch([member.name])

    def _count_slot(self, slot: Slot, lease: Lease, sign: int) -> None:
        job, member = slot.job, lease.member
        if sign > 0:
            member.capacity.add(slot.claim)
        else:
            member.capacity.remove(slot.claim)
        self.slots_held += sign
        job.running += 0 if lease.holding.part else sign
        job.slots[member.name] += sign
        if not job.slots[member.name]:
            del job.slots[member.name]
        self._queue.charge(job, slot.claim, sign)

    def _changed(self, lease: Lease) -> None:
        """Asks for a review of the lease's job, and of its gang if it has one."""
        job = lease.job
        if part := lease.holding.part:
            gang = job.changed_gangs[part.gang] = job.gangs[part.gang]
            gang.started |= not lease.holding.waiting
        self._agenda.ask_for_review(job)


def uncontested(lease: Lease, items: Ranges) -> Ranges:
    """Those of `items` that no other lease holds."""
    if items & lease.job.contested:
        for other in lease.job.leases.values():
            if other is not lease and not (items := items - other.items):
                break
    return items


def _move(lease: Lease, to: LeaseState) -> None:
    lease.state = checked(lease.state, to)


def _move_gang(gang: Gang, to: GangState) -> None:
    gang.state = checked(gang.state, to)


def _unreported(job: OpenJob, holding: Holding) -> Ranges:
    """The listed items that have no result yet. The list can be older than results that are folded."""
    items = holding.items & Ranges.span(0, job.record.total)
    return items - job.record.settled - job.record.failed_under(holding.id)


def _validate_job(job: OpenJob, slots: list[tuple[Member, Slot]]) -> None:
    settled, leased = job.record.settled, Ranges.union(lease.items for lease in job.leases.values())
    assert not job.pending & settled, f"job {job.id} has settled items pending"
    assert not job.pending & leased, f"job {job.id} has leased items pending"
    every = Ranges.span(0, job.record.total)
    assert job.pending | leased | settled == every, f"job {job.id} lost items"
    assert job.slots == Counter(member.name for member, _ in slots), f"job {job.id} miscounts its slots"
    alone = sum(not slot.leases[0].holding.part for _, slot in slots)
    assert job.running == alone + len(job.gangs), f"job {job.id} miscounts what runs"
    for lease in job.leases.values():
        has_slot = lease.member.leases.get(lease.id) is lease
        assert lease.items, f"{lease.id} is empty"
        assert lease.state is not LeaseState.ENDED, f"{lease.id} has ended"
        assert has_slot != (lease.state is LeaseState.EXPIRING), f"{lease.id} is {lease.state}"
        if part := lease.holding.part:
            assert job.gangs[part.gang].parts[part.rank] is lease, f"{lease.id} is not in its gang"
    for gang in job.gangs.values():
        assert gang.started or gang.state is not GangState.RUNNING, f"gang {gang.token} runs unstarted"
