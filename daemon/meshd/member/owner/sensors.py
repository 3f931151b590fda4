"""Turns counters into readings. Others' CPU is the host's busy time less meshd's own.

Both sides are cumulative counters, so a process that starts and ends between two readings still counts.
"""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from meshd.config.owner import DAY, OwnerSettings
from meshd.member.owner.battery import on_battery
from meshd.member.owner.counters import Counters, CpuSeconds
from meshd.member.owner.logins import desktop_idle, terminal_idle
from meshd.member.owner.readings import Readings
from meshd.member.owner.slow_sensor import SlowSensor

PERIOD = 0.5
RESTING_PERIOD = 2 * PERIOD
# Shares span about a second, which evens out bursts of short processes and the kernel's 10 ms ticks.
_LONGEST_SPAN = 2.5 * PERIOD
# A laptop that starts on battery should not take work first, but a sensor that hangs is not waited for.
_FIRST_ANSWER_SECONDS = 0.05


@dataclass(frozen=True)
class _Sample:
    at: float
    host: CpuSeconds | None
    ours: float
    cpu_stalled: float | None
    memory_stalled: float | None


class Sensors:
    """Reads only the slow sensors that the settings have a use for."""

    def __init__(
        self, settings: OwnerSettings, host_root: Path, our_cpu: Callable[[], float], items_uid: int | None
    ) -> None:
        self._counters = Counters(host_root)
        self._our_cpu = our_cpu
        self._samples: deque[_Sample] = deque()
        self._slow: dict[str, SlowSensor[float]] = {}
        if settings.policy != "off" and not settings.run_on_battery:
            self._slow["battery"] = SlowSensor(lambda: on_battery(host_root))
        if settings.policy != "off" and settings.idle_after:
            self._slow["desktop"] = SlowSensor(lambda: desktop_idle(host_root))
            self._slow["terminals"] = SlowSensor(lambda: terminal_idle(host_root, items_uid))
        for sensor in self._slow.values():
            sensor.answered.wait(_FIRST_ANSWER_SECONDS)

    def read(self, now: float) -> Readings:
        counters = self._counters
        new = _Sample(
            now, counters.cpu(), self._our_cpu(), counters.stalled("cpu"), counters.stalled("memory")
        )
        self._samples.append(new)
        while len(self._samples) > 2 and now - self._samples[0].at > _LONGEST_SPAN:
            self._samples.popleft()
        old, memory, local = self._samples[0], counters.memory(), time.localtime()
        slow = {name: sensor.value for name, sensor in self._slow.items()}
        idle = [seconds for name in ("desktop", "terminals") if (seconds := slow.get(name)) is not None]
        quick = {
            "cpu": new.host,
            "cpu_pressure": new.cpu_stalled,
            "memory": memory,
            "memory_pressure": new.memory_stalled,
        }
        return Readings(
            others_cpu=_others_cpu(old, new),
            cpu_pressure=_share(old.cpu_stalled, new.cpu_stalled, new.at - old.at),
            memory_pressure=_share(old.memory_stalled, new.memory_stalled, new.at - old.at),
            memory_available=memory.available if memory else None,
            memory_total=memory.total if memory else 0,
            login_idle=min(idle, default=None),
            on_battery=None if slow.get("battery") is None else bool(slow["battery"]),
            minute=local.tm_wday * DAY + local.tm_hour * 60 + local.tm_min,
            unknown=tuple(sorted(name for name, value in {**quick, **slow}.items() if value is None)),
        )

    def close(self) -> None:
        for sensor in self._slow.values():
            sensor.close()


def _others_cpu(old: _Sample, new: _Sample) -> float | None:
    if not (old.host and new.host):
        return None
    return _share(old.host.busy, new.host.busy - max(0, new.ours - old.ours), new.host.total - old.host.total)


def _share(before: float | None, after: float | None, whole: float) -> float | None:
    if before is None or after is None or whole <= 0:
        return None
    return round(min(1, max(0, (after - before) / whole)), 3)
