"""Decides what the owner's use of a machine means for the fleet's items. It is pure.

The policy gives way to the owner quickly and comes back slowly: each condition has a `Debouncer`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from meshd.config.owner import OwnerSettings, parse_hours
from meshd_protocol.fleet import Device
from meshd_protocol.messages import Availability, Load
from meshd_protocol.units import format_size

Action = Literal["run", "freeze", "evict"]

PAUSED = "paused by its owner"
# Below this share of the CPUs nobody else is at work, so any pressure is our own items' doing.
_OTHERS_PRESENT = 0.15
_ROUNDING = 0.01
# A shortage is over once there is this much more than the floor.
_MEMORY_MARGIN = 1.25
# An owner who is out of memory cannot wait for a long checkpoint.
_SHORTAGE_GRACE = 5.0


@dataclass(frozen=True)
class SensorReadings:
    """What the sensors tell the policy. None is a sensor that gave no answer, and counts as calm."""

    others_cpu: float | None = None
    cpu_pressure: float | None = None
    memory_pressure: float | None = None
    memory_available: int | None = None
    memory_total: int = 0
    devices: tuple[Device, ...] = ()
    # Seconds since the last input of anyone logged in; infinite when nobody is.
    login_idle: float | None = None
    on_battery: bool | None = None
    # Local time, in minutes since Monday's midnight.
    minute: int = 0
    unknown: tuple[str, ...] = ()

    @property
    def load(self) -> Load:
        """The figures that go into heartbeats. Pressure counts only while others are at work."""
        weight = 1 if (self.others_cpu or 0) > _OTHERS_PRESENT else 0
        return Load(
            memory_available=self.memory_available,
            others_cpu=self.others_cpu,
            cpu_pressure=self.cpu_pressure and self.cpu_pressure * weight,
            memory_pressure=self.memory_pressure and self.memory_pressure * weight,
            unknown_sensors=list(self.unknown),
        )


class Debouncer:
    """Takes a reason once it has held for `enter` seconds, and drops it once gone for `leave` seconds.

    The first wording is kept, so that a moving figure is not news at every reading.
    """

    def __init__(self, enter: float, leave: float) -> None:
        self.reason: str | None = None
        self._enter = enter
        self._leave = leave
        self._changing_since: float | None = None

    def observe(self, reason: str | None, now: float) -> None:
        if (reason is None) == (self.reason is None):
            self._changing_since = None
            return
        if self._changing_since is None:
            self._changing_since = now
        if now - self._changing_since >= (self._leave if self.reason else self._enter):
            self.reason, self._changing_since = reason, None


@dataclass(frozen=True)
class Verdict:
    """What the member tells the fleet about itself, and what it does with its running items."""

    availability: Availability
    action: Action
    # The most that an evicted item gets between TERM and KILL.
    grace: float
    # Set while less memory than this is available. Items are then evicted until there is, the largest first.
    memory_floor: int | None = None


class OwnerPolicy:
    """Turns readings and pauses into a verdict. `observe` takes each reading; ask `verdict` at any time."""

    def __init__(self, settings: OwnerSettings) -> None:
        self.paused_until = -math.inf
        self.devices_paused_until: dict[str, float] = {}
        self._settings = settings
        self._hours = parse_hours(settings.hours)
        self._cpu = Debouncer(settings.busy_after, settings.calm_after)
        self._stalls = Debouncer(settings.busy_after, settings.calm_after)
        # By key. A device that the owner uses is taken from the fleet, and nothing else is.
        self._devices: dict[str, Debouncer] = {}
        self._shortage = Debouncer(0, settings.calm_after)
        self._battery = Debouncer(0, settings.calm_after)
        self._login = Debouncer(0, settings.calm_after)
        self._outside_hours = Debouncer(0, 0)
        self._freeze_ends: float | None = None
        self._memory_floor: int | None = None

    def observe(self, readings: SensorReadings, now: float) -> None:
        settings = self._settings
        if settings.policy == "off":
            return
        self._cpu.observe(self._cpu_reason(readings), now)
        self._stalls.observe(self._stalls_reason(readings), now)
        self._observe_devices(readings.devices, now)
        floor = settings.memory_floor(readings.memory_total)
        self._shortage.observe(short := self._shortage_reason(readings.memory_available, floor), now)
        self._memory_floor = int(floor * _MEMORY_MARGIN) if short else None
        unplugged = readings.on_battery and not settings.run_on_battery
        self._battery.observe("on battery" if unplugged else None, now)
        typing = readings.login_idle is not None and readings.login_idle < settings.idle_after
        self._login.observe("active login" if typing else None, now)
        allowed = not self._hours or any(span.holds(readings.minute) for span in self._hours)
        self._outside_hours.observe(None if allowed else "outside its allowed hours", now)

        if not self._busy:
            self._freeze_ends = None
        elif self._freeze_ends is None:
            self._freeze_ends = now + settings.freeze_limit
        # A frozen item keeps its memory, so freezing is no help to an owner who needs that.
        if self._busy and (self._stalls.reason or self._shortage.reason):
            self._freeze_ends = now

    def pause(self, devices: Sequence[str], until: float) -> None:
        """Pause the devices with these keys, or the whole machine if there are none."""
        self.devices_paused_until |= dict.fromkeys(devices, until)
        if not devices:
            self.paused_until = until

    def resume(self, devices: Sequence[str]) -> None:
        """Resume the devices with these keys, or the machine and all of its devices if there are none."""
        for key in devices:
            self.devices_paused_until.pop(key, None)
        if not devices:
            self.paused_until, self.devices_paused_until = -math.inf, {}

    def may_become_busy(self, readings: SensorReadings) -> bool:
        """Whether the readings show the first signs of an owner at work."""
        slight = min(self._settings.others_cpu, _OTHERS_PRESENT) / 3
        return not self._busy and (readings.others_cpu or 0) > slight

    def verdict(self, now: float) -> Verdict:
        settings, busy = self._settings, self._busy
        grace = min(settings.max_grace, _SHORTAGE_GRACE) if self._shortage.reason else settings.max_grace
        paused = {key: PAUSED for key, until in self.devices_paused_until.items() if now < until}
        in_use = {key: each.reason for key, each in self._devices.items() if each.reason}
        devices = {key: f"in use by its owner ({reason})" for key, reason in in_use.items()} | paused
        barred = PAUSED if now < self.paused_until else (self._battery.reason or self._outside_hours.reason)
        if barred:
            return Verdict(Availability(busy=busy, unavailable=barred, devices=devices), "evict", grace)
        if short := self._shortage.reason:
            action: Action = "evict" if busy and settings.on_busy != "share" else "run"
            availability = Availability(busy=busy, unavailable=short, devices=devices)
            return Verdict(availability, action, grace, self._memory_floor)
        if not busy or settings.on_busy == "share":
            return Verdict(Availability(busy=busy, devices=devices), "run", grace)
        frozen = settings.on_busy == "freeze" and self._freeze_ends is not None and now < self._freeze_ends
        availability = Availability(busy=busy, unavailable=f"in use by its owner ({busy})", devices=devices)
        return Verdict(availability, "freeze" if frozen else "evict", grace)

    @property
    def _busy(self) -> str | None:
        return self._cpu.reason or self._stalls.reason or self._login.reason

    def _observe_devices(self, devices: Sequence[Device], now: float) -> None:
        found = {each.key: each for each in devices}
        for key in found:
            self._devices.setdefault(key, Debouncer(self._settings.busy_after, self._settings.calm_after))
        for key, debouncer in self._devices.items():
            reason = None
            if device := found.get(key):
                reason = self._gpu_reason(device, debouncer) or self._vram_reason(device)
            debouncer.observe(reason, now)

    def _gpu_reason(self, device: Device, debouncer: Debouncer) -> str | None:
        if device.share is None:
            return None
        others = round(1 - device.share, 6)
        # `share` falls with others' memory too, and that has a threshold of its own.
        if device.memory and others <= (device.others_memory or 0) / device.memory + _ROUNDING:
            return None
        return self._excess(debouncer, "others' gpu", others, self._settings.others_gpu)

    def _vram_reason(self, device: Device) -> str | None:
        # No `calm_ratio` here: a desktop holds its memory for good, and may hold more than that leaves.
        ceiling, held = self._settings.vram_ceiling(device.memory), device.others_memory or 0
        # Unified memory is the machine's own, which `min_memory` watches.
        return f"others' vram {format_size(held)}" if 0 < ceiling < held and not device.unified else None

    def _cpu_reason(self, readings: SensorReadings) -> str | None:
        settings, debouncer = self._settings, self._cpu
        if reason := self._excess(debouncer, "others' cpu", readings.others_cpu, settings.others_cpu):
            return reason
        # Items that fill the cores wait whenever anyone else runs, so a little use by others is not enough.
        if self._above(debouncer, readings.others_cpu, settings.others_cpu * settings.calm_ratio):
            return self._excess(debouncer, "cpu pressure", readings.cpu_pressure, settings.cpu_pressure)
        return None

    def _stalls_reason(self, readings: SensorReadings) -> str | None:
        if not self._above(self._stalls, readings.others_cpu, _OTHERS_PRESENT):
            return None
        limit = self._settings.memory_pressure
        return self._excess(self._stalls, "memory pressure", readings.memory_pressure, limit)

    def _shortage_reason(self, available: int | None, floor: int) -> str | None:
        if available is None or available >= floor * (_MEMORY_MARGIN if self._shortage.reason else 1):
            return None
        return f"short of memory ({format_size(available)} available)"

    def _excess(self, debouncer: Debouncer, signal: str, share: float | None, limit: float) -> str | None:
        """The reason to give for a share that is over its limit. A limit of 1 is no limit."""
        return f"{signal} {share:.2f}" if limit < 1 and self._above(debouncer, share, limit) else None

    def _above(self, debouncer: Debouncer, share: float | None, limit: float) -> bool:
        """Whether a share is over its limit. The limit is lower while the condition holds, for hysteresis."""
        return share is not None and share > limit * (self._settings.calm_ratio if debouncer.reason else 1)
