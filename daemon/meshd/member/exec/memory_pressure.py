"""Frees memory on a machine that is short of it, starting with the item that holds the most."""

from collections.abc import Callable, Iterable

from meshd.base.clock import now
from meshd.member.exec.execution import LeaseExecution
from meshd_protocol.units import format_size

# For the memory of the last round to show as free.
_ROUND_SECONDS = 1.0
_ONE_SHORTAGE_SECONDS = 5.0
# What exhausts the machine goes on growing until it is killed.
_OFFENDER_GRACE = 0.5


class MemoryEvictor:
    def __init__(self, evict: Callable[[str, float], None]) -> None:
        self._evict = evict
        self._victims: list[LeaseExecution] = []
        self._round_at = -_ONE_SHORTAGE_SECONDS

    def relieve(self, executions: Iterable[LeaseExecution], floor: int, grace: float) -> None:
        """Stops the largest items. Call it at each short reading: each round stops twice as many."""
        if any(each.invocation for each in self._victims):
            self._round_at = now()
        if (since := now() - self._round_at) < _ROUND_SECONDS:
            return
        running = {each: each.invocation.runner.memory() for each in executions if each.invocation}
        count = 2 * len(self._victims) if since < _ONE_SHORTAGE_SECONDS and self._victims else 1
        self._victims, self._round_at = sorted(running, key=lambda each: -running[each])[:count], now()
        for execution in self._victims:
            assert execution.invocation is not None
            used, found = running[execution], execution.memory_at_start
            # It is at fault if it would not fit even had the owner and the other items taken no more.
            if (
                not execution.invocation.run.job.needs.memory
                and found is not None
                and found - used < floor < found
            ):
                execution.supervisor.fail(
                    f"it ran the machine out of memory: it held {format_size(used)} of the "
                    f"{format_size(found)} that was free; give needs.memory, so that it goes where it fits",
                    _OFFENDER_GRACE,
                )
            else:
                self._evict(execution.invocation.run.grant.lease.id, grace)
