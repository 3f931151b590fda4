"""Measures the owner's use of this machine: load, pressure, memory, battery and logins.

Others' CPU is the host's busy time less meshd's own. Both are cumulative counters, so a process that starts
and ends between two readings still counts. Sensors that can block are each read by a `SlowSensor`.
"""

import contextlib
import math
import os
import re
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import psutil

from meshd.base.system_files import head
from meshd.config.owner import DAY, OwnerSettings
from meshd.member.owner.policy import SensorReadings

_UNREADABLE = (OSError, ValueError, LookupError)
# USER_HZ, on every architecture that Python runs on.
_TICKS_PER_SECOND = 100
# Pseudo-terminals and consoles on Linux, then pseudo-terminals on macOS.
_TERMINALS = {"dev/pts": re.compile(r"[0-9]+"), "dev": re.compile(r"tty[1-9][0-9]*|ttys[0-9]{3}")}
_LOGINCTL_SECONDS = 3
PERIOD = 0.5
IDLE_PERIOD = 2 * PERIOD
# Shares span about a second, which evens out bursts of short processes and the kernel's 10 ms ticks.
_MAX_SPAN = 2.5 * PERIOD
# A laptop that starts on battery should not take work first, but a sensor that hangs is not waited for.
_FIRST_ANSWER_SECONDS = 0.05


class CpuSeconds(NamedTuple):
    """Busy and total time, summed over the CPUs. Time that a hypervisor took is in neither figure."""

    busy: float
    total: float


class KernelCounters:
    """Reads the kernel's counters, which takes microseconds. Without /proc they come from psutil."""

    def __init__(self, host_root: Path) -> None:
        self._proc: str | None = str(host_root / "proc")
        # A root that was made only to describe devices says nothing about load.
        if not any(host_root.glob("proc/stat")):
            self._proc = "/proc" if sys.platform == "linux" else None

    def cpu(self) -> CpuSeconds | None:
        if self._proc is None:
            times = psutil.cpu_times()
            return CpuSeconds(sum(times) - times.idle, sum(times))
        with contextlib.suppress(*_UNREADABLE):
            first = head(f"{self._proc}/stat").partition(b"\n")[0]
            user, nice, system, idle, iowait, irq, softirq = map(int, first.split()[1:8])
            busy = user + nice + system + irq + softirq
            return CpuSeconds(busy / _TICKS_PER_SECOND, (busy + idle + iowait) / _TICKS_PER_SECOND)
        return None

    def memory(self) -> tuple[int | None, int]:
        """The bytes that are available, and the total."""
        if self._proc is None:
            memory = psutil.virtual_memory()
            return memory.available, memory.total
        with contextlib.suppress(*_UNREADABLE):
            words = head(f"{self._proc}/meminfo").split()
            available, total = (int(words[words.index(key) + 1]) for key in (b"MemAvailable:", b"MemTotal:"))
            return max(0, available) * 1024, total * 1024
        return None, 0

    def stalled(self, resource: str) -> float | None:
        """Total seconds in which some task waited for a resource (PSI). The averages take 10 s to move."""
        if self._proc:
            with contextlib.suppress(*_UNREADABLE):
                first = head(f"{self._proc}/pressure/{resource}").partition(b"\n")[0]
                return int(first.partition(b"total=")[2]) / 1e6
        return None


class OwnCpu:
    """Counts the CPU time of the daemon and its embedded bus, neither of which is the owner's load."""

    def __init__(self, bus_folder: Path | None) -> None:
        self._folder = bus_folder and bus_folder.resolve()
        self._bus: dict[psutil.Process, float] = {}
        self._ended = 0.0

    def seconds(self) -> float:
        # The server is started again after a full disk.
        if self._folder and not (self._bus and all(each.is_running() for each in self._bus)):
            known, self._bus = self._bus, dict.fromkeys(_children_in(self._folder), 0.0)
            self._ended += sum(seconds for each, seconds in known.items() if each not in self._bus)
        for process in self._bus:
            with contextlib.suppress(psutil.Error):
                times = process.cpu_times()
                self._bus[process] = times.user + times.system
        return time.process_time() + self._ended + sum(self._bus.values())


def _children_in(folder: Path) -> list[psutil.Process]:
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.cwd() == str(folder):
                found.append(process)
    return found


def on_battery(host_root: Path) -> bool | None:
    """Whether the machine runs on its battery. Firmware can take long to say, so this may block."""
    if sys.platform != "linux" and host_root == Path("/"):
        battery = psutil.sensors_battery()
        return bool(battery) and battery.power_plugged is False
    try:
        folder = host_root / "sys/class/power_supply"
        # The battery of a mouse or a headset has the scope `Device`.
        supplies = [supply for supply in folder.iterdir() if _attribute(supply, "scope") != "Device"]
        batteries = [supply for supply in supplies if _attribute(supply, "type") in ("Battery", "UPS")]
        if any(_attribute(supply, "online") == "1" for supply in supplies if supply not in batteries):
            return False
        return any(_attribute(battery, "status") == "Discharging" for battery in batteries)
    except OSError:
        return None


def _attribute(supply: Path, name: str) -> str | None:
    try:
        return (supply / name).read_text(errors="replace").strip()
    except FileNotFoundError:
        return None


def terminal_idle(host_root: Path, runs_items: Callable[[int], bool]) -> float | None:
    """Seconds since the last input at any terminal. As `w` knows, only input sets its access time."""
    inputs: list[float] = []
    seen = False
    for folder, names in _TERMINALS.items():
        with contextlib.suppress(OSError):
            path = os.path.join(host_root, folder)
            for name in filter(names.fullmatch, os.listdir(path)):
                inputs.append(_last_input(path, name, runs_items))
            seen = True
    # A time far in the future is from before the clock was set back, and is no sign of input.
    return min((abs(time.time() - each) for each in inputs), default=math.inf) if seen else None


def _last_input(folder: str, name: str, runs_items: Callable[[int], bool]) -> float:
    with contextlib.suppress(OSError):
        status = os.stat(f"{folder}/{name}")
        # A console that nobody has logged in at is root's, and was touched at boot.
        unused = name.startswith("tty") and status.st_uid == 0
        if not runs_items(status.st_uid) and not unused:
            return status.st_atime
    return -math.inf


def desktop_idle(host_root: Path) -> float | None:
    """0 if a desktop is in use, or else infinite, by logind's delayed hints. It may block."""
    try:
        if not (sessions := [path.name for path in desktops(host_root)]):
            return math.inf
        idle, locked = (_session_property(name, sessions) for name in ("IdleHint", "LockedHint"))
    except (OSError, subprocess.SubprocessError):
        return None
    # KDE and COSMIC never raise the first.
    return (
        0
        if any(hints == (b"no", b"no") for hints in zip_longest(idle, locked, fillvalue=b"no"))
        else math.inf
    )


def desktops(host_root: Path) -> list[Path]:
    """The files of the desktop sessions that are in the foreground."""
    # Beside each session's file is a FIFO, which would block a reader.
    folder = host_root / "run/systemd/sessions"
    return [path for path in folder.iterdir() if path.name.isalnum() and _is_desktop(path)]


def _session_property(name: str, sessions: list[str]) -> list[bytes]:
    return subprocess.run(
        ["loginctl", "show-session", f"--property={name}", "--value", *sessions],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=_LOGINCTL_SECONDS,
        check=True,
    ).stdout.split()


def _is_desktop(session: Path) -> bool:
    lines = set(session.read_bytes().splitlines())
    return {b"ACTIVE=1", b"CLASS=user"} <= lines and bool({b"TYPE=x11", b"TYPE=wayland", b"TYPE=mir"} & lines)


class SlowSensor:
    """Polls a sensor that may block, off the event loop, and holds its latest value until that is stale.

    It has a thread of its own, not an executor's: one that hangs in the kernel must not hold up the exit.
    """

    def __init__(self, read: Callable[[], float | None], period: float = 2, stale_after: float = 10) -> None:
        self.answered = threading.Event()
        self._stale_after = stale_after
        self._latest: tuple[float | None, float] = (None, 0)
        self._closed = threading.Event()
        threading.Thread(target=self._poll, args=(read, period), daemon=True).start()

    @property
    def value(self) -> float | None:
        value, taken = self._latest
        return value if time.monotonic() - taken < self._stale_after else None

    def close(self) -> None:
        self._closed.set()

    def _poll(self, read: Callable[[], float | None], period: float) -> None:
        while not self._closed.is_set():
            self._latest = (read(), time.monotonic())
            self.answered.set()
            self._closed.wait(period)


class _CounterSample(NamedTuple):
    at: float
    host: CpuSeconds | None
    ours: float
    cpu_stalled: float | None
    memory_stalled: float | None


class Sensors:
    """Takes readings of every sensor. Of the slow ones, it starts only those that the settings need."""

    def __init__(
        self,
        settings: OwnerSettings,
        host_root: Path,
        our_cpu: Callable[[], float],
        runs_items: Callable[[int], bool],
    ) -> None:
        self._counters = KernelCounters(host_root)
        self._our_cpu = our_cpu
        self._samples: deque[_CounterSample] = deque()
        self._slow: dict[str, SlowSensor] = {}
        if settings.policy != "off" and not settings.run_on_battery:
            self._slow["battery"] = SlowSensor(lambda: on_battery(host_root))
        if settings.policy != "off" and settings.idle_after:
            self._slow["desktop"] = SlowSensor(lambda: desktop_idle(host_root))
            self._slow["terminals"] = SlowSensor(lambda: terminal_idle(host_root, runs_items))
        for sensor in self._slow.values():
            sensor.answered.wait(_FIRST_ANSWER_SECONDS)

    def read(self, now: float) -> SensorReadings:
        counters = self._counters
        stalled = counters.stalled
        new = _CounterSample(now, counters.cpu(), self._our_cpu(), stalled("cpu"), stalled("memory"))
        self._samples.append(new)
        while len(self._samples) > 2 and now - self._samples[0].at > _MAX_SPAN:
            self._samples.popleft()
        old, local = self._samples[0], time.localtime()
        available, total = counters.memory()
        slow = {name: sensor.value for name, sensor in self._slow.items()}
        idle = [seconds for name in ("desktop", "terminals") if (seconds := slow.get(name)) is not None]
        quick = {
            "cpu": new.host,
            "cpu_pressure": new.cpu_stalled,
            "memory": available,
            "memory_pressure": new.memory_stalled,
        }
        return SensorReadings(
            others_cpu=_others_cpu(old, new),
            cpu_pressure=_share(old.cpu_stalled, new.cpu_stalled, new.at - old.at),
            memory_pressure=_share(old.memory_stalled, new.memory_stalled, new.at - old.at),
            memory_available=available,
            memory_total=total,
            login_idle=min(idle, default=None),
            on_battery=None if slow.get("battery") is None else bool(slow["battery"]),
            minute=local.tm_wday * DAY + local.tm_hour * 60 + local.tm_min,
            unknown=tuple(sorted(name for name, value in {**quick, **slow}.items() if value is None)),
        )

    def close(self) -> None:
        for sensor in self._slow.values():
            sensor.close()


def _others_cpu(old: _CounterSample, new: _CounterSample) -> float | None:
    if not (old.host and new.host):
        return None
    return _share(old.host.busy, new.host.busy - max(0, new.ours - old.ours), new.host.total - old.host.total)


def _share(before: float | None, after: float | None, whole: float) -> float | None:
    if before is None or after is None or whole <= 0:
        return None
    return round(min(1, max(0, (after - before) / whole)), 3)
