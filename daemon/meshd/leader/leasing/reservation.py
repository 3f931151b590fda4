"""Holds members for a job that needs more than a slot's end frees, so that small items cannot starve it.

A reservation is not a claim. It binds only the jobs that go after its own, it covers a whole gang or
nothing, and a job that goes earlier can take it over. So no two jobs can wait for each other.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from meshd.leader.books import Job, Member, Reservation, Slot, Wait
from meshd.leader.jobs import models
from meshd.leader.leasing import waiting
from meshd.leader.term import Term
from meshd.leader.timers import Alarm
from meshd.scheduling.claims import claim_for
from meshd.scheduling.classes import SchedulingClass
from meshd.scheduling.gangs import seated
from meshd_protocol.claims import Claim

# An outsized job that has run nothing for this long goes before the others of its priority.
OVERDUE_SECONDS = 3.0
_PERIOD = 0.5
_FIRST_PATIENCE = 5.0
# These ration the searches, so that together they take a small share of the leader's time.
_SECONDS_A_MEMBER = 0.005
_SECONDS_A_SHAPE = 0.2
# How many members are compared, beyond those needed.
_CHOICE = 16


@dataclass(frozen=True)
class _Target:
    member: Member
    claim: Claim
    # The age of the oldest lease that has to end. What has run long is likely to go on.
    cost: float = 0
    # Whether the end of that one slot alone would make room, and whether the end of any would.
    some_suffice: bool = False
    all_suffice: bool = False


def review(term: Term) -> None:
    """Looks at the first job of each shape. The others of that shape can only start after it."""
    term.unreviewed = False
    seen: set[SchedulingClass] = set()
    firsts = []
    for job_id in term.backlog.in_order(term.now, lambda shape: shape not in seen):
        firsts.append(job := term.jobs[job_id])
        seen.add(job.shape)
    for job in firsts:
        if job.wait:
            _review(term, job, job.wait)
    if firsts:
        # Turns change with time, and with them whom a reservation binds.
        term.freed_members |= term.reserved
        term.stirred = True
        term.timers.set(term.now + _PERIOD, Alarm.RESERVE)


def _review(term: Term, job: Job, wait: Wait) -> None:
    if not all(member.name in job.eligible for member in wait.reserved):
        waiting.unreserve(term, wait)
    if term.now >= job.shape.reserve_at and (not wait.reserved or term.now >= wait.review_at):
        pause = _SECONDS_A_MEMBER * len(job.eligible) + _SECONDS_A_SHAPE * len(term.backlog.kinds)
        job.shape.reserve_at = term.now + pause
        _reserve(term, job, wait)
    starved = (job.document.service or not job.running) and term.now >= wait.since + OVERDUE_SECONDS
    if starved and wait.outsized and not wait.overdue:
        wait.overdue = True
        waiting.enlist(term, job)


def _reserve(term: Term, job: Job, wait: Wait) -> None:
    targets = _targets(term, job)
    waiting.unreserve(term, wait)
    for target in targets:
        if (held := target.member.reservation) and held.job.wait:
            waiting.unreserve(term, held.job.wait)
        target.member.reservation = Reservation(job, target.claim)
        term.reserved.add(target.member.name)
    wait.reserved = [target.member for target in targets]
    if targets:
        wait.outsized = not all(target.some_suffice for target in targets) or job.document.gang_size > 1
        # Each move throws away some draining. Doubling makes sure that one of them lasts long enough.
        wait.patience = 2 * wait.patience or _FIRST_PATIENCE
        wait.review_at = term.now + wait.patience
    elif wait.overdue:
        wait.overdue = False
        waiting.enlist(term, job)


def _targets(term: Term, job: Job) -> list[_Target]:
    document = job.document
    members = sorted(
        map(term.members.__getitem__, job.eligible), key=lambda m: (-m.room.free_millicpus, m.name)
    )
    open_to_it = (each for each in members if not (waiting.yields(term, job, each) or _portless(job, each)))
    if document.model:
        drained = {member.name: member.room_without(_passing(job, member)) for member in open_to_it}
        seats = models.place(term, job, drained)
        return [_Target(member, claim) for member, claim in seats.claims] if seats else []
    found: Iterator[_Target] = filter(None, (_target(term, job, member) for member in open_to_it))
    # A job that is already served takes members over at a rising rate.
    count = (
        document.gang_size if document.gang_size > 1 else min(len(job.queue), max(1, job.running), _CHOICE)
    )
    some = list(found if document.slice_type else islice(found, count + _CHOICE))
    some.sort(key=lambda target: target.cost)
    if document.gang_size > 1:
        by_name = {target.member.name: target for target in some}
        return [
            by_name[view.name] for view in seated(document, (each.member.standing for each in some)) or ()
        ]
    if all(target.all_suffice for target in some):
        return []
    return some[:count]


def _target(term: Term, job: Job, member: Member) -> _Target | None:
    """What the job would claim there once the fewest and youngest slots have ended."""
    document, view, room = job.shape.document, member.view, member.room.copy()
    if claim := claim_for(document, view, room):
        return _Target(member, claim, 0, some_suffice=True, all_suffice=True)
    slots = sorted(_passing(job, member), key=lambda slot: -slot.leases[0].since)
    kinds = {_kind(slot): slot.claim for slot in slots}
    suffice = {}
    for kind, ended in kinds.items():
        room.remove(ended)
        suffice[kind] = claim_for(document, view, room) is not None
        room.add(ended)
    for slot in slots:
        room.remove(slot.claim)
        if claim := claim_for(document, view, room):
            cost = term.now - slot.leases[0].since
            return _Target(member, claim, cost, suffice[_kind(slot)], all(suffice.values()))
    return None


def _kind(slot: Slot) -> tuple[object, ...]:
    return slot.job.shape, *(each.key for each in slot.claim.devices)


def _passing(job: Job, member: Member) -> list[Slot]:
    """The slots that are worth waiting for. A replica never ends, and the job's own would gain it nothing."""
    return [slot for slot in member.slots.values() if slot.job is not job and not slot.job.document.service]


def _portless(job: Job, member: Member) -> bool:
    """The job needs a port, and replicas hold them all."""
    replicas = (slot.job.document.service for slot in member.slots.values())
    return job.document.needs_port and sum(replicas) >= len(member.ports)
