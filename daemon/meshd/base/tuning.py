"""Tunes the interpreter for meshd's own processes. The library leaves a user's process alone."""

import atexit
import contextlib
import gc
import os
import sys
import time
from collections.abc import Iterator

# A second in which the process used less CPU time than this was a quiet one.
_QUIET_CPU_SECONDS = 0.05
_MIN_CPU_BETWEEN_RELEASES, _MAX_RELEASE_SHARE = 0.5, 0.02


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
            import ctypes

            gc.collect()
            # Only glibc has it.
            if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
                trim(0)
            cost = time.process_time() - self._cpu
            self._due_at = self._cpu + max(_MIN_CPU_BETWEEN_RELEASES, cost / _MAX_RELEASE_SHARE)


def as_command() -> None:
    # Collecting garbage as modules load, and again at exit, is a fifth of a short command's time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # pydantic would read the entry points of every installed package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")


def as_daemon() -> None:
    # structlog loads rich where it can, for tracebacks that meshd does not print. None makes an import fail.
    sys.modules.setdefault("rich", None)  # type: ignore[arg-type]


def started() -> None:
    """Freeze what start-up made, and collect often from now on, as a long-lived process must."""
    gc.freeze()
    gc.set_threshold(2000)


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Pause the collector. While many objects are made, its repeated scans of the heap double the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Pause the collector, then move what was made straight to the oldest generation, unscanned."""
    with uncollected():
        yield
        gc.freeze()
        gc.unfreeze()
