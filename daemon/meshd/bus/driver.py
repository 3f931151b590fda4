"""Plumbing that both shells share: feeding a state machine, waking it, and the tasks that it starts."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Generic, Protocol, TypeVar

from meshd.base.clock import now
from meshd.base.effects import Log, Publish
from meshd.base.logs import Logger, write
from meshd.bus.link import BusMessage, Link
from meshd_protocol import codec
from meshd_protocol.errors import MeshdError
from meshd_protocol.models import M

Event = TypeVar("Event")
Event_contra = TypeVar("Event_contra", contravariant=True)


def reading(model: type[M]) -> Callable[[BusMessage], M]:
    return lambda message: codec.decode(model, message.data)


class Machine(Protocol[Event_contra]):
    @property
    def wake_at(self) -> float: ...

    def handle(self, event: Event_contra, now: float) -> Sequence[object]: ...


class Scope:
    """Tasks and subscriptions that end together. The first task to fail ends them all."""

    def __init__(self, link: Link, log: Logger) -> None:
        self.link = link
        self.log = log
        self.over: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._tasks: set[asyncio.Task[None]] = set()
        self._cleanups: list[Callable[[], None]] = []

    def __enter__(self) -> "Scope":
        return self

    def __exit__(self, *_: object) -> None:
        self.end()
        for task in self._tasks:
            task.cancel()
        for cleanup in self._cleanups:
            cleanup()

    def end(self, error: BaseException | None = None) -> None:
        if not self.over.done():
            self.over.set_exception(error) if error else self.over.set_result(None)

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def at_end(self, cleanup: Callable[[], None]) -> None:
        self._cleanups.append(cleanup)

    def subscribe(self, subject: str, handler: Callable[[BusMessage], None]) -> None:
        self.at_end(self.link.subscribe(subject, handler))

    def listen(self, subject: str, model: type[M], handler: Callable[[M], None]) -> None:
        self.subscribe(subject, self.decoding(reading(model), handler))

    def decoding(
        self, decode: Callable[[BusMessage], M], handler: Callable[[M], None]
    ) -> Callable[[BusMessage], None]:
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

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            self.end(task.exception())


class Driver(Generic[Event]):
    """`perform` gets every effect but `Publish` and `Log`. It must not feed the machine before it returns."""

    def __init__(
        self, machine: Machine[Event], tick: Event, scope: Scope, perform: Callable[[Any], None]
    ) -> None:
        self._machine = machine
        self._tick = tick
        self._scope = scope
        self._perform = perform
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = 0.0

    def feed(self, event: Event) -> None:
        if self._scope.over.done():
            return
        try:
            logs = []
            if effects := self._machine.handle(event, now()):
                with self._scope.link.one_write():
                    for effect in effects:
                        if isinstance(effect, Log):
                            logs.append(effect)
                        else:
                            self.carry_out(effect)
            # After the tasks that the other effects have started or woken.
            for entry in logs:
                asyncio.get_running_loop().call_soon(write, self._scope.log, entry)
            self._arm()
        except Exception as error:
            self._scope.end(error)

    def carry_out(self, effect: object) -> None:
        if isinstance(effect, Publish):
            try:
                self._scope.link.publish(effect.subject, codec.encode(effect.message))
            except MeshdError as error:
                self._scope.log.error("cannot publish", subject=effect.subject, why=error.message)
        else:
            self._perform(effect)

    def _arm(self) -> None:
        wake_at = self._machine.wake_at
        # An alarm that rings early costs one idle tick, which is less than moving it at every event.
        if self._alarm is None or wake_at < self._alarm_at:
            if self._alarm:
                self._alarm.cancel()
            self._alarm_at = wake_at
            self._alarm = asyncio.get_running_loop().call_later(min(60, max(0, wake_at - now())), self._ring)

    def _ring(self) -> None:
        self._alarm = None
        self.feed(self._tick)
