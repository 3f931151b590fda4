"""Keeps a sensor that may block off the event loop."""

import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

_PERIOD = 2.0
_STALE_AFTER = 10.0


class SlowSensor(Generic[T]):
    """Has a thread of its own, not an executor's: one that hangs in the kernel must not hold up the exit."""

    def __init__(
        self, read: Callable[[], T | None], period: float = _PERIOD, stale_after: float = _STALE_AFTER
    ) -> None:
        self.answered = threading.Event()
        self._stale_after = stale_after
        self._latest: tuple[T | None, float] = (None, 0)
        self._closed = threading.Event()
        threading.Thread(target=self._poll, args=(read, period), daemon=True).start()

    @property
    def value(self) -> T | None:
        value, taken = self._latest
        return value if time.monotonic() - taken < self._stale_after else None

    def close(self) -> None:
        self._closed.set()

    def _poll(self, read: Callable[[], T | None], period: float) -> None:
        while not self._closed.is_set():
            self._latest = (read(), time.monotonic())
            self.answered.set()
            self._closed.wait(period)
