"""Grants leases where the current event has made room.

Free slots are filled first, one at a time, so that the order among users is reconsidered after each.
Then a second lease is queued behind short items, so that their slots never wait for the leader.
"""

from meshd.leader.scheduler.preemption import Preemption
from meshd.leader.state.agenda import Timer
from meshd.leader.state.entities import Member, OpenJob, QueueEntry, Slot
from meshd.leader.state.leader_state import LeaderState
from meshd.leader.state.lease_states import LeaseState
from meshd.leader.workloads.base import Workload
from meshd.leader.workloads.placer import Placer
from meshd.leader.workloads.registry import Workloads
from meshd.scheduling.capacity import claim_for
from meshd.scheduling.classes import SchedulingClass
from meshd.scheduling.lease_size import target_seconds
from meshd.scheduling.shares import Holdings

# Filling a large fleet takes several events, so that beacons and heartbeats get their turn.
_MAX_SLOTS_AN_EVENT = 200
# Behind a longer lease, the wait for the leader is too small a part to be worth hiding.
_MAX_PREFETCH_SECONDS = 1.0
# An outsized job that has run nothing for this long goes before the others of its priority.
OVERDUE_SECONDS = 3.0
_PERIOD = 0.5
# These ration the searches, so that together they take a small share of the leader's time.
_SECONDS_A_MEMBER = 0.005
_SECONDS_A_CLASS = 0.2


class Scheduler:
    def __init__(self, state: LeaderState, workloads: Workloads) -> None:
        self._state = state
        self._workloads = workloads
        self._placer = Placer(state)

    @property
    def pausing(self) -> bool:
        """Whether a dispatch was cut short, and goes on at the next tick."""
        return self._state.timers.is_set(Timer.DISPATCH)

    def update_queue(self, job: OpenJob) -> None:
        """Puts the job in the queue if it could start an item now, and else takes it out."""
        workload = self._workloads[job]
        startable = job.scheduling_class.viable and not (job.blockers or job.at_cap or self._is_held(job))
        if startable and workload.leasable:
            self._state.queue.add(job, workload.retry_group())
            if workload.called:
                self._state.queue.set_overdue(job, workload.retry_group(), overdue=True)
        else:
            self._state.queue.remove(job)
            workload.on_unqueued()

    def dispatch(self) -> None:
        state = self._state
        freed = sorted(filter(state.members.up.__contains__, state.agenda.take_freed_members()))
        if roomy := {name for name in freed if state.members[name].capacity.free_millicpus > 0}:
            for scheduling_class in state.eligibility.classes.values():
                scheduling_class.may_fit |= roomy & scheduling_class.eligible
        self._placer.begin_dispatch()
        filled = dict.fromkeys(freed)
        for _ in range(_MAX_SLOTS_AN_EVENT):
            if not (members := self._grant_next_slot()):
                break
            for member in members:
                filled[member.name] = None
                if member.capacity.free_millicpus <= 0:
                    for scheduling_class in state.queue.classes:
                        scheduling_class.may_fit.discard(member.name)
        else:
            state.timers.set(state.now, state.agenda.ask_for_dispatch, Timer.DISPATCH)
            return
        for name in filled:
            self._prefetch(state.members[name])

    def _grant_next_slot(self) -> list[Member]:
        """Gives a slot to the first waiting job that fits somewhere, and returns the slot's members."""
        queue, full = self._state.queue, self._placer.full
        wanted = {each for each in queue.classes if each.may_fit} - full
        for job in queue.in_order(wanted.__contains__) if wanted else ():
            workload = self._workloads[job]
            if workload.over_limit():
                self._placer.give_up(job)
            elif members := workload.grant_slot(self._placer):
                if job.at_cap or not workload.leasable:
                    queue.remove(job)
                else:
                    queue.served(job, members)
                    if job.entry and job.entry.overdue:
                        queue.set_overdue(job, workload.retry_group(), overdue=False)
                return members
            if job.scheduling_class in full:
                wanted.remove(job.scheduling_class)
                if not wanted:
                    break
        return []

    def _prefetch(self, member: Member) -> None:
        long_leases = target_seconds(self._state.leases.slots_held) > _MAX_PREFETCH_SECONDS
        if member.profile.busy or member.orphans or long_leases:
            return
        for slot in [each for each in member.slots.values() if len(each.leases) == 1]:
            job, workload = slot.job, self._workloads[slot.job]
            if (
                slot.leases[0].state is not LeaseState.REVOKED
                and workload.wants_prefetch(member)
                and member.name in job.eligible
                and not self._is_held(job)
                and self._may_keep(member, slot)
            ):
                workload.prefetch(member, slot)

    def _is_held(self, job: OpenJob) -> bool:
        held = job.record.outcome or job.record.hold or job.held_back or job.unattended
        return bool(held or self._state.jobs.adopting(job))

    def _may_keep(self, member: Member, slot: Slot) -> bool:
        """Whether the slot may go on. It is left to drain if a job that goes first could use its claim."""
        queue, freed = self._state.queue, member.capacity_without([slot])
        over_cap = slot.job.running > (slot.job.document.max_parallel or slot.job.running)
        if over_cap or self._state.people.claim_excess(slot.job.owner, Holdings()):
            return False
        if not queue.capacity_for(slot.job, member, freed).admits(slot.claim, member.profile.devices):
            return False
        own_key, passed = queue.key(slot.job), set[SchedulingClass]()
        for other in queue.in_order(lambda each: member.name in each.eligible and each not in passed):
            if queue.key(other) >= own_key:
                break
            # A job that needs more than this member says so with a reservation.
            document = other.scheduling_class.document
            workload = self._workloads[other]
            may_start = other.owner == slot.job.owner or not workload.over_limit()
            if may_start and workload.fits_one_member and claim_for(document, member.view, freed):
                return False
            passed.add(other.scheduling_class)
        return True


def review_reservations(state: LeaderState, workloads: Workloads) -> None:
    """Holds members for a job that needs more than a slot's end frees, so that small items cannot starve it.

    A reservation is not a claim. It binds only the jobs that go after its own, it covers a whole gang or
    nothing, and a job that goes earlier can take it over. So no two jobs can wait for each other.
    """
    firsts: dict[SchedulingClass, Workload] = {}
    for job in state.queue.in_order(lambda each: each not in firsts):
        firsts[job.scheduling_class] = workloads[job]
    for workload in firsts.values():
        if workload.job.entry:
            _review(state, workload, workload.job.entry)
    if firsts:
        Preemption(state, workloads).run()
        # The order changes with time, and with it whom a reservation binds.
        state.agenda.ask_for_dispatch(state.queue.reserved)
        state.timers.set(state.now + _PERIOD, state.agenda.ask_for_reservations, Timer.RESERVE)


def _review(state: LeaderState, workload: Workload, entry: QueueEntry) -> None:
    job, scheduling_class, queue = workload.job, workload.job.scheduling_class, state.queue
    if workload.over_limit():
        queue.unreserve(entry)
        return
    if not all(member.name in job.eligible for member in entry.reserved):
        queue.unreserve(entry)
    if state.now >= scheduling_class.reserve_at and (not entry.reserved or state.now >= entry.review_at):
        pause = _SECONDS_A_MEMBER * len(job.eligible) + _SECONDS_A_CLASS * len(queue.classes)
        scheduling_class.reserve_at = state.now + pause
        members = [state.members[name] for name in job.eligible]
        members.sort(key=lambda each: (-each.capacity.free_millicpus, each.name))
        unbound = (each for each in members if not queue.binding_reservation(job, each))
        targets = workload.reservation_targets(unbound)
        outsized = not all(target.one_suffices for target in targets)
        queue.reserve(job, entry, {target.member: target.claim for target in targets}, outsized=outsized)
        if not targets and not workload.called:
            queue.set_overdue(job, workload.retry_group(), overdue=False)
    if entry.outsized and workload.starving and state.now >= entry.since + OVERDUE_SECONDS:
        queue.set_overdue(job, workload.retry_group(), overdue=True)
