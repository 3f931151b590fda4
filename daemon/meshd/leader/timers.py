"""The leader's alarms. Setting one again moves it."""

import heapq
import math
from enum import IntEnum, auto


class Alarm(IntEnum):
    BEACON = auto()
    DEADLINE = auto()
    OVERLAP_HOLD = auto()
    LEASE_EXPIRY = auto()
    MARK = auto()
    EVICT = auto()
    RETENTION = auto()
    SURVEY = auto()
    WAITER = auto()
    DISPATCH = auto()
    RESERVE = auto()
    REST = auto()
    SIZING = auto()
    CLIENT = auto()
    REFUSAL = auto()


# What an alarm is about: a job id or ticket, and up to two names.
Key = tuple[Alarm, int, str, str]


class Timers:
    def __init__(self) -> None:
        self._due: dict[Key, float] = {}
        self._heap: list[tuple[float, Key]] = []

    def set(self, when: float, alarm: Alarm, number: int = 0, name: str = "", detail: str = "") -> None:
        key = (alarm, number, name, detail)
        self._due[key] = when
        heapq.heappush(self._heap, (when, key))
        if len(self._heap) > 2 * len(self._due) + 64:
            self._heap = sorted((when, key) for key, when in self._due.items())

    def cancel(self, alarm: Alarm, number: int = 0) -> None:
        self._due.pop((alarm, number, "", ""), None)

    def is_set(self, alarm: Alarm, number: int = 0) -> bool:
        return (alarm, number, "", "") in self._due

    @property
    def next(self) -> float:
        while self._heap and self._due.get(self._heap[0][1]) != self._heap[0][0]:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else math.inf

    def pop_due(self, now: float) -> Key | None:
        if self.next > now:
            return None
        key = heapq.heappop(self._heap)[1]
        del self._due[key]
        return key
