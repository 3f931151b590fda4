"""Queues result batches for the results stream, and retries an append that fails.

One append is in flight at a time, so the last acknowledged sequence covers every earlier result.
The queue is bounded by the leases held: the leader grants no more until these are stored.
"""

import math
from collections import deque
from collections.abc import Callable

from meshd.member.core.events import NotStored, StoreBatch
from meshd_protocol.results import ResultBatch

_RETRY_SECONDS = 0.25


class ResultOutbox:
    def __init__(self) -> None:
        self.acknowledged = 0
        self.full: str | None = None
        self._batches: deque[ResultBatch] = deque()
        self._in_flight = False
        self._not_before = -math.inf

    @property
    def wake_at(self) -> float:
        return self._not_before if self._batches and not self._in_flight else math.inf

    def add(self, batch: ResultBatch) -> None:
        self._batches.append(batch)

    def next(self, now: float) -> list[StoreBatch]:
        if now < self.wake_at:
            return []
        self._in_flight = True
        return [StoreBatch(self._batches[0])]

    def stored(self, seq: int) -> ResultBatch:
        self.acknowledged, self.full, self._in_flight = seq, None, False
        return self._batches.popleft()

    def not_stored(self, event: NotStored, now: float) -> None:
        self.full, self._in_flight, self._not_before = event.full, False, now + _RETRY_SECONDS

    def drop(self, unwanted: Callable[[ResultBatch], bool]) -> list[ResultBatch]:
        """Removes and returns the unwanted batches. Call it only between appends."""
        dropped = [batch for batch in self._batches if unwanted(batch)]
        self._batches = deque(batch for batch in self._batches if not unwanted(batch))
        if not self._batches:
            self.full = None
        return dropped
