"""Makes meshd's own processes start faster. The library leaves a user's process alone."""

import atexit
import gc
import os
import sys


def as_command() -> None:
    # Collecting garbage as modules load, and again at exit, is a fifth of a short command's time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # pydantic would read the entry points of every installed package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")


def as_daemon() -> None:
    # structlog loads rich where it can, for tracebacks that meshd does not print. None makes an import fail.
    sys.modules.setdefault("rich", None)  # type: ignore[arg-type]
