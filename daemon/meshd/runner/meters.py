"""What a process has used: its CPU time in seconds, and the most memory that it has held, in bytes."""

from __future__ import annotations

import os
import resource
import sys
from contextlib import suppress

RUSAGE_UNIT = 1 if sys.platform == "darwin" else 1024


def own_peak() -> int:
    """The peak of this process, or of the largest child that it has waited for."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return max(usage.ru_maxrss for usage in usages) * RUSAGE_UNIT


def peak_of(pid: int) -> int | None:
    """The peak of a living process, where the system says."""
    with suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
        for line in status:
            if line.startswith(b"VmHWM:"):
                return int(line.split()[1]) * 1024
    return None


def own_cpu() -> float:
    """The CPU time of this process, and of the children that it has waited for."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def cpu_of(pid: int) -> float:
    """The same for a living process, where the system says."""
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as stat:
        return sum(map(int, stat.read().rpartition(b")")[2].split()[11:15])) / os.sysconf("SC_CLK_TCK")
    return 0
