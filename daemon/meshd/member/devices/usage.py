"""How much of a device others use. Vendors give totals and lists of processes, so this is worked out."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from meshd.member.devices.reading import Process, Sample

# Utilisation is an average over the last moments, so an item's lingers after it has gone.
_LINGER_SECONDS = 3
_IDLE = 0.1


@dataclass(frozen=True)
class Ours:
    """The processes of items and runners, and the keys of the devices that they were given."""

    pids: frozenset[int] = frozenset()
    devices: frozenset[str] = frozenset()

    def __or__(self, other: "Ours") -> "Ours":
        return Ours(self.pids | other.pids, self.devices | other.devices)


@dataclass(frozen=True)
class Others:
    memory: int | None = None
    utilization: float | None = None

    def share(self, memory: int | None) -> float | None:
        """What is left for the fleet."""
        held = self.memory / memory if memory and self.memory is not None else None
        known = [part for part in (held, self.utilization) if part is not None]
        return round(max(0, 1 - max(known)), 3) if known else None


class Usage:
    """Follows one device."""

    def __init__(self) -> None:
        self._ours_until = float("-inf")
        # Others' processes that were there while the device idled.
        self._idlers: set[int] = set()

    def others(self, sample: Sample, own: Collection[int], now: float, *, held: bool) -> Others:
        """`held` says whether an item or a warm runner has the device."""
        if sample.processes is None:
            if held:
                self._ours_until = now + _LINGER_SECONDS
            # Where no item has been, everything is someone else's. Elsewhere there is no telling.
            used = None if sample.driver_holds_memory else sample.memory_used
            return Others() if now < self._ours_until else Others(used, sample.utilization)
        ours = [process for process in sample.processes if process.pid in own]
        theirs = [process for process in sample.processes if process.pid not in own]
        if ours:
            self._ours_until = now + _LINGER_SECONDS
        elif sample.utilization is not None:
            self._idlers = {process.pid for process in theirs if sample.utilization < _IDLE}
        busy = sample.utilization
        if busy and now < self._ours_until:
            busy = self._their_part(busy, ours, theirs)
        return Others(_their_memory(sample, ours, theirs), busy)

    def _their_part(self, busy: float, ours: Sequence[Process], theirs: Sequence[Process]) -> float | None:
        if all(process.utilization is not None for process in theirs):
            return min(busy, sum(process.utilization or 0 for process in theirs))
        # Split by memory, among those that may be working. A desktop or an idle notebook is not.
        active = [each for each in theirs if not each.graphics and each.pid not in self._idlers]
        if not active:
            return 0
        mine, others = _held(ours), _held(active)
        return busy * others / (mine + others) if mine is not None and others else None


def _their_memory(sample: Sample, ours: Sequence[Process], theirs: Sequence[Process]) -> int | None:
    mine, listed = _held(ours), _held(theirs)
    if sample.memory_used is None or mine is None or sample.driver_holds_memory:
        return listed if listed is None or sample.memory is None else min(listed, sample.memory)
    # Not every user of memory is listed.
    return max(0, sample.memory_used - mine)


def _held(processes: Sequence[Process]) -> int | None:
    sizes = [process.memory for process in processes if process.memory is not None]
    return sum(sizes) if len(sizes) == len(processes) and all(0 <= size < 1 << 50 for size in sizes) else None
