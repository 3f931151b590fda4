"""The progress bar of `map`: one line on standard error, which a terminal and a notebook both redraw."""

import sys
import time
from typing import Self

from meshd_protocol.answers import JobStatus

_WIDTH = 24
# A quick map shows none.
_FIRST_SECONDS, _PERIOD = 1.0, 0.2


class MapProgress:
    """With `wanted` None, it shows only where a person watches."""

    def __init__(self, wanted: bool | None) -> None:
        watched = bool(sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules
        self._wanted = watched if wanted is None else wanted
        self._due = time.monotonic() + (0 if wanted else _FIRST_SECONDS)
        self._drawn = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._drawn:
            print(file=sys.stderr, flush=True)

    def show(self, status: JobStatus) -> None:
        if self._wanted and (time.monotonic() >= self._due or (self._drawn and status.state.final)):
            self._due, text = time.monotonic() + _PERIOD, line(status)
            print(f"\r{text:{self._drawn}}", end="", file=sys.stderr, flush=True)
            self._drawn = len(text)


def line(status: JobStatus) -> str:
    done = status.succeeded + status.failed
    filled = _WIDTH * done // max(1, status.total)
    bar = "" if status.open else f"[{'#' * filled:-<{_WIDTH}}] "
    notes = [f"{status.seconds:.0f} s", *map(str, status.transfers)]
    count = f"{done:,} of {status.total:,}{' so far' if status.open else ''}"
    return f"job {status.id} {bar}{count}, {', '.join(notes)}"
