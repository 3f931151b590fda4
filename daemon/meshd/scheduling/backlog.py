"""The order among jobs: higher priority, then `overdue` ones, the user with less use, and the older."""

import math
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from heapq import heapify, heappop, heapreplace, nlargest
from itertools import groupby
from typing import Generic, TypeVar

Kind = TypeVar("Kind", bound=Hashable)
# Lower goes first. An age is the id of a pipeline's first stage, minus the job's depth, and its own id.
Age = tuple[int, int, int]
QueueKey = tuple[int, float, Age]

# Past use counts half after about three hours.
_MEMORY_SECONDS = 4 * 3600.0
# A CPU that was held for a second and a half. Less is forgotten.
_MIN_AVERAGE = 0.1
_MAX_RECORDED = 200
_AGEING_SECONDS = 0.25


@dataclass
class _Use:
    held: int = 0
    average: float = 0
    since: float = 0

    def average_at(self, now: float) -> float:
        return self.held + (self.average - self.held) * math.exp((self.since - now) / _MEMORY_SECONDS)


class Backlog(Generic[Kind]):
    """The jobs that have items to lease. Those of one kind can be passed over in one step."""

    def __init__(self, averages: Mapping[str, float] | None = None, now: float = 0) -> None:
        self.kinds: Counter[Kind] = Counter()
        self._priorities: list[int] = []
        # By priority, account, and kind with group. The overdue jobs are the account None.
        self._lanes: dict[int, dict[str | None, dict[tuple[Kind, Hashable], list[Age]]]] = {}
        self._places: dict[int, tuple[int, str | None, tuple[Kind, Hashable]]] = {}
        self._ages: dict[int, Age] = {}
        self._use = {user: _Use(0, average, now) for user, average in (averages or {}).items()}
        # Each account's use as of its last charge, or of `_aged_at`. Working it out for every lease is slow.
        self._recent: defaultdict[str | None, float] = defaultdict(float)
        self._aged_at = -math.inf

    def __contains__(self, job: int) -> bool:
        return job in self._places

    def __len__(self) -> int:
        return len(self._places)

    def add(
        self, age: Age, priority: int, user: str, kind: Kind, *, overdue: bool = False, group: Hashable = None
    ) -> None:
        """Adds a job, or moves it. Jobs of one kind and `group` can start in the same places."""
        job, place = age[-1], (priority, None if overdue else user, (kind, group))
        if self._places.get(job) != place:
            self.discard(job)
            self._places[job], self._ages[job] = place, age
            self.kinds[kind] += 1
            if priority not in self._lanes:
                insort(self._priorities, priority)
            lane = self._lanes.setdefault(priority, {}).setdefault(place[1], {}).setdefault(place[2], [])
            insort(lane, age)

    def discard(self, job: int) -> None:
        if not (place := self._places.pop(job, None)):
            return
        priority, account, sort = place
        kind = sort[0]
        self.kinds[kind] -= 1
        if not self.kinds[kind]:
            del self.kinds[kind]
        accounts = self._lanes[priority]
        lane = accounts[account][sort]
        del lane[bisect_left(lane, self._ages.pop(job))]
        if not lane:
            del accounts[account][sort]
        if not accounts[account]:
            del accounts[account]
        if not accounts:
            del self._lanes[priority], self._priorities[bisect_left(self._priorities, priority)]

    def charge(self, user: str, weight: int, now: float) -> None:
        """Counts a share of the fleet that the user took or, if negative, gave back."""
        use = self._use.setdefault(user, _Use(since=now))
        use.average, use.since = use.average_at(now), now
        use.held += weight
        self._recent[user] = use.held + use.average

    def standing(self, user: str, now: float) -> float:
        self._age(now)
        return self._recent[user]

    def averages(self, now: float) -> dict[str, float]:
        """The averages of the users who have used the most."""
        every = ((use.average_at(now), user) for user, use in self._use.items())
        return {user: average for average, user in nlargest(_MAX_RECORDED, every)}

    def key(self, age: Age, priority: int, user: str, now: float) -> QueueKey:
        """Where the job stands, or would stand if it were there."""
        self._age(now)
        place = self._places.get(age[-1])
        return -priority, self._recent[place[1] if place else user], age

    def in_order(self, now: float, wanted: Callable[[Kind], object] = lambda _: True) -> Iterator[int]:
        """Yields job ids in the order of service. The backlog must not change meanwhile.

        A kind is left out once it is not `wanted`. Of an account's like jobs, only the first is given.
        """
        self._age(now)
        recent = self._recent.__getitem__
        for priority in reversed(self._priorities):
            accounts = self._lanes[priority]
            for _, equals in groupby(sorted(accounts, key=recent), recent):
                heads = [(lane[0], 0, lane, sort) for name in equals for sort, lane in accounts[name].items()]
                yield from _oldest_first(heads, wanted)

    def _age(self, now: float) -> None:
        if now >= self._aged_at + _AGEING_SECONDS:
            self._aged_at = now
            recent = self._use.items()
            self._use = {name: use for name, use in recent if use.held or use.average_at(now) >= _MIN_AVERAGE}
            self._recent = defaultdict(float, {None: -1.0})
            self._recent.update((name, use.held + use.average_at(now)) for name, use in self._use.items())


def _oldest_first(
    heads: list[tuple[Age, int, list[Age], tuple[Kind, Hashable]]], wanted: Callable[[Kind], object]
) -> Iterator[int]:
    heapify(heads)
    while heads:
        age, at, lane, (kind, group) = heads[0]
        if goes_on := wanted(kind):
            yield age[-1]
        if goes_on and group is None and at + 1 < len(lane):
            heapreplace(heads, (lane[at + 1], at + 1, lane, (kind, group)))
        else:
            heappop(heads)
