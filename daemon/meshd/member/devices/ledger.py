"""One backend's devices over time.

A device keeps its index for as long as the daemon runs. It leaves the pool at its first fault, and
returns when it has had none for a stable period. A reading that fails is no fault: the figures become
unknown, and the device stays until its probe has been silent for `lost_after`.
"""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from meshd.config.member import DeviceSettings
from meshd.member.devices.reading import Reading, Sample
from meshd.member.devices.usage import Others, Ours, Usage
from meshd_protocol.claims import device_key
from meshd_protocol.fleet import Device

# One reading that lacks a device may be a glitch.
_MISSES = 2
_VANISHED = "it has vanished"


@dataclass(frozen=True)
class Trouble:
    """Found outside the probe."""

    why: str
    fatal: bool


@dataclass
class _Entry:
    sample: Sample
    usage: Usage = field(default_factory=Usage)
    others: Others = field(default_factory=Others)
    misses: int = 0
    silent_since: float | None = None
    last_fault: str | None = None
    faulty_at: float = 0


class Ledger:
    def __init__(self, backend: str, settings: DeviceSettings) -> None:
        self.labels: dict[str, str] = {}
        self.note: str | None = None
        self._backend = backend
        self._settings = settings
        self._entries: dict[int, _Entry] = {}

    @property
    def samples(self) -> dict[int, Sample]:
        return {index: entry.sample for index, entry in self._entries.items()}

    def observe(self, reading: Reading, ours: Ours, now: float) -> None:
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
                entry.others = Others()
                entry.misses += not reading.partial
                entry.silent_since = now if entry.silent_since is None else entry.silent_since
        for sample in unknown.values():
            if (new := self._admit(sample, now)) is not None:
                self._update(new, sample, ours, now)

    def devices(self, troubles: Mapping[int, Trouble], now: float) -> list[Device]:
        return [self._judge(index, troubles.get(index), now) for index in sorted(self._entries)]

    def _update(self, index: int, sample: Sample, ours: Ours, now: float) -> None:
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

    def _admit(self, sample: Sample, now: float) -> int | None:
        """Its index, or None while it is not known whether the device with that index has gone."""
        index, entry = sample.index, _Entry(sample)
        if holder := self._entries.get(index):
            if holder.silent_since is None:
                index = next(free for free in itertools.count() if free not in self._entries)
            elif holder.misses < _MISSES:
                return None
            else:
                # It starts as faulty, so that whatever held the old one is stopped.
                entry.last_fault, entry.faulty_at = "it replaces another device", now
        self._entries[index] = entry
        return index

    def _fault(self, entry: _Entry, trouble: Trouble | None, now: float) -> str | None:
        if entry.misses >= _MISSES:
            return _VANISHED
        if fault := entry.sample.fault or (trouble.why if trouble and trouble.fatal else None):
            return fault
        if entry.silent_since is None:
            return None
        if now - entry.silent_since >= self._settings.lost_after:
            return "its probe no longer reports it"
        # Silence is no sign of recovery.
        return entry.last_fault

    def _judge(self, index: int, trouble: Trouble | None, now: float) -> Device:
        entry = self._entries[index]
        sample = entry.sample
        if problem := self._fault(entry, trouble, now):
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
            problem=problem or (trouble.why if trouble else sample.warning),
        )


def _without_digits(note: str | None) -> str:
    return re.sub(r"[0-9]+", "", note or "")
