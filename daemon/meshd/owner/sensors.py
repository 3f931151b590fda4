"""Reads the machine's load. Others' CPU is the host's busy time less that of meshd's own processes."""

import contextlib
from pathlib import Path

import psutil

from meshd_protocol.messages import Load

# Pressure that our own items cause says nothing about the owner.
_OTHERS_PRESENT = 0.1


class Sensors:
    def __init__(self) -> None:
        self._last: tuple[float, float, float] | None = None
        self._below = 0.0

    def read(self, *, working: bool) -> Load:
        """`working` is whether any runner can have used CPU since the last reading."""
        times = psutil.cpu_times()
        # Linux counts guests' time in user time too.
        total = sum(times) - getattr(times, "guest", 0) - getattr(times, "guest_nice", 0)
        busy = total - times.idle - getattr(times, "iowait", 0) - getattr(times, "steal", 0)
        me = psutil.Process()
        if working:
            self._below = sum(map(_cpu_seconds, me.children(recursive=True)))
        ours = _cpu_seconds(me) + self._below
        last, self._last = self._last, (total, busy, ours)
        others = None
        if last and total > last[0]:
            others = round(min(1, max(0, (busy - last[1] - max(0, ours - last[2])) / (total - last[0]))), 3)
        return Load(
            memory_available=psutil.virtual_memory().available,
            others_cpu=others,
            cpu_pressure=_pressure("cpu") if (others or 0) > _OTHERS_PRESENT else 0,
            memory_pressure=_pressure("memory"),
        )


def _cpu_seconds(process: psutil.Process) -> float:
    """With the children that it has reaped, so that short-lived items count as ours."""
    with contextlib.suppress(psutil.Error):
        times = process.cpu_times()
        return times.user + times.system + times.children_user + times.children_system
    return 0


def _pressure(resource: str) -> float | None:
    with contextlib.suppress(OSError):
        return min(1, float(Path("/proc/pressure", resource).read_text().split()[1].partition("=")[2]) / 100)
    return None
