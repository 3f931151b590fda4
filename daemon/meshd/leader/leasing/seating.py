"""Finds where a job's next slot goes: one member, or one for each part of a gang."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from meshd.leader.books import Job, Member
from meshd.leader.jobs import models
from meshd.leader.leasing import waiting
from meshd.leader.leasing.retries import Work, first_item, next_work
from meshd.leader.term import Term
from meshd.leader.timers import Alarm
from meshd.scheduling.claims import claim_for
from meshd.scheduling.classes import SchedulingClass
from meshd.scheduling.gangs import seated
from meshd_protocol.claims import Claim
from meshd_protocol.placement import Candidate

# Placing a model is a pass over the fleet, so it is rationed after a failure, and in a large fleet.
_SMALL_FLEET = 32
_SEARCH_SECONDS_A_MEMBER = 0.002


@dataclass(frozen=True)
class Seating:
    job: Job
    work: Work
    # By rank.
    claims: list[tuple[Member, Claim]]
    placement: Candidate | None = None


class Usher:
    """It serves one dispatch, and remembers what that has found out."""

    def __init__(self, term: Term) -> None:
        self._term = term
        self._full: set[SchedulingClass] = set()
        self._last: dict[int, Member] = {}
        self._claims: dict[str, Claim] = {}

    def next(self) -> Seating | None:
        """For the first job in the backlog that fits somewhere."""
        term = self._term
        wanted = {shape for shape in term.backlog.kinds if shape.hopeful} - self._full
        for job_id in term.backlog.in_order(term.now, wanted.__contains__) if wanted else ():
            job = term.jobs[job_id]
            self._claims = {}
            if seating := self._seat_whole(job) if job.document.needs_port else self._seat_items(job):
                return seating
            if job.shape in self._full:
                wanted.remove(job.shape)
                if not wanted:
                    break
        return None

    def _seat_items(self, job: Job) -> Seating | None:
        for member in self._best_for_items(job):
            if work := next_work(job, member, self._term.members):
                self._last[job.id] = member
                return Seating(job, work, [(member, self._claims[member.name])])
        if not self._claims:
            self._full.add(job.shape)
        return None

    def _best_for_items(self, job: Job) -> Iterator[Member]:
        # No score changes during a dispatch, so the best member is the best until it is full.
        last = self._last.get(job.id)
        if last and last.name in job.shape.hopeful and self._fits(job, last):
            yield last
        yield from self._best_first(job, job.shape.hopeful)

    def _seat_whole(self, job: Job) -> Seating | None:
        document, members = job.document, self._term.members
        work = first_item(job)
        if document.model:
            return self._seat_model(job, work)
        enough = len(job.shape.hopeful) >= document.gang_size
        views = enough and seated(document, (each.standing for each in self._best_for_parts(job, work)))
        if not views:
            self._full.add(job.shape)
            return None
        return Seating(job, work, [(members[view.name], self._claims[view.name]) for view in views])

    def _best_for_parts(self, job: Job, work: Work) -> Iterator[Member]:
        sign = -1 if job.document.strategy == "binpack" else 1
        replicas = job.slots if job.document.service else {}

        def tier(name: str) -> tuple[bool, int]:
            return name in work.shunned, sign * replicas.get(name, 0)

        if not (replicas or work.shunned):
            yield from self._best_first(job, job.shape.hopeful)
            return
        for _, names in groupby(sorted(job.shape.hopeful, key=tier), tier):
            yield from self._best_first(job, set(names))

    def _seat_model(self, job: Job, work: Work) -> Seating | None:
        term, shape = self._term, job.shape
        seats = None
        if term.now >= shape.search_at:
            members = [term.members[name] for name in job.eligible]
            open_to_it = (each for each in members if not (each.strays or _out_of_ports(each)))
            rooms = {each.name: waiting.room_for(term, job, each) for each in open_to_it}
            if not work.shunned.isdisjoint(rooms):
                seats = models.place(term, job, {k: v for k, v in rooms.items() if k not in work.shunned})
            seats = seats or models.place(term, job, rooms)
            if seats is None or len(members) > _SMALL_FLEET:
                shape.search_at = term.now + _SEARCH_SECONDS_A_MEMBER * len(members)
                if seats:
                    term.timers.set(shape.search_at, Alarm.RESERVE, job.id)
        if seats is None:
            self._full.add(shape)
            return None
        return Seating(job, work, seats.claims, seats.candidate)

    def _best_first(self, job: Job, names: set[str]) -> Iterator[Member]:
        term = self._term
        return term.ranking.best_first(job, names, term.members, lambda each: self._fits(job, each), term.now)

    def _fits(self, job: Job, member: Member) -> bool:
        document, room = job.shape.document, waiting.room_for(self._term, job, member)
        claim = None
        # A stray's slot is not on the books, so the member would refuse what seems to fit.
        if not member.strays and not (document.needs_port and _out_of_ports(member)):
            claim = claim_for(
                document, member.view if document.slot_needs.device_count else member.standing, room
            )
        if claim:
            self._claims[member.name] = claim
        else:
            job.shape.hopeful.discard(member.name)
        return claim is not None


def _out_of_ports(member: Member) -> bool:
    return len(member.room.ports) >= len(member.ports)
