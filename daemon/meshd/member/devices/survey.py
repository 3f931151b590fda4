"""Turns the probes' readings into a survey of this machine's devices. It is pure.

A device keeps its index for as long as the daemon runs. It leaves the pool at its first fault, and
returns when it has had none for a stable period. A reading that fails is no fault: the figures become
unknown, and the device stays until its probe has been silent for `lost_after`. After a fatal event it
stays out until it has been reset or resumed.
"""

import itertools
import re
from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass, field, replace

from meshd.config.member import DeviceSettings
from meshd.member.devices.probes.reading import ProbeReading, Sample
from meshd.member.devices.usage import OthersUse, UsageTracker
from meshd_protocol.fleet import Device
from meshd_protocol.resources import device_key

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
        # By identity, the fatal events that keep devices out.
        self.fatal: dict[str, str] = {}
        self.labels: dict[str, str] = {}
        self.note: str | None = None
        self._backend = backend
        self._settings = settings
        self._entries: dict[int, _TrackedDevice] = {}

    @property
    def samples(self) -> dict[int, Sample]:
        return {index: entry.sample for index, entry in self._entries.items()}

    @property
    def broken(self) -> list[str]:
        """The identities of the devices that may need a reset."""
        return [each.identity for each in self.samples.values() if each.fault or each.identity in self.fatal]

    def resume(self, keys: Collection[str]) -> None:
        """Forgets the fatal events of the devices with these keys, or of all if there are none."""
        for index, sample in self.samples.items():
            if not keys or device_key(self._backend, index) in keys:
                self.fatal.pop(sample.identity, None)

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
        offered = (
            index
            for index, sample in sorted(self.samples.items())
            if not sample.built_in or device_key(self._backend, index) in self._settings.include
        )
        return [self._device(index, adapter_faults.get(index), now) for index in offered]

    def _update(self, index: int, sample: Sample, ours: OwnUse, now: float) -> None:
        entry = self._entries[index]
        if sample.fatal_event:
            self.fatal[sample.identity] = sample.fatal_event
        elif not sample.fault and (entry.sample.fault or entry.misses >= _MISSES_TO_VANISH):
            # What the driver itself held against it is gone, so it has been reset.
            self.fatal.pop(sample.identity, None)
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
        if event := self.fatal.get(entry.sample.identity):
            return f"{event}; reset it, and run `meshd resume`"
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
            driver_memory=sample.driver_memory,
            memory_used=sample.memory_used,
            utilization=sample.utilization,
            others_memory=entry.others.memory,
            share=entry.others.share(sample.memory),
            healthy=not problem,
            problem=problem or (adapter_fault.why if adapter_fault else sample.warning),
        )


def _without_digits(note: str | None) -> str:
    return re.sub(r"[0-9]+", "", note or "")
