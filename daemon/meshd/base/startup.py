"""Keeps meshd's own processes from loading what they never use. A user's process is left alone."""

import os
import sys

from meshd.base import garbage


def as_command() -> None:
    garbage.starting()
    # pydantic would read the entry points of every installed package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")


def as_daemon() -> None:
    # structlog loads rich where it can, for tracebacks that meshd does not print. None makes an import fail.
    sys.modules.setdefault("rich", None)  # type: ignore[arg-type]
