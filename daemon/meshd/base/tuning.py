"""Tunes the interpreter for meshd's own processes. The library leaves a user's process alone."""

import atexit
import contextlib
import gc
import os
import sys
from collections.abc import Iterator


def as_command() -> None:
    # Collecting garbage as modules load, and again at exit, is a fifth of a short command's time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # pydantic would read the entry points of every installed package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    # nats-py loads it where it can, for WebSockets, which would add a third. None makes an import fail.
    sys.modules.setdefault("aiohttp", None)  # type: ignore[arg-type]


def as_web_server() -> None:
    if sys.modules.get("aiohttp") is None:
        sys.modules.pop("aiohttp", None)


def as_daemon() -> None:
    # structlog loads rich where it can, for tracebacks that meshd does not print.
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
