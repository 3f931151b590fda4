"""An event loop on a thread of its own, so that blocking calls also work where a loop is running already."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


class LoopThread:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="meshd-client", daemon=True)
        self._thread.start()

    @property
    def stopped(self) -> bool:
        """It is also true in a forked child, which has no copy of the thread."""
        return not self._thread.is_alive()

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if self.stopped:
            coroutine.close()
            raise RuntimeError("the client is closed")
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        finally:
            # After Ctrl-C the coroutine must not carry on alone.
            future.cancel()

    def iterate(self, source: AsyncGenerator[T, None]) -> Iterator[T]:
        async def step() -> list[T]:
            try:
                return [await anext(source)]
            except StopAsyncIteration:
                return []

        while taken := self.run(step()):
            yield taken.pop()

    def soon(self, callback: Callable[[], None]) -> None:
        """Never blocks, so a generator's clean-up may call it on whichever thread collects the generator."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(callback)

    def stop(self) -> None:
        self.soon(self._loop.stop)
        self._thread.join()

    def _serve(self) -> None:
        # As it exits, the runner cancels the tasks that are left and closes the loop.
        with asyncio.Runner(loop_factory=lambda: self._loop):
            self._loop.run_forever()
