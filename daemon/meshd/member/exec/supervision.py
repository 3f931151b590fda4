"""Stops, freezes and times one lease, whether or not it has a runner yet."""

import asyncio
import contextlib
import signal
from collections.abc import AsyncIterator, Callable, Iterator
from enum import Enum, auto

from meshd.base.clock import now
from meshd.member.core.events import Run
from meshd.member.exec.runners import Runner
from meshd.runner.channel import BEGAN, EXTRA_ITEMS, OFFSET, SETTING_UP, stamp

# After its items are killed, a runner gets this long to report what they had printed.
_REPORT_SECONDS = 0.5
_STALL_POLL_SECONDS = 0.25
# After the grace, for what a cancelled item had printed.
_STORING_SECONDS = 2.0


class Chore(Enum):
    """The daemon's work for a lease, which may wait for the bus. Each kind is cut short differently."""

    # By any stop.
    PREPARING = auto()
    # At the end of the grace, if the job is ending. Otherwise finished work waits for the store.
    STORING = auto()
    # If the job is ending and the store takes nothing. A retry resumes from a cancelled item's checkpoint.
    SAVING = auto()


class StoppedError(Exception):
    """The lease was stopped while the daemon was working for it."""


class Supervision:
    def __init__(self, run: Run) -> None:
        # Whether its processes have been told to end, from outside or for a time-out.
        self.stopping = False
        # The offsets of the items that were running then.
        self.caught = range(0)
        # The offset of an item that is being stopped for its own fault, and the error that it fails with.
        self.culprit: int | None = None
        self.fault = ""
        self.timed_out = False
        self.setup_timed_out = False
        self._job = run.job
        self._expires = run.expires
        self._runner: Runner | None = None
        self._frozen_at: float | None = None
        self._alarms: set[asyncio.TimerHandle] = set()
        # By the loop's clock, when the grace of a stop from outside ends.
        self._grace_ends: float | None = None
        self._chore: tuple[asyncio.Timeout, Chore] | None = None
        self._discarded = self._store_stalled = False

    def attach(self, runner: Runner) -> None:
        self._runner = runner
        if self._frozen_at is not None:
            runner.freeze(True)
        if self._expires is not None:
            runner.expire_at(self._expires)
        if not runner.set_up:
            stamp(runner.board)
            self.after(self._job.setup_timeout, lambda: self._check_setup(runner))
        if timeout := self._job.timeout:
            self.after(timeout, lambda: self._check_time(runner, timeout))

    def detach(self) -> None:
        runner, self._runner = self._runner, None
        for alarm in self._alarms:
            alarm.cancel()
        if runner and self._expires is not None:
            runner.expire_at(None)
        if runner and self._frozen_at is not None:
            runner.freeze(False)

    def stop(self, grace: float) -> None:
        """Called again, it can only shorten the grace."""
        self._grace_ends = asyncio.get_running_loop().time() + grace
        self._limit_chore()
        self._terminate(grace)

    def discard(self, store_stalled: Callable[[], bool]) -> None:
        """Call it after `stop`, when the job is ending."""
        self._discarded, self._store_stalled = True, store_stalled()
        self._limit_chore()
        self.after(_STALL_POLL_SECONDS, lambda: self.discard(store_stalled))

    def fail(self, error: str, grace: float) -> None:
        """Stops the running item, and charges it. A call of several is handed back, to run in parts."""
        if (runner := self._runner) and not self.stopping:
            if not runner.board[EXTRA_ITEMS] and runner.board[OFFSET] >= 0:
                self.culprit, self.fault = runner.board[OFFSET], error
            self._terminate(grace)

    @contextlib.contextmanager
    def held_still(self) -> Iterator[None]:
        runner = self._runner
        assert runner is not None
        runner.freeze(True)
        try:
            yield
        finally:
            runner.freeze(self._frozen_at is not None)

    def freeze(self, frozen: bool) -> None:
        since = self._frozen_at
        if frozen == (since is not None) or (frozen and self.stopping):
            return
        self._frozen_at = now() if frozen else None
        if runner := self._runner:
            if since is not None:
                # The item's time-out stood still. The runner is frozen, so it cannot be writing here.
                runner.board[BEGAN] = int(min(now(), runner.board[BEGAN] / 1e6 + now() - since) * 1e6)
            runner.freeze(frozen)

    def extend(self, expires: float) -> None:
        self._expires = expires
        if self._runner:
            self._runner.expire_at(expires)

    @contextlib.asynccontextmanager
    async def chore(self, kind: Chore) -> AsyncIterator[None]:
        """Raises `StoppedError` when it is cut short."""
        if self.stopping and kind is Chore.PREPARING:
            raise StoppedError
        limit = asyncio.timeout(None)
        try:
            async with limit:
                self._chore = limit, kind
                self._limit_chore()
                yield
        except TimeoutError:
            if not limit.expired():
                raise
            raise StoppedError from None
        finally:
            self._chore = None
        if self.stopping and kind is Chore.PREPARING:
            raise StoppedError

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        """Unless the lease has ended by then."""

        def ring() -> None:
            self._alarms.remove(alarm)
            action()

        self._alarms.add(alarm := asyncio.get_running_loop().call_later(seconds, ring))

    def _limit_chore(self) -> None:
        if self._chore and self._grace_ends is not None:
            limit, kind = self._chore
            if limit.expired():
                return
            if kind is Chore.PREPARING or (self._discarded and self._store_stalled):
                limit.reschedule(0)
            elif self._discarded and kind is Chore.STORING:
                limit.reschedule(self._grace_ends + _STORING_SECONDS)

    def _terminate(self, grace: float) -> None:
        first, self.stopping = not self.stopping, True
        if runner := self._runner:
            if first:
                self.caught = running(runner)
                runner.signal(signal.SIGTERM, runner=True)
            self.freeze(False)
            self.after(grace, lambda: runner.signal(signal.SIGKILL, runner=False))
            self.after(grace + _REPORT_SECONDS, lambda: runner.signal(signal.SIGKILL, runner=True))

    def _check_setup(self, runner: Runner) -> None:
        if runner.board[OFFSET] != SETTING_UP or self.stopping:
            return
        left = runner.board[BEGAN] / 1e6 + self._job.setup_timeout - now()
        if left > 0 or self._frozen_at is not None:
            self.after(max(left, _REPORT_SECONDS), lambda: self._check_setup(runner))
        else:
            self.setup_timed_out = True
            self._terminate(self._job.grace)

    def _check_time(self, runner: Runner, timeout: float) -> None:
        offset = runner.board[OFFSET]
        left = runner.board[BEGAN] / 1e6 + timeout - now() if offset >= 0 else timeout
        if self._frozen_at is not None:
            left = min(timeout, _REPORT_SECONDS)
        if left > 0:
            self.after(left, lambda: self._check_time(runner, timeout))
        elif not self.stopping:
            self.timed_out = True
            self.fail(f"timed out after {timeout:g} s (timeout)", self._job.grace)


def running(runner: Runner) -> range:
    """The offsets of the items that the runner is on. A set-up counts as the first item's."""
    offset = runner.board[OFFSET]
    if offset < 0:
        return range(offset == SETTING_UP)
    return range(offset, offset + 1 + runner.board[EXTRA_ITEMS])
