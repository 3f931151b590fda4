"""Frees memory on a machine that is short of it, starting with the item that holds the most."""

from collections.abc import Callable, Iterable

from meshd.base.clock import now
from meshd.member.exec.execution import Execution
from meshd_protocol.units import format_size

# For the memory of the last round to show as free.
_ROUND_SECONDS = 1.0
_ONE_SHORTAGE_SECONDS = 5.0
# What exhausts the machine goes on growing until it is killed.
_CULPRIT_GRACE = 0.5


class Shedder:
    def __init__(self, evict: Callable[[str, float], None]) -> None:
        self._evict = evict
        self._victims: list[Execution] = []
        self._round_at = -_ONE_SHORTAGE_SECONDS

    def shed(self, executions: Iterable[Execution], floor: int, grace: float) -> None:
        """Call it at each reading that is short. Each round takes twice as many as the one before."""
        if any(each.turn for each in self._victims):
            self._round_at = now()
        if (since := now() - self._round_at) < _ROUND_SECONDS:
            return
        running = {each: each.turn.runner.memory() for each in executions if each.turn}
        count = 2 * len(self._victims) if since < _ONE_SHORTAGE_SECONDS and self._victims else 1
        self._victims, self._round_at = sorted(running, key=lambda each: -running[each])[:count], now()
        for execution in self._victims:
            assert execution.turn is not None
            used, found = running[execution], execution.memory_at_start
            # It would not have fitted even if the owner and the other items had taken no more since it began.
            if not execution.turn.run.job.needs.memory and found is not None and found - used < floor < found:
                execution.supervision.fail(
                    f"it ran the machine out of memory: it held {format_size(used)} of the "
                    f"{format_size(found)} that was free; give needs.memory, so that it goes where it fits",
                    _CULPRIT_GRACE,
                )
            else:
                self._evict(execution.turn.run.grant.lease.id, grace)
