"""Python's cycle collector, kept out of the way."""

import atexit
import contextlib
import gc
from collections.abc import Iterator


def starting() -> None:
    """Scanning modules as they load, and again at exit, is a fifth of a short command's time.

    Only for meshd's own processes: the library leaves a user's collector alone.
    """
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def started() -> None:
    """For a process that lives long, and so has to collect its garbage soon."""
    gc.freeze()
    gc.set_threshold(2000)


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """While many objects are made, the collector scans the heap over and over, which doubles the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def building() -> Iterator[None]:
    """For objects that will last. They go straight to the oldest generation, unscanned."""
    with uncollected():
        yield
        gc.freeze()
        gc.unfreeze()
