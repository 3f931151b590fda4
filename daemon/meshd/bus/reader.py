"""Reads a stream in order, without gaps."""

import asyncio
import contextlib
import json
import math
import secrets
from collections import deque
from collections.abc import Awaitable, Callable

from meshd.bus.link import BusError, BusMessage
from meshd.bus.stream import STREAM_NOT_FOUND, JetStreamError, StoredMessage, Stream
from meshd_protocol.limits import MIB

_PULL_SECONDS = 2.0
_PULL_COUNT = 256
_PULL = json.dumps({"batch": _PULL_COUNT, "max_bytes": 8 * MIB, "expires": int(_PULL_SECONDS * 1e9)}).encode()
_RETRY_SECONDS = 0.1


class Reader:
    """Calls `handle` with each message after a sequence, in order, and again if it raises BusError.

    It uses an ephemeral pull consumer and keeps the position itself. On any doubt (a gap, silence, an error)
    it makes a new consumer from that position.
    """

    def __init__(
        self, stream: Stream, after: int, handle: Callable[[StoredMessage], Awaitable[None]]
    ) -> None:
        self.position = after
        self._stream = stream
        self._handle = handle
        self._moved = asyncio.Event()

    async def run(self) -> None:
        """Read until cancelled. Raises BusError only when the stream has been deleted."""
        while True:
            try:
                await self._consume()
            except BusError as error:
                if isinstance(error, JetStreamError) and error.number == STREAM_NOT_FOUND:
                    raise BusError(f"the {self._stream.role} stream was deleted") from None
            await asyncio.sleep(_RETRY_SECONDS)

    async def catch_up(self) -> int:
        """Wait until all that the stream holds now has been handled, and return its last sequence."""
        last = await self._stream.last_seq()
        while self.position < last:
            if not await self._moves_within(0.02):
                # The rest may have been purged, and then it never comes.
                following = await self._stream.first_after(self.position)
                if following is None or following.seq > last:
                    break
        return last

    async def reach(self, seq: int) -> None:
        while self.position < seq:
            self._moved.clear()
            await self._moved.wait()

    async def _moves_within(self, seconds: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.reach(self.position + 1)
                return True
        return False

    async def _consume(self) -> None:
        stream, link, name = self._stream, self._stream.link, secrets.token_hex(8)
        await stream.make_consumer(name, self.position + 1)
        inbox, mailbox, delivered = link.new_inbox(), _Mailbox(), 0
        unsubscribe = link.subscribe(inbox, mailbox.add)
        try:
            while True:
                stream.pull(name, _PULL, inbox)
                for _ in range(_PULL_COUNT):
                    while not (message := await mailbox.next_within(_PULL_SECONDS + 0.5)):
                        if not link.receiving:
                            return
                    if not message.reply:
                        headers = message.headers
                        quiet = headers.get("Status") == "408"
                        if not _pull_ended(headers) or (quiet and await self._skipped(math.inf)):
                            return
                        break
                    delivered += 1
                    number, stored = parse_delivery(message)
                    if number != delivered or await self._skipped(stored.seq):
                        return
                    await self._deliver(stored)
        finally:
            unsubscribe()
            stream.drop_consumer(name)

    async def _skipped(self, before: float) -> bool:
        """Whether the consumer passed over a message. nats-server 2.9 can, when a purge races an append."""
        if self.position + 1 >= before:
            return False
        following = await self._stream.first_after(self.position)
        return following is not None and following.seq < before

    async def _deliver(self, message: StoredMessage) -> None:
        if message.seq > self.position:
            await self._handle(message)
            self.position = message.seq
            self._moved.set()


class _Mailbox:
    """Buffers a consumer's messages. It costs far less for each than `asyncio.Queue` under a time-out."""

    def __init__(self) -> None:
        self._messages: deque[BusMessage] = deque()
        self._waiter: asyncio.Future[None] | None = None

    def add(self, message: BusMessage) -> None:
        self._messages.append(message)
        self._wake()

    async def next_within(self, seconds: float) -> BusMessage | None:
        if not self._messages:
            loop = asyncio.get_running_loop()
            self._waiter, timer = loop.create_future(), loop.call_later(seconds, self._wake)
            try:
                await self._waiter
            finally:
                timer.cancel()
        return self._messages.popleft() if self._messages else None

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


def parse_delivery(message: BusMessage) -> tuple[int, StoredMessage]:
    """Parse a consumer's message into the number of its delivery and what was stored."""
    # The newer form of the reply subject has two more tokens in front.
    tokens = message.reply.split(".")
    seq, number, nanoseconds = map(int, tokens[5:8] if len(tokens) == 9 else tokens[7:10])
    return number, StoredMessage(seq, message.data, message.headers, nanoseconds / 1e9)


def _pull_ended(headers: dict[str, str]) -> bool:
    """Whether a status ends just this pull. A 409 may also mean that the consumer is gone."""
    return headers.get("Status") in ("404", "408") or "MaxBytes" in headers.get("Description", "")
