"""What the leader has yet to do: before the current event is over, and at set times."""

import heapq
import math
from collections.abc import Callable, Iterable
from enum import IntEnum, auto

from meshd.leader.state.entities import OpenJob


class Agenda:
    """Collects what an event has changed. `Leader._settle` then deals with each thing once."""

    def __init__(self) -> None:
        # A dict, because the order has to be repeatable.
        self._changed_jobs: dict[int, OpenJob] = {}
        self._freed_members: set[str] = set()
        self._dispatch = False
        self._reservations = False

    @property
    def needs_review(self) -> bool:
        return bool(self._changed_jobs)

    @property
    def needs_dispatch(self) -> bool:
        return self._dispatch

    def ask_for_review(self, *jobs: OpenJob) -> None:
        """Has `JobHandler.review` look at jobs that have changed."""
        for job in jobs:
            self._changed_jobs[job.id] = job

    def ask_for_dispatch(self, freed: Iterable[str] = ()) -> None:
        """Has `Scheduler.dispatch` run. `freed` names members that may have room that they had not."""
        self._dispatch = True
        self._freed_members.update(freed)

    def ask_for_reservations(self) -> None:
        """Has `review_reservations` run."""
        self._reservations = True

    def take_changed_jobs(self) -> Iterable[OpenJob]:
        changed, self._changed_jobs = self._changed_jobs, {}
        return changed.values()

    def take_freed_members(self) -> set[str]:
        freed, self._freed_members, self._dispatch = self._freed_members, set(), False
        return freed

    def take_reservations(self) -> bool:
        asked, self._reservations = self._reservations, False
        return asked


class Timer(IntEnum):
    """Names the timers, so that one can be moved or cancelled. Those due together ring in this order."""

    BEACON = auto()
    DEADLINE = auto()
    OVERLAP_HOLD = auto()
    LEASE_EXPIRY = auto()
    MARK = auto()
    EVICT = auto()
    RETENTION = auto()
    SWEEP = auto()
    LONG_POLL = auto()
    DISPATCH = auto()
    RESERVE = auto()
    BACKOFF = auto()
    IDLE = auto()
    SIZING = auto()
    CLIENT = auto()
    REFUSAL = auto()
    INVITATION = auto()
    BACKUP = auto()
    PROCEDURE = auto()


# A timer, and what it is about: a job id, a ticket, or names.
_Key = tuple[Timer, tuple[int | str, ...]]


class Timers:
    """Calls to make later. Setting a timer again for the same thing moves it."""

    def __init__(self) -> None:
        self._due: dict[_Key, tuple[float, Callable[[], object]]] = {}
        self._heap: list[tuple[float, _Key]] = []

    def set(self, when: float, action: Callable[[], object], timer: Timer, *about: int | str) -> None:
        self._due[timer, about] = when, action
        heapq.heappush(self._heap, (when, (timer, about)))
        if len(self._heap) > 2 * len(self._due) + 64:
            self._heap = sorted((when, key) for key, (when, _) in self._due.items())

    def cancel(self, timer: Timer, *about: int | str) -> None:
        self._due.pop((timer, about), None)

    def is_set(self, timer: Timer, *about: int | str) -> bool:
        return (timer, about) in self._due

    @property
    def next(self) -> float:
        while self._heap:
            when, key = self._heap[0]
            if (due := self._due.get(key)) and due[0] == when:
                return when
            heapq.heappop(self._heap)
        return math.inf

    def ring(self, now: float) -> None:
        while self.next <= now:
            _, action = self._due.pop(heapq.heappop(self._heap)[1])
            action()
