"""Keeps a long-lived daemon as small as it began."""

import ctypes
import gc
import time

# A second in which the process used less CPU time than this was a quiet one.
_QUIET_CPU_SECONDS = 0.05
_MIN_CPU_BETWEEN_RELEASES, _MAX_RELEASE_SHARE = 0.5, 0.02
_M_ARENA_MAX = -8


def use_one_arena() -> None:
    """Call it before any thread starts. glibc gives each thread a heap, whose top it never gives back."""
    if hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.mallopt(_M_ARENA_MAX, 1)


class MemoryReleaser:
    """Gives back what past work has left, once the daemon is quiet. Call `tick` every second.

    An idle process makes too few objects to start a full collection, so an old term's tables and dead
    runners' mappings would stay. And malloc keeps the pages that chunks of files once took.
    """

    def __init__(self) -> None:
        self._cpu = time.process_time()
        self._due_at = self._cpu + _MIN_CPU_BETWEEN_RELEASES

    def tick(self) -> None:
        before, self._cpu = self._cpu, time.process_time()
        if self._cpu - before < _QUIET_CPU_SECONDS and self._cpu >= self._due_at:
            gc.collect()
            # Only glibc has it.
            if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
                trim(0)
            cost = time.process_time() - self._cpu
            self._due_at = self._cpu + max(_MIN_CPU_BETWEEN_RELEASES, cost / _MAX_RELEASE_SHARE)
