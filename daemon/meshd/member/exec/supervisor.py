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


class IoPhase(Enum):
    """The daemon's own work for a lease, which may wait for the bus. Each kind is cut short differently."""

    # By any stop.
    PREPARING = auto()
    # At the end of the grace, if the job is ending. Otherwise finished work waits for the store.
    STORING = auto()
    # If the job is ending and the store takes nothing. A retry resumes from a cancelled item's checkpoint.
    SAVING = auto()


class StoppedError(Exception):
    """The lease was stopped while the daemon was working for it."""


class Supervisor:
    def __init__(self, run: Run) -> None:
        # Whether its processes have been told to end, from outside or for a time-out.
        self.stopping = False
        # The offsets of the items that were running then.
        self.interrupted = range(0)
        # The offset of an item that is being stopped for its own fault, and the error that it fails with.
        self.failed_offset: int | None = None
        self.failure = ""
        self.timed_out = False
        self.setup_timed_out = False
        self._job = run.job
        self._expires = run.expires
        self._runner: Runner | None = None
        self._frozen_at: float | None = None
        self._timers: set[asyncio.TimerHandle] = set()
        # By the loop's clock, when the grace of a stop from outside ends.
        self._grace_ends: float | None = None
        self._io_phase: tuple[asyncio.Timeout, IoPhase] | None = None
        self._discarded = self._store_stalled = False

    def attach(self, runner: Runner) -> None:
        self._runner = runner
        if self._frozen_at is not None:
            runner.freeze(True)
        if self._expires is not None:
            runner.expire_at(self._expires)
        if not runner.set_up:
            stamp(runner.cursor)
            self.after(self._job.setup_timeout, lambda: self._check_setup(runner))
        if timeout := self._job.timeout:
            self.after(timeout, lambda: self._check_time(runner, timeout))

    def detach(self) -> None:
        runner, self._runner = self._runner, None
        for timer in self._timers:
            timer.cancel()
        if runner and self._expires is not None:
            runner.expire_at(None)
        if runner and self._frozen_at is not None:
            runner.freeze(False)

    def stop(self, grace: float) -> None:
        """Sends TERM, and KILL after the grace. Called again, it can only shorten the grace."""
        self._grace_ends = asyncio.get_running_loop().time() + grace
        self._limit_io_phase()
        self._terminate(grace)

    def discard(self, store_stalled: Callable[[], bool]) -> None:
        """Limits how long the lease waits for the store. Call it after `stop`, when the job is ending."""
        self._discarded, self._store_stalled = True, store_stalled()
        self._limit_io_phase()
        self.after(_STALL_POLL_SECONDS, lambda: self.discard(store_stalled))

    def fail(self, error: str, grace: float) -> None:
        """Stops the running item, and charges it. A call of several is handed back, to run in parts."""
        if (runner := self._runner) and not self.stopping:
            if not runner.cursor[EXTRA_ITEMS] and runner.cursor[OFFSET] >= 0:
                self.failed_offset, self.failure = runner.cursor[OFFSET], error
            self._terminate(grace)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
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
                runner.cursor[BEGAN] = int(min(now(), runner.cursor[BEGAN] / 1e6 + now() - since) * 1e6)
            runner.freeze(frozen)

    def extend(self, expires: float) -> None:
        self._expires = expires
        if self._runner:
            self._runner.expire_at(expires)

    @contextlib.asynccontextmanager
    async def io_phase(self, kind: IoPhase) -> AsyncIterator[None]:
        """Wraps the daemon's work for the lease. Raises `StoppedError` when that is cut short."""
        if self.stopping and kind is IoPhase.PREPARING:
            raise StoppedError
        limit = asyncio.timeout(None)
        try:
            async with limit:
                self._io_phase = limit, kind
                self._limit_io_phase()
                yield
        except TimeoutError:
            if not limit.expired():
                raise
            raise StoppedError from None
        finally:
            self._io_phase = None
        if self.stopping and kind is IoPhase.PREPARING:
            raise StoppedError

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        """Schedules an action, which is cancelled if the lease ends first."""

        def fire() -> None:
            self._timers.remove(timer)
            action()

        self._timers.add(timer := asyncio.get_running_loop().call_later(seconds, fire))

    def _limit_io_phase(self) -> None:
        if self._io_phase and self._grace_ends is not None:
            limit, kind = self._io_phase
            if limit.expired():
                return
            if kind is IoPhase.PREPARING or (self._discarded and self._store_stalled):
                limit.reschedule(0)
            elif self._discarded and kind is IoPhase.STORING:
                limit.reschedule(self._grace_ends + _STORING_SECONDS)

    def _terminate(self, grace: float) -> None:
        first, self.stopping = not self.stopping, True
        if runner := self._runner:
            if first:
                self.interrupted = running_offsets(runner)
                runner.signal(signal.SIGTERM, runner=True)
            self.freeze(False)
            self.after(grace, lambda: runner.signal(signal.SIGKILL, runner=False))
            self.after(grace + _REPORT_SECONDS, lambda: runner.signal(signal.SIGKILL, runner=True))

    def _check_setup(self, runner: Runner) -> None:
        if runner.cursor[OFFSET] != SETTING_UP or self.stopping:
            return
        left = runner.cursor[BEGAN] / 1e6 + self._job.setup_timeout - now()
        if left > 0 or self._frozen_at is not None:
            self.after(max(left, _REPORT_SECONDS), lambda: self._check_setup(runner))
        else:
            self.setup_timed_out = True
            self._terminate(self._job.grace)

    def _check_time(self, runner: Runner, timeout: float) -> None:
        offset = runner.cursor[OFFSET]
        left = runner.cursor[BEGAN] / 1e6 + timeout - now() if offset >= 0 else timeout
        if self._frozen_at is not None:
            left = min(timeout, _REPORT_SECONDS)
        if left > 0:
            self.after(left, lambda: self._check_time(runner, timeout))
        elif not self.stopping:
            self.timed_out = True
            self.fail(f"timed out after {timeout:g} s (timeout)", self._job.grace)


def running_offsets(runner: Runner) -> range:
    """The offsets of the items that the runner is on. A set-up counts as the first item's."""
    offset = runner.cursor[OFFSET]
    if offset < 0:
        return range(offset == SETTING_UP)
    return range(offset, offset + 1 + runner.cursor[EXTRA_ITEMS])
