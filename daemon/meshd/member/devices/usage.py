"""Tells others' use of a device from that of our own items. It is pure."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from meshd.member.devices.probes.reading import MIB, Process, Sample

# Utilisation is an average over the last moments, so an item's lingers after it has gone.
_LINGER_SECONDS = 3
_IDLE_UTILIZATION = 0.1
_NOTABLE_BYTES = 256 * MIB
# Linux gives out no higher one.
_MAX_PID = 2**22
_ECHOES_TO_EXCUSE = 2


@dataclass(frozen=True)
class OthersUse:
    """What processes other than ours use of one device."""

    memory: int | None = None
    utilization: float | None = None

    def share(self, memory: int | None) -> float | None:
        """The fraction of a device with this much memory that is left for the fleet."""
        held = self.memory / memory if memory and self.memory is not None else None
        known = [part for part in (held, self.utilization) if part is not None]
        return round(max(0, 1 - max(known)), 3) if known else None


class _EchoFilter:
    """Excuses use that comes and goes with our own items, whoever the driver says it is.

    An item's work may be done under another's name, as by a server that it calls. It would then be taken
    for the owner's, and the item evicted at every start.
    """

    def __init__(self) -> None:
        # The last reading with no item on the device, and the last with one, until it has gone.
        self._without = OthersUse()
        self._beside: OthersUse | None = None
        self._echoes = self._excused_bytes = 0

    def filtered(self, seen: OthersUse, *, held: bool) -> OthersUse:
        if not held:
            if beside := self._beside:
                echo = _exceeds(beside, self._without) and not _exceeds(seen, self._without)
                self._echoes = self._echoes + 1 if echo else 0
                self._excused_bytes = max(0, (beside.memory or 0) - (seen.memory or 0))
            self._without, self._beside = seen, None
            return seen
        self._beside = seen
        if self._echoes < _ECHOES_TO_EXCUSE:
            return seen
        before = self._without
        memory = seen.memory and max(min(seen.memory, before.memory or 0), seen.memory - self._excused_bytes)
        return OthersUse(memory, before.utilization)


def _exceeds(use: OthersUse, base: OthersUse) -> bool:
    more_memory = (use.memory or 0) > (base.memory or 0) + _NOTABLE_BYTES
    return more_memory or (use.utilization or 0) > (base.utilization or 0) + _IDLE_UTILIZATION


class UsageTracker:
    """Works out how much of one device others use, from the vendor's totals and its list of processes."""

    def __init__(self) -> None:
        self._ours_until = float("-inf")
        # Others' processes that were there while the device idled.
        self._idle_pids: set[int] = set()
        self._echoes = _EchoFilter()

    def others(self, sample: Sample, own: Collection[int], now: float, *, held: bool) -> OthersUse:
        """Take in a sample and return others' use. `held`: an item or a warm runner has the device."""
        if sample.processes is None:
            if held:
                self._ours_until = now + _LINGER_SECONDS
            # Where no item has been, everything is someone else's. Elsewhere there is no telling.
            used = None if sample.driver_holds_memory else sample.memory_used
            return OthersUse() if now < self._ours_until else OthersUse(used, sample.utilization)
        ours = [process for process in sample.processes if process.pid in own]
        # Some drivers' lists are garbled.
        theirs = [each for each in sample.processes if each.pid not in own and 0 < each.pid <= _MAX_PID]
        held, busy = held or bool(ours), sample.utilization
        # NVML may not list an item at all. Where a list lacks those who draw, unlisted use is theirs.
        if ours or (held and sample.lists_all_users):
            self._ours_until = now + _LINGER_SECONDS
        if busy is not None and not ours and (busy < _IDLE_UTILIZATION or not held):
            self._idle_pids = {process.pid for process in theirs if busy < _IDLE_UTILIZATION}
        if busy and now < self._ours_until:
            busy = self._their_utilization(busy, ours, theirs)
        listed_only = sample.driver_holds_memory or (held and sample.lists_all_users)
        memory = _their_memory(sample, None if listed_only else _total_memory(ours), theirs)
        return self._echoes.filtered(OthersUse(memory, busy), held=held)

    def _their_utilization(
        self, busy: float, ours: Sequence[Process], theirs: Sequence[Process]
    ) -> float | None:
        if all(process.utilization is not None for process in theirs):
            return min(busy, sum(process.utilization or 0 for process in theirs))
        # Split by memory, among those that may be working. A desktop or an idle notebook is not.
        active = [each for each in theirs if not each.graphics and each.pid not in self._idle_pids]
        if not active:
            return 0
        mine, others = _total_memory(ours), _total_memory(active)
        return busy * others / (mine + others) if mine is not None and others else None


def _their_memory(sample: Sample, mine: int | None, theirs: Sequence[Process]) -> int | None:
    if sample.memory_used is None or mine is None:
        listed = _total_memory(theirs)
        return listed if listed is None or sample.memory is None else min(listed, sample.memory)
    # Not every user of memory is listed.
    return max(0, sample.memory_used - mine)


def _total_memory(processes: Sequence[Process]) -> int | None:
    """The memory that the processes hold, or None if any one's is unknown or absurd."""
    sizes = [process.memory for process in processes if process.memory is not None]
    return sum(sizes) if len(sizes) == len(processes) and all(0 <= size < 1 << 50 for size in sizes) else None
