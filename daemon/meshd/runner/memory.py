"""The most memory that a process has held, in bytes."""

from __future__ import annotations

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
