"""Members in the order of their score, without scoring a large fleet for every lease."""

from collections.abc import Callable, Iterator, Mapping, Set
from itertools import islice

from meshd.leader.books import Job, Member
from meshd.scheduling.score import ranked
from meshd_protocol.job import JobDocument

# Up to this many members get an exact order. More are taken a few at a time from a rough one.
_EXACT = 16
_FEW = 4
_ROUGH_SECONDS = 1.0
_MOST_ROUGH_ORDERS = 32


class Ranking:
    def __init__(self) -> None:
        # By preferences: when it was made, and every member by the terms that do not depend on the program.
        self._rough: dict[frozenset[tuple[str, str]], tuple[float, list[str]]] = {}

    def best_first(
        self,
        job: Job,
        names: Set[str],
        members: Mapping[str, Member],
        fits: Callable[[Member], object],
        now: float,
    ) -> Iterator[Member]:
        """Those of `names` that `fits` accepts. It may remove the one it is asked about from `names`."""
        exact = len(names) <= _EXACT
        order = sorted(names) if exact else filter(names.__contains__, self._rough_order(job, members, now))
        fitting = filter(fits, map(members.__getitem__, order))
        while some := list(islice(fitting, _EXACT if exact else _FEW)):
            if len(some) > 1:
                some = [members[each.member.name] for each in ranked(job.document, [m.view for m in some])]
            yield from some

    def _rough_order(self, job: Job, members: Mapping[str, Member], now: float) -> list[str]:
        key = frozenset(job.document.prefer.items())
        made, order = self._rough.get(key, (now, []))
        if len(order) != len(members) or now - made > _ROUGH_SECONDS * max(1, len(members) / 200):
            anything = JobDocument(command=["true"], prefer=job.document.prefer)
            order = [each.member.name for each in ranked(anything, [m.view for m in members.values()])]
            if len(self._rough) >= _MOST_ROUGH_ORDERS:
                del self._rough[next(iter(self._rough))]
            self._rough[key] = now, order
        return order
