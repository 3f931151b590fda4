"""Turns the probes' readings into a survey of this machine's devices. It is pure.

A device keeps its index for as long as the daemon runs. It leaves the pool at its first fault, and
returns when it has had none for a stable period. A reading that fails is no fault: the figures become
unknown, and the device stays until its probe has been silent for `lost_after`.
"""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from meshd.config.member import DeviceSettings
from meshd.member.devices.probes.reading import ProbeReading, Process, Sample
from meshd_protocol.fleet import Device
from meshd_protocol.resources import device_key

# Utilisation is an average over the last moments, so an item's lingers after it has gone.
_LINGER_SECONDS = 3
_IDLE_UTILIZATION = 0.1
# One reading that lacks a device may be a glitch.
_MISSES_TO_VANISH = 2


@dataclass(frozen=True)
class Survey:
    """This machine's devices and the labels that they bring, as the member reports them."""

    devices: list[Device] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)
    # By backend, why its probe failed or what it could not read.
    errors: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class OwnUse:
    """The processes of items and runners, and the keys of the devices that they were given."""

    pids: Set[int] = frozenset()
    devices: Set[str] = frozenset()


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


class UsageTracker:
    """Works out how much of one device others use, from the vendor's totals and its list of processes."""

    def __init__(self) -> None:
        self._ours_until = float("-inf")
        # Others' processes that were there while the device idled.
        self._idle_pids: set[int] = set()

    def others(self, sample: Sample, own: Collection[int], now: float, *, held: bool) -> OthersUse:
        """Take in a sample and return others' use. `held`: an item or a warm runner has the device."""
        if sample.processes is None:
            if held:
                self._ours_until = now + _LINGER_SECONDS
            # Where no item has been, everything is someone else's. Elsewhere there is no telling.
            used = None if sample.driver_holds_memory else sample.memory_used
            return OthersUse() if now < self._ours_until else OthersUse(used, sample.utilization)
        ours = [process for process in sample.processes if process.pid in own]
        theirs = [process for process in sample.processes if process.pid not in own]
        if ours:
            self._ours_until = now + _LINGER_SECONDS
        elif sample.utilization is not None:
            self._idle_pids = {process.pid for process in theirs if sample.utilization < _IDLE_UTILIZATION}
        busy = sample.utilization
        if busy and now < self._ours_until:
            busy = self._their_utilization(busy, ours, theirs)
        return OthersUse(_their_memory(sample, ours, theirs), busy)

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


def _their_memory(sample: Sample, ours: Sequence[Process], theirs: Sequence[Process]) -> int | None:
    mine, listed = _total_memory(ours), _total_memory(theirs)
    if sample.memory_used is None or mine is None or sample.driver_holds_memory:
        return listed if listed is None or sample.memory is None else min(listed, sample.memory)
    # Not every user of memory is listed.
    return max(0, sample.memory_used - mine)


def _total_memory(processes: Sequence[Process]) -> int | None:
    """The memory that the processes hold, or None if any one's is unknown or absurd."""
    sizes = [process.memory for process in processes if process.memory is not None]
    return sum(sizes) if len(sizes) == len(processes) and all(0 <= size < 1 << 50 for size in sizes) else None


@dataclass(frozen=True)
class AdapterFault:
    """An NPU's network adapters are down. A fatal fault takes the device out of the pool."""

    why: str
    fatal: bool


@dataclass
class _TrackedDevice:
    sample: Sample
    usage: UsageTracker = field(default_factory=UsageTracker)
    others: OthersUse = field(default_factory=OthersUse)
    misses: int = 0
    silent_since: float | None = None
    last_fault: str | None = None
    faulty_at: float = 0


class DeviceTracker:
    """Follows the indexes and the health of one backend's devices from reading to reading."""

    def __init__(self, backend: str, settings: DeviceSettings) -> None:
        self.labels: dict[str, str] = {}
        self.note: str | None = None
        self._backend = backend
        self._settings = settings
        self._entries: dict[int, _TrackedDevice] = {}

    @property
    def samples(self) -> dict[int, Sample]:
        return {index: entry.sample for index, entry in self._entries.items()}

    def observe(self, reading: ProbeReading, ours: OwnUse, now: float) -> None:
        # A note may quote a time or a PID, and each change to it is announced to the fleet.
        if _without_digits(reading.note) != _without_digits(self.note):
            self.note = reading.note
        if not reading.partial:
            self.labels = reading.labels
        unknown = {sample.identity: sample for sample in reading.samples}
        for index, entry in self._entries.items():
            if sample := unknown.pop(entry.sample.identity, None):
                self._update(index, sample, ours, now)
            else:
                entry.sample = replace(entry.sample, memory_used=None, utilization=None)
                entry.others = OthersUse()
                if not reading.partial:
                    entry.misses += 1
                entry.silent_since = now if entry.silent_since is None else entry.silent_since
        for sample in unknown.values():
            if (new := self._add(sample, now)) is not None:
                self._update(new, sample, ours, now)

    def devices(self, adapter_faults: Mapping[int, AdapterFault], now: float) -> list[Device]:
        return [self._device(index, adapter_faults.get(index), now) for index in sorted(self._entries)]

    def _update(self, index: int, sample: Sample, ours: OwnUse, now: float) -> None:
        entry = self._entries[index]
        # Claims are counted against a size, which one bad reading must not take away.
        entry.sample = replace(
            sample,
            name=sample.name or entry.sample.name,
            memory=sample.memory or entry.sample.memory,
            compute_capability=sample.compute_capability or entry.sample.compute_capability,
        )
        held = device_key(self._backend, index) in ours.devices
        entry.others = entry.usage.others(entry.sample, ours.pids, now, held=held)
        entry.misses, entry.silent_since = 0, None

    def _add(self, sample: Sample, now: float) -> int | None:
        """Start to track a device, and return its index. None while the index's holder may still return."""
        index, entry = sample.index, _TrackedDevice(sample)
        if holder := self._entries.get(index):
            if holder.silent_since is None:
                index = next(free for free in itertools.count() if free not in self._entries)
            elif holder.misses < _MISSES_TO_VANISH:
                return None
            else:
                # It starts as faulty, so that whatever held the old one is stopped.
                entry.last_fault, entry.faulty_at = "it replaces another device", now
        self._entries[index] = entry
        return index

    def _fault(self, entry: _TrackedDevice, adapter_fault: AdapterFault | None, now: float) -> str | None:
        if entry.misses >= _MISSES_TO_VANISH:
            return "it has vanished"
        if entry.sample.fault:
            return entry.sample.fault
        if adapter_fault and adapter_fault.fatal:
            return adapter_fault.why
        if entry.silent_since is None:
            return None
        if now - entry.silent_since >= self._settings.lost_after:
            return "its probe no longer reports it"
        # Silence is no sign of recovery.
        return entry.last_fault

    def _device(self, index: int, adapter_fault: AdapterFault | None, now: float) -> Device:
        entry = self._entries[index]
        sample = entry.sample
        if problem := self._fault(entry, adapter_fault, now):
            entry.last_fault, entry.faulty_at = problem, now
        elif entry.last_fault and now - entry.faulty_at < self._settings.stable_after:
            problem = f"waiting to be stable after: {entry.last_fault}"
        else:
            entry.last_fault = None
        reserved = self._settings.reserved(self._backend, index)
        return Device(
            backend=self._backend,
            index=index,
            ordinal=sample.ordinal,
            name=sample.name[:200],
            uuid=sample.uuid,
            address=sample.address,
            compute_capability=sample.compute_capability,
            unified=sample.unified,
            memory=sample.memory,
            reserved=min(reserved, sample.memory or reserved),
            memory_used=sample.memory_used,
            utilization=sample.utilization,
            others_memory=entry.others.memory,
            share=entry.others.share(sample.memory),
            healthy=not problem,
            problem=problem or (adapter_fault.why if adapter_fault else sample.warning),
        )


def _without_digits(note: str | None) -> str:
    return re.sub(r"[0-9]+", "", note or "")
