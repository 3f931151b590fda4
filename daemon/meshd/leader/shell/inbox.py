"""Members' reports on their way to the leader. They wait here when it is behind, and not in the socket.

There they would hold up the journal's acknowledgements, and an overworked leader would take the bus for
dead. The order is kept, so the echo of a beacon still proves that what was sent before it has been heard.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from meshd.base.clock import now
from meshd.bus.driver import Scope, reading
from meshd.bus.link import BusMessage
from meshd_protocol.models import M
from meshd_protocol.rereading import Rereader

_TURN_SECONDS = 0.01
# A report that has waited this long is replaced by the next on its subject, which bounds the queue.
_STALE_SECONDS = 0.5


class Turns:
    """Shares the event loop among the leader's sources of work, none of which would ever wait when behind."""

    def __init__(self) -> None:
        self._began: float | None = None

    @property
    def over(self) -> bool:
        if self._began is None:
            self._began = now()
            asyncio.get_running_loop().call_soon(self._renew)
        return now() - self._began > _TURN_SECONDS

    async def share(self) -> None:
        if self.over:
            await asyncio.sleep(0)

    def _renew(self) -> None:
        self._began = None


@dataclass
class _Letter:
    message: BusMessage
    open: Callable[[BusMessage], None]
    arrived: float


class Inbox:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._turns = Turns()
        self._letters: deque[_Letter] = deque()
        self._latest: dict[str, _Letter] = {}

    def listen(
        self,
        subject: str,
        model: type[M],
        handler: Callable[[M], None],
        *,
        state: bool = True,
        repetitive: bool = False,
    ) -> None:
        """With `state`, each message says all that the last one did, and so can take its place.

        Of a `repetitive` one, only what has changed is decoded.
        """
        open_ = self._scope.decoding(_rereading(model) if repetitive else reading(model), handler)
        self._scope.subscribe(subject, lambda message: self._receive(_Letter(message, open_, now()), state))

    def _receive(self, letter: _Letter, state: bool) -> None:
        subject = letter.message.subject
        if not self._letters and not self._turns.over:
            letter.open(letter.message)
        elif (waiting := self._latest.get(subject)) and letter.arrived - waiting.arrived > _STALE_SECONDS:
            waiting.message = letter.message
        else:
            if not self._letters:
                self._scope.start(self._drain())
            self._letters.append(letter)
            if state:
                self._latest[subject] = letter

    async def _drain(self) -> None:
        while self._letters:
            letter = self._letters.popleft()
            if self._latest.get(letter.message.subject) is letter:
                del self._latest[letter.message.subject]
            letter.open(letter.message)
            if self._letters:
                await self._turns.share()


def _rereading(model: type[M]) -> Callable[[BusMessage], M]:
    readers: dict[str, Rereader[M]] = {}

    def read(message: BusMessage) -> M:
        reader = readers.get(message.subject) or Rereader(model)
        content = reader.decode(message.data)
        # Only now, so that junk on ever new subjects leaves nothing behind.
        readers[message.subject] = reader
        return content

    return read
