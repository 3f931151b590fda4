"""Simulated time. Nothing happens except through this queue, so a seed fixes the order of everything."""

import heapq
import itertools
from collections.abc import Callable


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self.events = 0
        self._queue: list[tuple[float, int, Callable, tuple]] = []
        self._order = itertools.count()

    def after(self, seconds: float, action: Callable, *args: object) -> None:
        heapq.heappush(self._queue, (self.now + max(0, seconds), next(self._order), action, args))

    def run_for(self, seconds: float) -> None:
        end = self.now + seconds
        while self._queue and self._queue[0][0] <= end:
            self.now, _, action, args = heapq.heappop(self._queue)
            self.events += 1
            action(*args)
        self.now = end
