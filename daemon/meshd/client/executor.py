"""`concurrent.futures` on a fleet. Each call is an item of one open job.

A call can be cancelled until it is sent. So only enough are sent to keep the slots busy: two for each, or
what they finish in a moment if that is more.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable
from concurrent import futures
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

from meshd.client.appending import Appender
from meshd.client.connection import JobProxy, abandon
from meshd.client.loop_thread import LoopThread
from meshd.client.outcomes import Outcomes, outcomes_of
from meshd.client.pickling import Pickler
from meshd.client.results import JobFailedError, read_pages
from meshd.client.upload import Blob
from meshd_protocol import codec
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.job import JobState

T = TypeVar("T")
P = ParamSpec("P")
_AHEAD_SECONDS = 0.5


class BrokenFleetError(futures.BrokenExecutor):
    """The executor's job has ended early, or its client was closed. The cause says why."""


class Executor(futures.Executor):
    """`Client.executor` makes it. `job` is the id of its job."""

    def __init__(
        self,
        job: JobProxy,
        appender: Appender,
        pickler: Pickler,
        thread: LoopThread,
        slots: int,
        on_end: Callable[[], None],
    ) -> None:
        self.job = job.id
        # Dask reads this name, to know how many calls to keep submitted.
        self._max_workers = slots
        self._proxy = job
        self._appender = appender
        self._pickler = pickler
        self._on_end = on_end
        self._lock = threading.Lock()
        self._shut_down = False
        self._broken: BaseException | None = None
        self._sent: dict[int, futures.Future[Any]] = {}
        self._finished = 0
        # For the last moment: when calls finished, and how many had by then.
        self._history: deque[tuple[float, int]] = deque([(0, 0)])
        appender.starts, appender.allowed = self._start, 2 * slots
        # A thread of its own, so that a callback may block, or use the client.
        self._reader = threading.Thread(target=self._read, args=(thread,), name="meshd-executor", daemon=True)
        self._reader.start()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> futures.Future[T]:
        """Schedules a call. The function and its arguments are taken as they are now."""
        future, blobs, failure = futures.Future[T](), list[Blob](), None
        try:
            packed = codec.pack(self._pickler.call(fn, (args, kwargs), blobs))
        except Exception as error:
            failure = error
        with self._lock:
            if self._broken:
                raise BrokenFleetError(f"the executor is broken: {self._broken}") from self._broken
            if self._shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if failure is None:
                self._appender.add((packed, blobs, future))
        if failure:
            future.set_exception(failure)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._shut_down = True
        if cancel_futures:
            # Those that there is room for count as started, even if the client's loop has yet to see them.
            self._cancel_unsent(spare=self._appender.allowed - self._appender.taken)
        self._appender.end()
        if wait and threading.current_thread() is not self._reader:
            self._reader.join()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Ctrl-C reaches a process pool's workers too. Here it has to be passed on.
        if kind is KeyboardInterrupt:
            self.terminate_workers()
        self.shutdown()

    def terminate_workers(self) -> None:
        """Stops the calls that are running, and cancels the others."""
        self._cancel_unsent(spare=0)
        self.shutdown(wait=False)
        self._on_end()

    def _cancel_unsent(self, spare: float) -> None:
        for future in self._take_unsent(spare):
            future.cancel()
            future.set_running_or_notify_cancel()

    def _start(self, future: futures.Future[Any], index: int) -> bool:
        if started := future.set_running_or_notify_cancel():
            self._sent[index] = future
        return started

    def _take_unsent(self, spare: float = 0) -> list[futures.Future[Any]]:
        taken = []
        with suppress(IndexError):
            while len(self._appender.waiting) > spare:
                taken.append(self._appender.waiting.pop()[2])
        return taken

    async def _outcomes(self) -> AsyncGenerator[list[Outcomes], None]:
        job, sending = self._proxy, asyncio.create_task(self._appender.send_all())
        job.discarding = True
        try:
            async for page in read_pages(job, inputs=False, in_order=False):
                self._allow_more(sum(each.stop - each.start for each in page.slices), page.status.running)
                ready = []
                for each in page.slices:
                    ready.append(await outcomes_of(job, each))
                    if each.source.batch.files_size:
                        yield ready
                        ready = []
                yield ready
                error = sending.exception() if sending.done() else None
                # If the job has ended, its status says why.
                if error and not (isinstance(error, MeshdError) and error.code == ErrorCode.CLOSED):
                    raise error
            if page.status.state not in (JobState.DONE, JobState.DONE_WITH_FAILURES):
                raise JobFailedError(page.status)
            job.consumed = bool(page.status.total)
        finally:
            abandon(sending)

    def _allow_more(self, finished: int, running: int) -> None:
        now, self._finished = time.monotonic(), self._finished + finished
        self._history.append((now, self._finished))
        while len(self._history) > 1 and self._history[1][0] < now - _AHEAD_SECONDS:
            self._history.popleft()
        lately = self._finished - self._history[0][1]
        self._appender.allowed = self._finished + max(2 * max(self._max_workers, running), 2 * lately)
        self._appender.wake()

    def _read(self, thread: LoopThread) -> None:
        cause: BaseException = RuntimeError("its job was closed")
        try:
            for ready in thread.iterate(self._outcomes()):
                for outcomes in ready:
                    self._resolve(outcomes)
                ready = outcomes = None  # type: ignore[assignment]
        except Exception as error:
            cause = error
        with self._lock:
            self._broken = None if self._shut_down else cause
        unsent = filter(futures.Future.set_running_or_notify_cancel, self._take_unsent())
        for future in (*self._sent.values(), *unsent):
            broken = BrokenFleetError(f"the call did not finish: {cause}")
            broken.__cause__ = cause
            future.set_exception(broken)
        self._sent.clear()
        self._on_end()

    def _resolve(self, outcomes: Outcomes) -> None:
        values, errors = outcomes.open()
        # Each value is let go as it is handed over, so that it lives only as long as its future.
        values.reverse()
        for offset in range(len(values)):
            if offset in errors:
                values.pop()
                self._sent.pop(outcomes.start + offset).set_exception(errors[offset])
            else:
                self._sent.pop(outcomes.start + offset).set_result(values.pop())
