"""Tunes Python's garbage collector, whose scans cost time at start-up and while many objects are made."""

import contextlib
import gc
from collections.abc import Iterator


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
