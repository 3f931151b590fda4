"""Finds the members that a job fits on, best first. Every workload places its slots with this."""

from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from itertools import islice

from cachetools import FIFOCache

from meshd.leader.state.entities import Member, OpenJob, Slot
from meshd.leader.state.leader_state import LeaderState
from meshd.scheduling.capacity import claim_for
from meshd.scheduling.classes import SchedulingClass
from meshd.scheduling.score import ranked
from meshd_protocol.job import JobDocument
from meshd_protocol.resources import Claim

# Up to this many members get an exact order. More are taken a few at a time from a rough one.
_MAX_EXACT = 16
_FEW = 4
_ROUGH_SECONDS = 1.0
_MAX_ROUGH_ORDERS = 32


@dataclass(frozen=True)
class Placement:
    """A member, and what one slot would claim there."""

    member: Member
    claim: Claim


class Placer:
    """Chooses members for jobs. During one dispatch, it caches which classes fit nowhere."""

    def __init__(self, state: LeaderState) -> None:
        self._state = state
        self.full: set[SchedulingClass] = set()
        # By job id. No score changes during a dispatch, so the best member is the best until it is full.
        self._last: dict[int, Member] = {}
        # By preferences: when it was made, and every member by the terms that do not depend on the program.
        self._rough = FIFOCache[frozenset[tuple[str, str]], tuple[float, list[str]]](_MAX_ROUGH_ORDERS)

    def begin_dispatch(self) -> None:
        self.full.clear()
        self._last.clear()

    def give_up(self, job: OpenJob) -> None:
        """Passes over the job's whole class for the rest of this dispatch."""
        self.full.add(job.scheduling_class)

    def prefer(self, job: OpenJob, member: Member) -> None:
        """Offers this member first for the job's next slot in this dispatch."""
        self._last[job.id] = member

    def best_first(
        self, job: OpenJob, names: Set[str] | None = None, usable: Callable[[Member], bool] = lambda _: True
    ) -> Iterator[Placement]:
        """Yields the members, of `names` or all, where another slot fits. `usable` binds its whole class."""
        members, may_fit = self._state.members, job.scheduling_class.may_fit
        last = self._last.get(job.id)
        if last and last.name in may_fit and (placement := self._fit(job, last, usable)):
            yield placement
        names = may_fit if names is None else names
        exact = len(names) <= _MAX_EXACT
        order = sorted(names) if exact else filter(names.__contains__, self._rough_order(job))
        fitting = filter(None, (self._fit(job, members[name], usable) for name in order))
        while some := {each.member.name: each for each in islice(fitting, _MAX_EXACT if exact else _FEW)}:
            if len(some) == 1:
                yield from some.values()
            else:
                scores = ranked(job.document, [each.member.view for each in some.values()])
                yield from (some[score.member.name] for score in scores)

    def _fit(self, job: OpenJob, member: Member, usable: Callable[[Member], bool]) -> Placement | None:
        document, capacity = job.scheduling_class.document, self._state.queue.capacity_for(job, member)
        # An orphan's slot is not counted, so the member would refuse what seems to fit.
        if not member.orphans and usable(member):
            view = member.view if document.slot_needs.device_count else member.profile
            if claim := claim_for(document, view, capacity):
                return Placement(member, claim)
        job.scheduling_class.may_fit.discard(member.name)
        return None

    def _rough_order(self, job: OpenJob) -> list[str]:
        """Every member by a recent score, which saves scoring a large fleet for every lease."""
        members, now, key = self._state.members, self._state.now, frozenset(job.document.prefer.items())
        made, order = self._rough.get(key, (now, []))
        if len(order) != len(members) or now - made > _ROUGH_SECONDS * max(1, len(members) / 200):
            anything = JobDocument(command=["true"], prefer=job.document.prefer)
            order = [each.member.name for each in ranked(anything, [each.view for each in members.values()])]
            self._rough[key] = now, order
        return order


@dataclass(frozen=True)
class Target:
    """A member to reserve, and what the job will claim there."""

    member: Member
    claim: Claim
    # The age of the oldest lease that has to end. What has run long is likely to go on.
    cost: float = 0
    # Whether the end of that one slot alone would make room, and whether the end of any would.
    one_suffices: bool = False
    any_suffices: bool = False


def target_on(member: Member, job: OpenJob, now: float) -> Target | None:
    """Finds what the job would claim on the member once the fewest and youngest slots have ended."""
    document, view, capacity = job.scheduling_class.document, member.view, member.capacity.copy()
    if claim := claim_for(document, view, capacity):
        return Target(member, claim, 0, one_suffices=True, any_suffices=True)
    slots = sorted(passing_slots(member, job), key=lambda slot: -slot.leases[0].since)
    suffices = {}
    for kind, ended in {_kind(slot): slot.claim for slot in slots}.items():
        capacity.remove(ended)
        suffices[kind] = claim_for(document, view, capacity) is not None
        capacity.add(ended)
    for slot in slots:
        capacity.remove(slot.claim)
        if claim := claim_for(document, view, capacity):
            age = now - slot.leases[0].since
            return Target(member, claim, age, suffices[_kind(slot)], all(suffices.values()))
    return None


def passing_slots(member: Member, job: OpenJob) -> list[Slot]:
    """The slots that are worth waiting for. The end of the job's own would gain it nothing."""
    return [slot for slot in member.slots.values() if slot.job is not job and not slot.permanent]


def _kind(slot: Slot) -> tuple[object, ...]:
    return slot.job.scheduling_class, *(each.key for each in slot.claim.devices)
