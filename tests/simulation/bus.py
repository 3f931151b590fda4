"""The network. In fair weather a connection keeps its order; in foul, anything is lost, repeated or late."""

from collections import Counter
from collections.abc import Callable
from random import Random

from tests.simulation.clock import Clock

TIMEOUT = 1.0


class Bus:
    """Its ends are daemons. None stands for a client, which is never cut off by itself."""

    def __init__(self, clock: Clock, random: Random) -> None:
        self._clock = clock
        self._random = random
        # How many spells of each kind of bad weather are going on.
        self.weather: Counter[str] = Counter()
        self.restarts = 0
        self._busy_until: dict[object, float] = {}

    def send(self, sender, receiver, action: Callable, *args: object) -> None:
        if not self._joins(sender, receiver) or self._strikes("drops"):
            return
        for _ in range(1 + self._strikes("duplicates")):
            now = self._clock.now
            due = self._busy_until[receiver] = max(
                now + self._hop(sender, receiver), self._busy_until.get(receiver, 0) + 1e-9
            )
            late = self._random.expovariate(1) if self._strikes("delays") else 0
            self._clock.after(due - now + late, receiver.step if receiver else _call, action, *args)

    def request(self, sender, operation: Callable, answer: Callable, *, lingers: bool = False) -> None:
        """Runs `operation` at the store. `answer` gets its result, or None when the outcome is unknown.

        One that `lingers` can land long after its time-out, even on a store that has since been replaced.
        """
        restarts = self.restarts

        def reply(after: float, result: object) -> None:
            self._clock.after(after, sender.step if sender else _call, answer, result)

        def arrive() -> None:
            if not self._stores(sender) or restarts != self.restarts:
                reply(TIMEOUT, None)
            elif not self._strikes("unknown outcomes"):
                reply(
                    self._hop(sender) + self._strikes("delays") * self._random.random() * TIMEOUT, operation()
                )
            else:
                reply(self._random.random() * TIMEOUT, None)
                fate = self._random.choice(("lost", "landed", "late"))
                if fate == "landed":
                    operation()
                elif fate == "late" and lingers:
                    self._clock.after(self._random.uniform(0, 4 * TIMEOUT), operation)

        self._clock.after(self._hop(sender), arrive)

    def _joins(self, *ends) -> bool:
        return not self.weather["bus outage"] and not any(end and end.host.cuts for end in ends)

    def _stores(self, sender) -> bool:
        return self._joins(sender) and not self.weather["store outage"]

    def _strikes(self, kind: str) -> bool:
        return bool(self.weather.get(kind)) and self._random.random() < 0.3

    def _hop(self, *ends) -> float:
        return 0.0005 + 0.004 * self._random.random() + sum(end.host.lag for end in ends if end)


def _call(action: Callable, *args: object) -> None:
    action(*args)
