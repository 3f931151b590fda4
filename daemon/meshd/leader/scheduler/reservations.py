"""Holds members for a job that needs more than a slot's end frees, so that small items cannot starve it.

A reservation is not a claim. It binds only the jobs that go after its own, it covers a whole gang or
nothing, and a job that goes earlier can take it over. So no two jobs can wait for each other.
"""

from meshd.leader.state.agenda import Timer
from meshd.leader.state.entities import QueueEntry
from meshd.leader.state.leader_state import LeaderState
from meshd.leader.workloads.base import Workload
from meshd.leader.workloads.registry import Workloads
from meshd.scheduling.classes import SchedulingClass

# An outsized job that has run nothing for this long goes before the others of its priority.
OVERDUE_SECONDS = 3.0
_PERIOD = 0.5
# These ration the searches, so that together they take a small share of the leader's time.
_SECONDS_A_MEMBER = 0.005
_SECONDS_A_CLASS = 0.2


def review_reservations(state: LeaderState, workloads: Workloads) -> None:
    """Looks at the first waiting job of each class. The others of that class can only start after it."""
    firsts: dict[SchedulingClass, Workload] = {}
    for job in state.queue.in_order(lambda kind: kind not in firsts):
        firsts[job.scheduling_class] = workloads[job]
    for workload in firsts.values():
        if workload.job.entry:
            _review(state, workload, workload.job.entry)
    if firsts:
        # The order changes with time, and with it whom a reservation binds.
        state.agenda.ask_for_dispatch(state.queue.reserved)
        state.timers.set(state.now + _PERIOD, state.agenda.ask_for_reservations, Timer.RESERVE)


def _review(state: LeaderState, workload: Workload, entry: QueueEntry) -> None:
    job, kind, queue = workload.job, workload.job.scheduling_class, state.queue
    if not all(member.name in job.eligible for member in entry.reserved):
        queue.unreserve(entry)
    if state.now >= kind.reserve_at and (not entry.reserved or state.now >= entry.review_at):
        pause = _SECONDS_A_MEMBER * len(job.eligible) + _SECONDS_A_CLASS * len(queue.classes)
        kind.reserve_at = state.now + pause
        members = [state.members[name] for name in job.eligible]
        members.sort(key=lambda each: (-each.capacity.free_millicpus, each.name))
        targets = workload.reservation_targets(
            each for each in members if not queue.binding_reservation(job, each)
        )
        outsized = not all(target.one_suffices for target in targets)
        queue.reserve(job, entry, {target.member: target.claim for target in targets}, outsized=outsized)
        if not targets:
            queue.set_overdue(job, workload.likeness(), overdue=False)
    if entry.outsized and workload.starving and state.now >= entry.since + OVERDUE_SECONDS:
        queue.set_overdue(job, workload.likeness(), overdue=True)
