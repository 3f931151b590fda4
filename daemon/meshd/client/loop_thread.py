"""An event loop on a thread of its own, so that blocking calls also work where a loop is running already."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from contextlib import aclosing, suppress
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_CLOSED = "the client is closed"


class _Relay(Generic[T]):
    """Carries a source's values, and then its end or its error, from the loop to one waiting thread."""

    def __init__(self, source: AsyncGenerator[T, None]) -> None:
        self.done = False
        self.wanted = asyncio.Event()
        self.wanted.set()
        self._source = source
        self._queue: SimpleQueue[list[T] | BaseException] = SimpleQueue()

    def start(self) -> None:
        self._task = asyncio.create_task(self._run())

    def cancel(self) -> None:
        self._task.cancel()

    def take(self) -> list[T]:
        """One value, or none at the end."""
        taken = self._queue.get()
        if isinstance(taken, BaseException):
            raise taken
        return taken

    async def _run(self) -> None:
        end: list[T] | BaseException = []
        try:
            async with aclosing(self._source):
                async for value in self._source:
                    await self.wanted.wait()
                    self.wanted.clear()
                    self._queue.put([value])
        except asyncio.CancelledError:
            end = RuntimeError(_CLOSED)
        except BaseException as error:
            end = error
        self.done = True
        self._queue.put(end)


class LoopThread:
    """Runs coroutines and async generators for callers on other threads."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="meshd-client", daemon=True)
        self._thread.start()

    @property
    def stopped(self) -> bool:
        """Whether the thread has ended. A forked child has no copy of it, so there it has."""
        return not self._thread.is_alive()

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        async def once() -> AsyncGenerator[T, None]:
            yield await coroutine

        if self.stopped:
            coroutine.close()
        (value,) = self.iterate(once())
        return value

    def iterate(self, source: AsyncGenerator[T, None]) -> Iterator[T]:
        """Yields the source's values. It runs one ahead, so that its end is known with no more crossing."""
        self._check_running()
        relay = _Relay(source)
        self._loop.call_soon_threadsafe(relay.start)
        try:
            while taken := relay.take():
                if not relay.done:
                    self.soon(relay.wanted.set)
                yield taken.pop()
                if not relay.done:
                    self._check_running()
        finally:
            # After Ctrl-C the source must not carry on alone.
            if not relay.done:
                self.soon(relay.cancel)

    def pump(
        self, source: AsyncGenerator[T, None], into: SimpleQueue[T | BaseException | None]
    ) -> Callable[[], None]:
        """Queues the source's values as they come, then its error or None. Returns how to stop it."""
        self._check_running()

        async def run() -> None:
            end: BaseException | None = RuntimeError(_CLOSED)
            try:
                async with aclosing(source):
                    async for value in source:
                        into.put(value)
                end = None
            except Exception as error:
                end = error
            finally:
                into.put(end)

        running = asyncio.run_coroutine_threadsafe(run(), self._loop)
        return lambda: self.soon(running.cancel)  # type: ignore[arg-type]

    def soon(self, callback: Callable[[], None]) -> None:
        """Schedules a callback. It never blocks, so a generator's clean-up may call it on any thread."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(callback)

    def stop(self) -> None:
        self.soon(self._loop.stop)
        self._thread.join()

    def _check_running(self) -> None:
        if self.stopped:
            raise RuntimeError(_CLOSED)

    def _serve(self) -> None:
        # As it exits, the runner cancels the tasks that are left and closes the loop.
        with asyncio.Runner(loop_factory=lambda: self._loop):
            self._loop.run_forever()
