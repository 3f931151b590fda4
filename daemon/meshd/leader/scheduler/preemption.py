"""Evicts preemptible items for a higher priority, for a user far below their share, or for a called service.

Three things keep it from thrashing. Nothing is evicted unless that makes room for a whole item. Slots that
are stopping already count as free. An item first runs for a time, which doubles with each of its evictions.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import islice

from meshd.leader.state.entities import Member, OpenJob, Slot
from meshd.leader.state.leader_state import LeaderState
from meshd.leader.state.lease_states import LeaseState
from meshd.leader.workloads.registry import Workloads
from meshd.scheduling.capacity import Capacity, claim_for
from meshd.scheduling.classes import SchedulingClass
from meshd.scheduling.shares import Holdings, far_below
from meshd_protocol.resources import Claim

RUN_BEFORE_PRIORITY, RUN_BEFORE_SHARE = 1.0, 5.0
_MAX_DOUBLINGS = 7
# These bound the work of one review.
_MAX_ITEMS, _MAX_MEMBERS = 32, 64


@dataclass(frozen=True)
class _Room:
    """A claim on a member, and the slots that have to end for it."""

    member: Member
    claim: Claim
    victims: list[Slot]


@dataclass(eq=False)
class Preemption:
    """One review. It plays through the grants that would follow, so that no room is counted twice."""

    _state: LeaderState
    _workloads: Workloads
    _capacities: dict[Member, Capacity] = field(default_factory=dict)
    # By user, how their standing will have changed; by owner, what more they will hold.
    _standings: Counter[str] = field(default_factory=Counter)
    _planned: dict[str | None, Holdings] = field(default_factory=dict)

    def run(self) -> None:
        state, left = self._state, _MAX_ITEMS
        hosts = {name for job in state.jobs.preemptible.values() for name in job.slots}
        if not hosts or state.members.awaited:
            return
        for job in state.jobs.preemptible.values():
            for lease in (each for each in job.leases.values() if each.state is LeaseState.REVOKED):
                if (slot := lease.member.slots[lease.holding.slot]).leases[0] is lease:
                    self._standings[job.user] -= _weight(slot)
        passed: set[SchedulingClass] = set()
        # A list, since a reservation changes the queue.
        firsts = state.queue.in_order(lambda each: not hosts.isdisjoint(each.eligible))
        for job in list(islice(firsts, 8 * _MAX_ITEMS)):
            for _ in range(self._wanted(job)):
                if not left or job.scheduling_class in passed:
                    break
                left -= 1
                if not self._make_room(job, hosts):
                    passed.add(job.scheduling_class)

    def _wanted(self, job: OpenJob) -> int:
        """How many more items the job would start. Which hosts make a slice is not known here."""
        workload = self._workloads[job]
        if job.document.slice_type:
            return 0
        cap = job.document.max_parallel or _MAX_ITEMS + job.running
        # A search for a placement is slow, and one replica is enough to answer a call.
        most = 1 if workload.places_itself or workload.called else _MAX_ITEMS
        return min(len(workload.leasable), cap - job.running, most)

    def _make_room(self, job: OpenJob, hosts: set[str]) -> bool:
        state, size, claims = self._state, job.document.gang_size, dict[Member, Claim]()
        names = sorted(job.eligible & hosts)[:_MAX_MEMBERS]
        if self._workloads[job].places_itself:
            claims = self._placement(job, names + sorted(job.eligible - hosts)[:_MAX_MEMBERS])
            names, size = [member.name for member in claims], len(claims) or 1
        elif size > 1:
            names += sorted(job.scheduling_class.may_fit - hosts)[:size]
        members = filter(self._workloads[job].has_work_for, map(state.members.__getitem__, names))
        found = filter(None, (self._room_on(each, job, Counter(), claims.get(each)) for each in members))
        rooms, taken = list[_Room](), Counter[str]()
        for candidate in sorted(found, key=self._cost):
            # Again, since what the earlier parts take lowers their victims' standing.
            if len(rooms) < size and (
                room := self._room_on(candidate.member, job, taken, claims.get(candidate.member))
            ):
                rooms.append(room)
                for slot in room.victims:
                    taken[slot.job.user] += _weight(slot)
        more = Holdings.of(room.claim for room in rooms)
        planned = self._planned.get(job.owner, Holdings()) + more
        if len(rooms) < size or state.people.claim_excess(job.owner, planned):
            return False
        self._planned[job.owner] = planned
        self._standings[job.user] += more.weight
        self._standings.subtract(taken)
        self._evict(job, rooms)
        return True

    def _placement(self, job: OpenJob, names: list[str]) -> dict[Member, Claim]:
        """Where the job would go with no eviction, or else if all that may give way to it did."""
        members, queue = [self._state.members[name] for name in names], self._state.queue
        now = {each: self._capacity(each) for each in members}
        emptied = {each: capacity.copy() for each, capacity in now.items()}
        victims = [
            (each, slot)
            for each in members
            for slot in each.slots.values()
            if self._is_preemptible(slot, job)
        ]
        for member, slot in victims:
            emptied[member].remove(slot.claim)
        for capacities in (now, emptied) if victims else ():
            free = {
                each.name: queue.capacity_for(job, each, capacity) for each, capacity in capacities.items()
            }
            if found := self._workloads[job].placement_within(free):
                return {each.member: each.claim for each in found}
        return {}

    def _evict(self, job: OpenJob, rooms: list[_Room]) -> None:
        state, called = self._state, self._workloads[job].called
        for room in rooms:
            capacity = self._capacity(room.member)
            for slot in room.victims:
                capacity.remove(slot.claim)
                why = (
                    "a higher priority"
                    if _outranks(job, slot.job)
                    else "a call"
                    if called
                    else "a fair share"
                )
                where = {"job": slot.job.id, "user": slot.job.user or None, "member": room.member.name}
                state.journal.log("info", "item preempted", **where, for_job=job.id, why=why)
                for lease in list(slot.leases):
                    state.leases.revoke(lease)
            capacity.add(room.claim)
        victims = sum(len(room.victims) for room in rooms)
        # Otherwise the first victim to stop would get its slot back while the others are stopping.
        if job.entry and (victims > 1 or (victims and (called or len(rooms) > 1))):
            state.queue.reserve(job, job.entry, {room.member: room.claim for room in rooms}, outsized=True)

    def _room_on(
        self, member: Member, job: OpenJob, taken: Counter[str], fixed: Claim | None
    ) -> _Room | None:
        """Finds the fewest slots whose end lets the job fit. Low priorities and young runs go first."""
        capacity, victims, taken = self._capacity(member).copy(), [], taken.copy()
        slots = [slot for slot in member.slots.values() if self._is_preemptible(slot, job)]
        slots.sort(key=lambda slot: (-slot.job.document.priority, slot.leases[0].since))
        while not self._claim(job, member, capacity, fixed):
            if not slots:
                return None
            victims.append(slots.pop())
            capacity.remove(victims[-1].claim)
        # A slot that holds only CPUs is no use to a job that waits for a device.
        for slot in victims[::-1]:
            capacity.add(slot.claim)
            if self._claim(job, member, capacity, fixed):
                victims.remove(slot)
            else:
                capacity.remove(slot.claim)
        for slot in victims:
            taken[slot.job.user] += _weight(slot)
        if not all(self._yields(slot, job, taken[slot.job.user]) for slot in victims):
            return None
        claim = self._claim(job, member, capacity, fixed)
        return _Room(member, claim, victims) if claim else None

    def _claim(self, job: OpenJob, member: Member, capacity: Capacity, fixed: Claim | None) -> Claim | None:
        free = self._state.queue.capacity_for(job, member, capacity)
        if fixed:
            return fixed if free.admits(fixed, member.profile.devices) else None
        return claim_for(job.scheduling_class.document, member.view, free)

    def _is_preemptible(self, slot: Slot, job: OpenJob) -> bool:
        victim, lease = slot.job, slot.leases[0]
        if victim.id not in self._state.jobs.preemptible or lease.state is LeaseState.REVOKED:
            return False
        evictions = (each.evictions for each in victim.record.retries if each.items & lease.items)
        first = RUN_BEFORE_PRIORITY if _outranks(job, victim) else RUN_BEFORE_SHARE
        ripe = self._state.now - lease.since >= first * 2 ** min(max(evictions, default=0), _MAX_DOUBLINGS)
        return (ripe or self._workloads[job].called) and self._yields(slot, job, _weight(slot))

    def _yields(self, slot: Slot, job: OpenJob, taken: int) -> bool:
        """Whether the slot gives way to the job, if its user is to lose `taken` in all."""
        if job.document.priority != slot.job.document.priority:
            return _outranks(job, slot.job)
        if self._workloads[job].called:
            return True
        taker, giver = (
            self._state.queue.standing(user) + self._standings[user] for user in (job.user, slot.job.user)
        )
        return job.user != slot.job.user and far_below(
            taker, Holdings.least_for(job.document).weight, giver - taken
        )

    def _capacity(self, member: Member) -> Capacity:
        if member not in self._capacities:
            stopping = (each for each in member.slots.values() if each.leases[0].state is LeaseState.REVOKED)
            self._capacities[member] = member.capacity_without(stopping)
        return self._capacities[member]

    def _cost(self, room: _Room) -> tuple[int, int, float]:
        priority = max((slot.job.document.priority for slot in room.victims), default=-(2**62))
        return (
            priority,
            len(room.victims),
            sum(self._state.now - slot.leases[0].since for slot in room.victims),
        )


def _outranks(job: OpenJob, victim: OpenJob) -> bool:
    return job.document.priority > victim.document.priority


def _weight(slot: Slot) -> int:
    """What its user stops holding when it is evicted. A gang's parts all stop with it."""
    part = slot.leases[0].holding.part
    return Holdings.of([slot.claim]).weight * (part.size if part else 1)
