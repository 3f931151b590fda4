"""One JetStream stream through the server's request API, and its reader. Only what 2.9.10 has is used."""

import asyncio
import base64
import contextlib
import json
import math
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from meshd.bus.link import BusError, BusMessage, Link
from meshd_protocol.limits import MIB

FENCE = "Nats-Expected-Last-Sequence"
MESSAGE_ID = "Nats-Msg-Id"
# What `id` is stored as in a cluster, where the server must not act on it. See `Stream.append`.
REQUEST_ID = "Meshd-Request"
STREAM_NOT_FOUND = 10059
_NO_MESSAGE = 10037
_STORE_FAILED = 10077
_SERVER_FULL = (10002, 10023)
_DIRECT_RETRY_SECONDS = 60
_PULL_SECONDS = 2.0
_PULL_COUNT = 256
_PULL = json.dumps({"batch": _PULL_COUNT, "max_bytes": 8 * MIB, "expires": int(_PULL_SECONDS * 1e9)}).encode()
_RETRY_SECONDS = 0.1
# A writer takes this share of a replicated stream's room before it looks again, and none of the margin.
_ROOM_SHARE, _MARGIN_SHARE, _MAX_MARGIN = 1 / 32, 1 / 16, 64 * MIB
# It also looks again before others, at this many bytes a second, could have filled the stream.
_MAX_FILL_RATE, _MAX_ROOM_SECONDS = 256 * MIB, 60


class JetStreamError(BusError):
    def __init__(self, error: dict[str, Any]) -> None:
        super().__init__(f"JetStream: {error.get('description')}")
        self.number = error.get("err_code")


class StreamFullError(BusError):
    def __init__(self, stream: str) -> None:
        super().__init__(f"the {stream} stream is full; forget some jobs")
        self.stream = stream


@dataclass(frozen=True)
class StoredMessage:
    seq: int
    data: bytes
    headers: dict[str, str]
    # `Reader` alone sets these two. The time is the server's wall clock.
    time: float = 0
    subject: str = ""


@dataclass(frozen=True)
class Ack:
    seq: int
    duplicate: bool


class Stream:
    def __init__(self, link: Link, fleet: str, role: str, *subjects: str) -> None:
        self.link = link
        self.role = role
        self.name = f"{fleet}_{role.upper()}"
        self.listens_on = list(subjects)
        # It matches all that the stream holds.
        self.subject = subjects[0] if len(subjects) == 1 else f"{fleet}.>"
        # What it listens on while it is to take no writes.
        self.closed_subject = f"{fleet}.closed.{role}"
        self._fleet = fleet
        self._retry_direct_at = 0.0
        self._allowance, self._allowance_until = 0.0, 0.0

    def with_link(self, link: Link) -> "Stream":
        return Stream(link, self._fleet, self.role, *self.listens_on)

    async def call(self, verb: str, body: object = None, *, suffix: str = "", timeout: float = 2) -> Any:
        data = b"" if body is None else json.dumps(body).encode()
        reply = await self.link.request(f"$JS.API.{verb}.{self.name}{suffix}", data, timeout=timeout)
        return _parse_reply(reply)

    async def append(
        self,
        subject: str,
        data: bytes,
        *,
        id: str | None = None,
        after: int | None = None,
        headers: dict[str, str] | None = None,
    ) -> Ack:
        """Store a message. With `after`, that must be the last sequence (a fence).

        One server drops a repeat of `id`. A cluster stores it, unless it is fenced, and is never offered
        more than fits: nats-server 2.9 forgets its refusals at a restart, and then stores as many of the
        latest messages again, which leaves that replica's sequences shifted. A fence refuses those too.
        """
        id_header = MESSAGE_ID
        if after is None and self.link.clustered:
            id_header = REQUEST_ID
            await self._take_room(len(data))
        own = {name: str(value) for name, value in ((id_header, id), (FENCE, after)) if value is not None}
        headers = (headers or {}) | own
        try:
            ack = _parse_reply(await self.link.request(subject, data, headers=headers))
        except JetStreamError as error:
            if error.number in _SERVER_FULL or (error.number == _STORE_FAILED and "maximum" in error.message):
                raise StreamFullError(self.role) from None
            raise
        return Ack(ack["seq"], ack.get("duplicate", False))

    async def last_seq(self) -> int:
        return int((await self.info())["state"]["last_seq"])

    async def subjects(self, pattern: str) -> list[str]:
        found: list[str] = []
        while True:
            info = await self.info({"subjects_filter": pattern, "offset": len(found)})
            page = info["state"].get("subjects") or {}
            found += page
            if not page or len(found) >= info.get("total", 0):
                return found

    async def first_after(self, seq: int, subject: str | None = None) -> StoredMessage | None:
        return await self._get({"seq": seq + 1, "next_by_subj": subject or self.subject})

    async def last_on(self, subject: str) -> StoredMessage | None:
        return await self._get({"last_by_subj": subject})

    async def data_at(self, seq: int) -> bytes | None:
        message = await self._direct_get({"seq": seq})
        return message.data if message else None

    async def data_on(self, subject: str, *, after: int | None = None) -> StoredMessage | None:
        """Get a subject's last message, or its first one `after` a sequence, without its headers."""
        if after is None:
            return await self._direct_get({"last_by_subj": subject})
        return await self._direct_get({"seq": after + 1, "next_by_subj": subject})

    async def make_consumer(self, name: str, first: int, **options: object) -> Any:
        """Create an ephemeral pull consumer, which the server deletes once it is idle."""
        config = {
            "name": name,
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": first,
            "ack_policy": "none",
            "inactive_threshold": 10 * 10**9,
            "mem_storage": True,
            "num_replicas": 1,
        }
        request = {"stream_name": self.name, "config": config | options}
        return await self.call("CONSUMER.CREATE", request, suffix=f".{name}")

    def pull(self, consumer: str, request: bytes, inbox: str) -> None:
        self.link.publish(f"$JS.API.CONSUMER.MSG.NEXT.{self.name}.{consumer}", request, inbox)

    def drop_consumer(self, name: str) -> None:
        self.link.publish(f"$JS.API.CONSUMER.DELETE.{self.name}.{name}", b"", self.link.new_inbox())

    async def info(self, body: object = None) -> Any:
        info = await self.call("STREAM.INFO", body)
        # A replica answers for a stream that has no leader, and may be behind.
        if "cluster" in info and not info["cluster"].get("leader"):
            raise BusError(f"the {self.role} stream has no leader yet")
        return info

    async def _take_room(self, size: int) -> None:
        if size > self._allowance or time.monotonic() > self._allowance_until:
            info = await self.info()
            limit = info["config"]["max_bytes"]
            room = limit - min(limit * _MARGIN_SHARE, _MAX_MARGIN) - info["state"]["bytes"]
            if limit <= 0:
                room = _MAX_FILL_RATE
            elif size > room:
                raise StreamFullError(self.role)
            self._allowance = room * _ROOM_SHARE
            self._allowance_until = time.monotonic() + min(room / _MAX_FILL_RATE, _MAX_ROOM_SECONDS)
        self._allowance -= size

    async def _direct_get(self, request: dict[str, object]) -> StoredMessage | None:
        """Get a message without headers, by direct get if allowed. That skips slow base64 and JSON."""
        if time.monotonic() >= self._retry_direct_at:
            try:
                subject = f"$JS.API.DIRECT.GET.{self.name}"
                got = await self.link.exchange(subject, json.dumps(request).encode())
                if got.data:
                    return StoredMessage(int(got.headers.get("Nats-Sequence", 0)), got.data, {})
            except BusError:
                # Unless the link is down, the stream is replicated, and so does not allow it.
                if self.link.connected:
                    self._retry_direct_at = time.monotonic() + _DIRECT_RETRY_SECONDS
        return await self._get(request)

    async def _get(self, request: dict[str, object]) -> StoredMessage | None:
        try:
            message = (await self.call("STREAM.MSG.GET", request))["message"]
        except JetStreamError as error:
            if error.number == _NO_MESSAGE:
                return None
            raise
        lines = base64.b64decode(message.get("hdrs", "")).decode(errors="replace").split("\r\n")
        headers = {name: value.strip() for name, _, value in (line.partition(":") for line in lines[1:])}
        return StoredMessage(message["seq"], base64.b64decode(message.get("data", "")), headers)


def _parse_reply(data: bytes) -> Any:
    try:
        answer = json.loads(data)
    except ValueError:
        raise BusError("something other than JetStream answered") from None
    if "error" in answer:
        raise JetStreamError(answer["error"])
    return answer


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
    return number, StoredMessage(seq, message.data, message.headers, nanoseconds / 1e9, message.subject)


def _pull_ended(headers: dict[str, str]) -> bool:
    """Whether a status ends just this pull. A 409 may also mean that the consumer is gone."""
    return headers.get("Status") in ("404", "408") or "MaxBytes" in headers.get("Description", "")
