"""Grants leases where the current event has made room.

Free slots are filled first, one at a time, so that the order among users is reconsidered after each.
Then a second lease is queued behind short items, so that their slots never wait for the leader.
"""

from meshd.leader.books import Job, Member, Slot
from meshd.leader.leasing import grants, waiting
from meshd.leader.leasing.retries import next_work
from meshd.leader.leasing.seating import Usher
from meshd.leader.term import Term
from meshd.leader.timers import Alarm
from meshd.scheduling.claims import claim_for
from meshd.scheduling.classes import SchedulingClass
from meshd.scheduling.lease_size import target_seconds, worth_queueing

# Filling a large fleet takes several events, so that beacons and heartbeats get their turn.
_MOST_SLOTS_AN_EVENT = 200
# Behind a longer lease, the wait for the leader is too small a part to be worth hiding.
_LONGEST_QUEUED_SECONDS = 1.0


def dispatch(term: Term) -> None:
    freed = sorted(filter(term.listening.__contains__, term.freed_members))
    term.freed_members.clear()
    term.stirred = False
    if roomy := {name for name in freed if term.members[name].room.free_millicpus > 0}:
        for shape in term.shapes.values():
            shape.hopeful |= roomy & shape.eligible
    usher, filled = Usher(term), dict.fromkeys(freed)
    for _ in range(_MOST_SLOTS_AN_EVENT):
        if (seating := usher.next()) is None:
            break
        grants.grant(term, seating)
        members = [member for member, _ in seating.claims]
        waiting.served(term, seating.job, members)
        for member in members:
            filled[member.name] = None
            if member.room.free_millicpus <= 0:
                for shape in term.backlog.kinds:
                    shape.hopeful.discard(member.name)
    else:
        term.timers.set(term.now, Alarm.DISPATCH)
        return
    for name in filled:
        _queue_second_leases(term, term.members[name])


def _queue_second_leases(term: Term, member: Member) -> None:
    target = target_seconds(term.slots_held)
    if member.standing.busy or member.strays or target > _LONGEST_QUEUED_SECONDS:
        return
    for slot in [each for each in member.slots.values() if len(each.leases) == 1]:
        job, batch = slot.job, slot.job.document.batch or 1
        if slot.leases[0].revoked or not worth_queueing(job.paces.get(member.name), batch, target):
            continue
        # The last few items are better left for whichever slot comes free first.
        if (
            _runs_on(term, job, member)
            and len(job.queue) > grants.pulling(job, member) * batch
            and _keeps(term, member, slot)
        ):
            work = next_work(job, member, term.members)
            if work and not work.isolated:
                grants.grant_behind(term, member, slot, work)


def _runs_on(term: Term, job: Job, member: Member) -> bool:
    held = job.record.outcome or job.held_back or job.unattended or term.adopting(job)
    return member.name in job.eligible and not held


def _keeps(term: Term, member: Member, slot: Slot) -> bool:
    """If a job that goes first could use what the slot holds, it is left to drain."""
    job, standing = slot.job, member.standing
    left = freed = member.room_without([slot])
    if member.reservation and waiting.yields(term, job, member):
        left = freed.setting_aside(member.reservation.claim, standing.devices)
    if not left.admits(slot.claim, standing.devices):
        return False
    turn, passed = term.turn(job), set[SchedulingClass]()
    for job_id in term.backlog.in_order(
        term.now, lambda shape: member.name in shape.eligible and shape not in passed
    ):
        other = term.jobs[job_id]
        if term.turn(other) >= turn:
            break
        # A gang or a model needs more than this member, and says so with a reservation.
        alone = other.document.gang_size == 1 and not other.document.model
        if alone and claim_for(other.shape.document, member.view, freed):
            return False
        passed.add(other.shape)
    return True
