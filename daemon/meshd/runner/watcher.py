"""The runner's second thread. It hands back what a slow lease has not started, and notices a dead guard."""

from __future__ import annotations

import _thread
import os
from contextlib import suppress

from .channel import now
from .programs import die_with_family

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .batch import Batch
    from .programs import Program

_GUARD = os.getppid()


class Watcher:
    """It is woken only when a lease is due sooner than it would look anyway."""

    def __init__(self) -> None:
        self._watched: tuple[Batch, Program] | None = None
        # It is set before `_watched` is read, and read after that is set. So no lease goes unseen.
        self._looks_at = 0.0
        self._bell = _thread.allocate_lock()
        self._bell.acquire()
        # Not `threading`, which is slow to import and would be joined at exit.
        _thread.start_new_thread(self._serve, ())

    def watch(self, batch: Batch, program: Program) -> None:
        self._watched = batch, program
        if batch.due < self._looks_at and self._bell.locked():
            self._bell.release()

    def rest(self) -> None:
        self._watched = None

    def _serve(self) -> None:
        while True:
            self._looks_at = float("inf")
            seconds = self._look()
            if seconds is not None:
                self._looks_at = now() + seconds
            self._bell.acquire(timeout=-1 if seconds is None else seconds)

    def _look(self) -> float | None:
        """Returns in how many seconds to look again."""
        if not (watched := self._watched):
            return None
        batch, program = watched
        left = batch.due - now()
        if left > 0:
            return left
        if os.getppid() != _GUARD:
            die_with_family()
        if not batch.overran and not batch.order["one_report"]:
            batch.overran = True
            batch.start_no_more()
            batch.peak_memory = program.peak_memory()
            with suppress(OSError):
                batch.report(done=False)
        return 1
