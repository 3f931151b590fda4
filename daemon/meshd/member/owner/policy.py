"""Decides what the owner's use of a machine means for the fleet's items. It enters fast and leaves slowly."""

import math
from dataclasses import dataclass
from typing import Literal

from meshd.config.owner import OwnerSettings, parse_hours
from meshd.member.owner.device_use import DeviceUse
from meshd.member.owner.latch import Latch
from meshd.member.owner.readings import OTHERS_PRESENT, Readings
from meshd_protocol.messages import Availability
from meshd_protocol.units import format_size

Action = Literal["run", "freeze", "evict"]

PAUSED = "paused by its owner"
# A shortage is over once there is this much more than the floor.
_MEMORY_MARGIN = 1.25
# An owner who is out of memory cannot wait for a long checkpoint.
_SHORTAGE_GRACE = 5.0


@dataclass(frozen=True)
class Verdict:
    availability: Availability
    action: Action
    # The most that an evicted item gets between TERM and KILL.
    grace: float
    # Set while less memory than this is available. Items are then evicted until there is, the largest first.
    memory_floor: int | None = None


class OwnerPolicy:
    """`observe` takes each reading; `verdict` may be asked at any time."""

    def __init__(self, settings: OwnerSettings) -> None:
        self.paused_until = -math.inf
        self.devices_paused_until: dict[str, float] = {}
        self._settings = settings
        self._hours = parse_hours(settings.hours)
        self._cpu = Latch(settings.busy_after, settings.calm_after)
        self._stalls = Latch(settings.busy_after, settings.calm_after)
        self._devices = DeviceUse(settings)
        self._shortage = Latch(0, settings.calm_after)
        self._battery = Latch(0, settings.calm_after)
        self._login = Latch(0, settings.calm_after)
        self._closed = Latch(0, 0)
        self._freeze_ends: float | None = None
        self._floor_missed: int | None = None

    def observe(self, readings: Readings, now: float) -> None:
        settings = self._settings
        if settings.policy == "off":
            return
        self._cpu.observe(self._cpu_reason(readings), now)
        self._stalls.observe(self._stalls_reason(readings), now)
        self._devices.observe(readings.devices, now)
        self._shortage.observe(short := self._shortage_reason(readings), now)
        floor = settings.memory_floor(readings.memory_total)
        self._floor_missed = int(floor * _MEMORY_MARGIN) if short else None
        unplugged = readings.on_battery and not settings.run_on_battery
        self._battery.observe("on battery" if unplugged else None, now)
        typing = readings.login_idle is not None and readings.login_idle < settings.idle_after
        self._login.observe("active login" if typing else None, now)
        allowed = not self._hours or any(span.holds(readings.minute) for span in self._hours)
        self._closed.observe(None if allowed else "outside its allowed hours", now)

        if not self._busy:
            self._freeze_ends = None
        elif self._freeze_ends is None:
            self._freeze_ends = now + settings.freeze_limit
        # A frozen item keeps its memory, so freezing is no help to an owner who needs that.
        if self._busy and (self._stalls.reason or self._shortage.reason):
            self._freeze_ends = now

    def stirring(self, readings: Readings) -> bool:
        """Whether these may be the first signs of an owner at work."""
        slight = min(self._settings.others_cpu, OTHERS_PRESENT) / 3
        return not self._busy and (readings.others_cpu or 0) > slight

    def verdict(self, now: float) -> Verdict:
        settings, busy = self._settings, self._busy
        grace = min(settings.max_grace, _SHORTAGE_GRACE) if self._shortage.reason else settings.max_grace
        paused = {key: PAUSED for key, until in self.devices_paused_until.items() if now < until}
        devices = self._devices.in_use | paused
        barred = self._battery.reason or self._closed.reason
        if barred := PAUSED if now < self.paused_until else barred:
            return Verdict(Availability(busy=busy, unavailable=barred, devices=devices), "evict", grace)
        if short := self._shortage.reason:
            action: Action = "evict" if busy and settings.on_busy != "share" else "run"
            return Verdict(
                Availability(busy=busy, unavailable=short, devices=devices), action, grace, self._floor_missed
            )
        if not busy or settings.on_busy == "share":
            return Verdict(Availability(busy=busy, devices=devices), "run", grace)
        frozen = settings.on_busy == "freeze" and self._freeze_ends is not None and now < self._freeze_ends
        availability = Availability(busy=busy, unavailable=f"in use by its owner ({busy})", devices=devices)
        return Verdict(availability, "freeze" if frozen else "evict", grace)

    @property
    def _busy(self) -> str | None:
        return self._cpu.reason or self._stalls.reason or self._login.reason

    def _cpu_reason(self, readings: Readings) -> str | None:
        settings, latch = self._settings, self._cpu
        if reason := self._over(latch, "others' cpu", readings.others_cpu, settings.others_cpu):
            return reason
        # Items that fill the cores wait whenever anyone else runs, so a little use by others is not enough.
        if self._above(latch, readings.others_cpu, settings.others_cpu * settings.calm_ratio):
            return self._over(latch, "cpu pressure", readings.cpu_pressure, settings.cpu_pressure)
        return None

    def _stalls_reason(self, readings: Readings) -> str | None:
        if not self._above(self._stalls, readings.others_cpu, OTHERS_PRESENT):
            return None
        limit = self._settings.memory_pressure
        return self._over(self._stalls, "memory pressure", readings.memory_pressure, limit)

    def _shortage_reason(self, readings: Readings) -> str | None:
        floor = self._settings.memory_floor(readings.memory_total)
        available = readings.memory_available
        if available is None or available >= floor * (_MEMORY_MARGIN if self._shortage.reason else 1):
            return None
        return f"short of memory ({format_size(available)} available)"

    def _over(self, latch: Latch, signal: str, share: float | None, limit: float) -> str | None:
        return f"{signal} {share:.2f}" if limit < 1 and self._above(latch, share, limit) else None

    def _above(self, latch: Latch, share: float | None, limit: float) -> bool:
        return share is not None and share > limit * (self._settings.calm_ratio if latch.reason else 1)
