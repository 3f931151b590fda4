"""A reason that comes fast and goes slowly."""


class Latch:
    """Takes a reason once it has held for `enter` seconds, and drops it once gone for `leave` seconds.

    The first wording is kept, so that a moving figure is not news at every reading.
    """

    def __init__(self, enter: float, leave: float) -> None:
        self.reason: str | None = None
        self._enter = enter
        self._leave = leave
        self._turning_since: float | None = None

    def observe(self, reason: str | None, now: float) -> None:
        if (reason is None) == (self.reason is None):
            self._turning_since = None
            return
        if self._turning_since is None:
            self._turning_since = now
        if now - self._turning_since >= (self._leave if self.reason else self._enter):
            self.reason, self._turning_since = reason, None
