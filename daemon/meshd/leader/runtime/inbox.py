"""Queues members' reports while the leader is behind.

In the socket they would hold up the journal's acknowledgements, and an overworked leader would take the bus
for dead. The order is kept, so the echo of a beacon still proves that what came before it has been heard.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from meshd.base.clock import now
from meshd.bus.driver import Scope
from meshd.bus.link import BusMessage
from meshd_protocol import codec
from meshd_protocol.codec import Rereader
from meshd_protocol.errors import invalid
from meshd_protocol.messages import FromMember
from meshd_protocol.models import M
from meshd_protocol.subjects import escape

_SLICE_SECONDS = 0.01
# A report that has waited this long is replaced by the next on its subject, which bounds the queue.
_STALE_SECONDS = 0.5


class TimeSlice:
    """Shares the event loop among the leader's sources of work, none of which would ever wait when behind."""

    def __init__(self) -> None:
        self._began: float | None = None

    @property
    def over(self) -> bool:
        if self._began is None:
            self._began = now()
            asyncio.get_running_loop().call_soon(self._renew)
        return now() - self._began > _SLICE_SECONDS

    async def share(self) -> None:
        if self.over:
            await asyncio.sleep(0)

    def _renew(self) -> None:
        self._began = None


@dataclass
class _Report:
    message: BusMessage
    handle: Callable[[BusMessage], None]
    arrived: float


class Inbox:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._time_slice = TimeSlice()
        self._reports: deque[_Report] = deque()
        self._latest: dict[str, _Report] = {}

    def listen(
        self,
        subject: str,
        model: type[M],
        handler: Callable[[M], None],
        *,
        replaceable: bool = True,
        repetitive: bool = False,
    ) -> None:
        """Subscribes to a kind of report. Of a `repetitive` one, only what has changed is decoded."""
        # A `replaceable` one says all that the last one did, and so can take its place in the queue.
        decode = _rereading(model) if repetitive else lambda message: codec.decode(model, message.data)
        handle = self._scope.decoding(lambda message: _checked(message, decode(message)), handler)
        self._scope.subscribe(subject, lambda each: self._receive(_Report(each, handle, now()), replaceable))

    def _receive(self, report: _Report, replaceable: bool) -> None:
        subject = report.message.subject
        if not self._reports and not self._time_slice.over:
            report.handle(report.message)
        elif (waiting := self._latest.get(subject)) and report.arrived - waiting.arrived > _STALE_SECONDS:
            waiting.message = report.message
        else:
            if not self._reports:
                self._scope.start(self._drain())
            self._reports.append(report)
            if replaceable:
                self._latest[subject] = report

    async def _drain(self) -> None:
        while self._reports:
            report = self._reports.popleft()
            if self._latest.get(report.message.subject) is report:
                del self._latest[report.message.subject]
            report.handle(report.message)
            if self._reports:
                await self._time_slice.share()


def _checked(message: BusMessage, report: M) -> M:
    """The bus lets a member with a login of its own publish reports only on the subjects of its name."""
    if isinstance(report, FromMember) and message.subject.rpartition(".")[2] != escape(report.member.name):
        raise invalid("it speaks for another member than its subject's")
    return report


def _rereading(model: type[M]) -> Callable[[BusMessage], M]:
    readers: dict[str, Rereader[M]] = {}

    def read(message: BusMessage) -> M:
        reader = readers.get(message.subject) or Rereader(model)
        content = reader.decode(message.data)
        # Only now, so that junk on ever new subjects leaves nothing behind.
        readers[message.subject] = reader
        return content

    return read
