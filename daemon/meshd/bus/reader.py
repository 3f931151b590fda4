"""Reads a stream in order, without gaps.

It uses a throw-away pull consumer and keeps the position itself. On any doubt (a gap, silence, an error)
it makes a new consumer from that position.
"""

import asyncio
import contextlib
import json
import math
import secrets
from collections.abc import Awaitable, Callable

from meshd.bus.link import BusError, Message
from meshd.bus.stream import STREAM_NOT_FOUND, JetStreamError, StoredMessage, Stream
from meshd_protocol.limits import MIB

_PULL_SECONDS = 2.0
_PULL = json.dumps({"batch": 256, "max_bytes": 8 * MIB, "expires": int(_PULL_SECONDS * 1e9)}).encode()
_PULL_MESSAGES = 256
_RETRY_SECONDS = 0.1


class Reader:
    def __init__(
        self, stream: Stream, after: int, handle: Callable[[StoredMessage], Awaitable[None]]
    ) -> None:
        """If `handle` raises BusError, it gets the same message again."""
        self.position = after
        self._stream = stream
        self._handle = handle
        self._moved = asyncio.Event()

    async def run(self) -> None:
        """Raises BusError only when the stream has been deleted."""
        while True:
            try:
                await self._consume()
            except (BusError, TimeoutError) as error:
                if isinstance(error, JetStreamError) and error.number == STREAM_NOT_FOUND:
                    raise BusError(f"the {self._stream.role} stream was deleted") from None
            await asyncio.sleep(_RETRY_SECONDS)

    async def catch_up(self) -> int:
        """Returns, with the stream's last sequence, once all that it holds now has been handled."""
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
        config = {
            "name": name,
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": self.position + 1,
            "ack_policy": "none",
            "inactive_threshold": 10 * 10**9,
            "mem_storage": True,
            "num_replicas": 1,
        }
        await stream.call(
            "CONSUMER.CREATE", {"stream_name": stream.name, "config": config}, suffix=f".{name}"
        )
        inbox, arrivals, delivered = link.new_inbox(), asyncio.Queue[Message](), 0
        unsubscribe = link.subscribe(inbox, arrivals.put_nowait)
        try:
            while True:
                link.publish(f"$JS.API.CONSUMER.MSG.NEXT.{stream.name}.{name}", _PULL, inbox)
                for _ in range(_PULL_MESSAGES):
                    async with asyncio.timeout(_PULL_SECONDS + 0.5):
                        message = await arrivals.get()
                    if not message.reply:
                        headers = message.headers or {}
                        quiet = headers.get("Status") == "408"
                        if not _only_the_pull_is_over(headers) or (quiet and await self._skipped(math.inf)):
                            return
                        break
                    delivered += 1
                    sequence = message.metadata.sequence
                    if sequence.consumer != delivered or await self._skipped(sequence.stream):
                        return
                    await self._deliver(message)
        finally:
            unsubscribe()
            link.publish(f"$JS.API.CONSUMER.DELETE.{stream.name}.{name}", b"", link.new_inbox())

    async def _skipped(self, before: float) -> bool:
        """When a purge races an append, nats-server 2.9 can move a consumer past the new message."""
        if self.position + 1 >= before:
            return False
        following = await self._stream.first_after(self.position)
        return following is not None and following.seq < before

    async def _deliver(self, message: Message) -> None:
        seq, time = message.metadata.sequence.stream, message.metadata.timestamp.timestamp()
        if seq > self.position:
            await self._handle(StoredMessage(seq, message.data, message.headers or {}, time))
            self.position = seq
            self._moved.set()


def _only_the_pull_is_over(headers: dict[str, str]) -> bool:
    """409 is also how the server says that the consumer is gone."""
    return headers.get("Status") in ("404", "408") or "MaxBytes" in headers.get("Description", "")
