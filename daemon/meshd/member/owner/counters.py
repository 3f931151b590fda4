"""The kernel's counters, which take microseconds to read. Without /proc they come from psutil."""

import contextlib
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

from meshd.base.kernel_files import head

_UNREADABLE = (OSError, ValueError, LookupError)
# USER_HZ, on every architecture that Python runs on.
_TICKS_A_SECOND = 100


@dataclass(frozen=True)
class CpuSeconds:
    """Summed over the CPUs. Time that a hypervisor took is in neither figure."""

    busy: float
    total: float


@dataclass(frozen=True)
class Memory:
    available: int
    total: int


class Counters:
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
            return CpuSeconds(busy / _TICKS_A_SECOND, (busy + idle + iowait) / _TICKS_A_SECOND)
        return None

    def memory(self) -> Memory | None:
        if self._proc is None:
            memory = psutil.virtual_memory()
            return Memory(memory.available, memory.total)
        with contextlib.suppress(*_UNREADABLE):
            words = head(f"{self._proc}/meminfo").split()
            available, total = (int(words[words.index(key) + 1]) for key in (b"MemAvailable:", b"MemTotal:"))
            return Memory(max(0, available) * 1024, total * 1024)
        return None

    def stalled(self, resource: str) -> float | None:
        """Seconds in which some task waited for it. The kernel's own averages take 10 s to move."""
        if self._proc:
            with contextlib.suppress(*_UNREADABLE):
                first = head(f"{self._proc}/pressure/{resource}").partition(b"\n")[0]
                return int(first.partition(b"total=")[2]) / 1e6
        return None
