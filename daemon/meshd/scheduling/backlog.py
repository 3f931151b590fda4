"""The order among jobs: higher priority, then the user with less recent use, then the older job."""

import math
from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass

_MEMORY_SECONDS = 30.0


@dataclass
class _Use:
    held: int = 0
    average: float = 0
    since: float = 0

    def average_at(self, now: float) -> float:
        return self.held + (self.average - self.held) * math.exp((self.since - now) / _MEMORY_SECONDS)


class Backlog:
    """The jobs that have items to lease."""

    def __init__(self) -> None:
        self._queues: dict[tuple[int, str], list[int]] = {}
        self._places: dict[int, tuple[int, str]] = {}
        self._use: dict[str, _Use] = {}

    def __contains__(self, job: int) -> bool:
        return job in self._places

    def add(self, job: int, priority: int, user: str) -> None:
        if job not in self._places:
            self._places[job] = priority, user
            insort(self._queues.setdefault((priority, user), []), job)

    def discard(self, job: int) -> None:
        if place := self._places.pop(job, None):
            queue = self._queues[place]
            del queue[bisect_left(queue, job)]
            if not queue:
                del self._queues[place]

    def charge(self, user: str, millicpus: int, now: float) -> None:
        """The user took CPUs, or gave them back."""
        if user not in self._use:
            self._use = {name: use for name, use in self._use.items() if use.held or use.average_at(now) >= 1}
        use = self._use.setdefault(user, _Use(since=now))
        use.average, use.since = use.average_at(now), now
        use.held += millicpus

    def in_order(self, now: float) -> Iterator[int]:
        """The backlog must not change while this is being read."""

        def turn(place: tuple[int, str]) -> tuple[int, float, int]:
            use = self._use.get(place[1])
            return -place[0], use.held + use.average_at(now) if use else 0, self._queues[place][0]

        for place in sorted(self._queues, key=turn):
            yield from self._queues[place]
