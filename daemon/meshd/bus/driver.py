"""Runs a pure state machine on the event loop and the bus. The leader and the member both use it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

from meshd.base.clock import now
from meshd.base.effects import Log, Publish
from meshd.base.logs import Logger, write
from meshd.bus.link import BusMessage, Link
from meshd_protocol import codec
from meshd_protocol.errors import MeshdError
from meshd_protocol.models import M

T = TypeVar("T")


class _ScopeEndedError(Exception):
    """Makes a task group cancel its tasks, where it would wait for them."""


class Scope:
    """Tasks and subscriptions that end together: at `end`, or when a task fails. `open_scope` makes one."""

    def __init__(
        self, link: Link, log: Logger, tasks: asyncio.TaskGroup, cleanups: contextlib.ExitStack
    ) -> None:
        self.link = link
        self.log = log
        self.over: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._tasks = tasks
        self._cleanups = cleanups

    def end(self, error: BaseException | None = None) -> None:
        if self.over.done():
            return
        if error:
            self.over.set_exception(error)
        else:
            self.over.set_result(None)

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        if not self.over.done():
            return self._tasks.create_task(work)
        # A group that is ending takes no task, and its tasks may still start some as they clean up.
        task = asyncio.create_task(work)
        task.cancel()
        return task

    def enter(self, context: contextlib.AbstractContextManager[T]) -> T:
        return self._cleanups.enter_context(context)

    def at_end(self, cleanup: Callable[[], None]) -> None:
        self._cleanups.callback(cleanup)

    def subscribe(self, subject: str, handler: Callable[[BusMessage], None]) -> None:
        self.at_end(self.link.subscribe(subject, handler))

    def listen(self, subject: str, model: type[M], handler: Callable[[M], None]) -> None:
        self.subscribe(subject, self.decoding(lambda message: codec.decode(model, message.data), handler))

    def decoding(
        self, decode: Callable[[BusMessage], M], handler: Callable[[M], None]
    ) -> Callable[[BusMessage], None]:
        """Wraps a handler so that it gets decoded messages, and none that cannot be decoded."""

        def decoded(message: BusMessage) -> None:
            try:
                content = decode(message)
            except MeshdError as error:
                self.log.debug("ignored a message", subject=message.subject, why=error.message)
            else:
                handler(content)

        return decoded

    def watch_link(self, watcher: Callable[[str | None], None]) -> None:
        self.link.watchers.append(watcher)
        self.at_end(lambda: self.link.watchers.remove(watcher))


@contextlib.asynccontextmanager
async def open_scope(link: Link, log: Logger) -> AsyncIterator[Scope]:
    """The body should end with `await scope.over`. The first error of the body or of a task is raised."""
    try:
        async with asyncio.TaskGroup() as tasks:
            with contextlib.ExitStack() as cleanups:
                scope = Scope(link, log, tasks, cleanups)
                cleanups.callback(scope.end)
                yield scope
            raise _ScopeEndedError
    except ExceptionGroup as group:
        if errors := [each for each in group.exceptions if not isinstance(each, _ScopeEndedError)]:
            raise errors[0] from None


class Driver:
    """Runs each step of a state machine, and calls `tick` when the time that `wake_at` gives has come."""

    def __init__(self, scope: Scope, wake_at: Callable[[], float], tick: Callable[[], None]) -> None:
        self._scope = scope
        self._wake_at = wake_at
        self._tick = tick
        self._logs: list[Log] = []
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = 0.0

    def step(self, action: Callable[[T], None], argument: T) -> None:
        """Runs an action that feeds the machine. What it publishes goes out in one write."""
        if self._scope.over.done():
            return
        try:
            with self._scope.link.one_write():
                action(argument)
            # After the tasks that the other effects have started or woken.
            for entry in self._logs:
                asyncio.get_running_loop().call_soon(write, self._scope.log, entry)
            self._logs.clear()
            self._set_alarm()
        except Exception as error:
            self._scope.end(error)

    def send(self, effect: Publish | Log) -> None:
        """Carries out one of the effects that every machine has. Call it only during a step."""
        if isinstance(effect, Log):
            self._logs.append(effect)
            return
        try:
            self._scope.link.publish(effect.subject, codec.encode(effect.message))
        except MeshdError as error:
            self._scope.log.error("cannot publish", subject=effect.subject, why=error.message)

    def _set_alarm(self) -> None:
        wake_at = self._wake_at()
        # An alarm that rings early costs one idle tick, which is less than moving it at every event.
        if self._alarm is None or wake_at < self._alarm_at:
            if self._alarm:
                self._alarm.cancel()
            self._alarm_at = wake_at
            self._alarm = asyncio.get_running_loop().call_later(min(60, max(0, wake_at - now())), self._ring)

    def _ring(self) -> None:
        self._alarm = None
        self._tick()
