"""The order among jobs: higher priority, then the user with less recent use, then the older job.

Within a priority, a job that is `overdue` goes before every other.
"""

import math
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from heapq import heapify, heappop, heapreplace
from itertools import groupby
from operator import itemgetter
from typing import Generic, TypeVar

Kind = TypeVar("Kind", bound=Hashable)
# Lower goes first.
Turn = tuple[int, float, int]

_MEMORY_SECONDS = 30.0
_FIRST = itemgetter(0)


@dataclass
class _Use:
    held: int = 0
    average: float = 0
    since: float = 0

    def average_at(self, now: float) -> float:
        return self.held + (self.average - self.held) * math.exp((self.since - now) / _MEMORY_SECONDS)


class Backlog(Generic[Kind]):
    """The jobs that have items to lease. Those of one kind can be passed over in one step."""

    def __init__(self) -> None:
        self.kinds: Counter[Kind] = Counter()
        self._priorities: list[int] = []
        # By priority, account and kind. The overdue jobs are the account None.
        self._lanes: dict[int, dict[str | None, dict[Kind, list[int]]]] = {}
        self._places: dict[int, tuple[int, str | None, Kind]] = {}
        self._use: dict[str, _Use] = {}
        self._use_limit = 16

    def __contains__(self, job: int) -> bool:
        return job in self._places

    def __len__(self) -> int:
        return len(self._places)

    def add(self, job: int, priority: int, user: str, kind: Kind, *, overdue: bool = False) -> None:
        """A job that is there already is moved."""
        place = priority, None if overdue else user, kind
        if self._places.get(job) != place:
            self.discard(job)
            self._places[job] = place
            self.kinds[kind] += 1
            if priority not in self._lanes:
                insort(self._priorities, priority)
            insort(self._lanes.setdefault(priority, {}).setdefault(place[1], {}).setdefault(kind, []), job)

    def discard(self, job: int) -> None:
        if not (place := self._places.pop(job, None)):
            return
        priority, account, kind = place
        self.kinds[kind] -= 1
        if not self.kinds[kind]:
            del self.kinds[kind]
        accounts = self._lanes[priority]
        lane = accounts[account][kind]
        del lane[bisect_left(lane, job)]
        if not lane:
            del accounts[account][kind]
        if not accounts[account]:
            del accounts[account]
        if not accounts:
            del self._lanes[priority], self._priorities[bisect_left(self._priorities, priority)]

    def charge(self, user: str, weight: int, now: float) -> None:
        """The user took that much of the fleet, or gave it back."""
        if len(self._use) > self._use_limit:
            self._use = {name: use for name, use in self._use.items() if use.held or use.average_at(now) >= 1}
            self._use_limit = 16 + 2 * len(self._use)
        use = self._use.setdefault(user, _Use(since=now))
        use.average, use.since = use.average_at(now), now
        use.held += weight

    def turn(self, job: int, priority: int, user: str, now: float) -> Turn:
        """Where the job stands, or would stand if it were there."""
        return -priority, self._recent(self._places[job][1] if job in self._places else user, now), job

    def in_order(self, now: float, wanted: Callable[[Kind], object] = lambda _: True) -> Iterator[int]:
        """A kind is left out once it is not `wanted`. The backlog must not change meanwhile."""
        for priority in reversed(self._priorities):
            accounts = self._lanes[priority]
            uses = sorted(((self._recent(name, now), lanes) for name, lanes in accounts.items()), key=_FIRST)
            for _, equals in groupby(uses, _FIRST):
                heads = [(lane[0], 0, lane, kind) for _, lanes in equals for kind, lane in lanes.items()]
                yield from _oldest_first(heads, wanted)

    def _recent(self, account: str | None, now: float) -> float:
        if account is None:
            return -1
        use = self._use.get(account)
        return use.held + use.average_at(now) if use else 0


def _oldest_first(
    heads: list[tuple[int, int, list[int], Kind]], wanted: Callable[[Kind], object]
) -> Iterator[int]:
    heapify(heads)
    while heads:
        job, at, lane, kind = heads[0]
        if goes_on := wanted(kind):
            yield job
        if goes_on and at + 1 < len(lane):
            heapreplace(heads, (lane[at + 1], at + 1, lane, kind))
        else:
            heappop(heads)
