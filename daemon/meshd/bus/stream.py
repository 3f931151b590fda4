"""One JetStream stream, through the server's request API. Only what 2.9.10 has is used."""

import base64
import json
import time
from dataclasses import dataclass
from typing import Any

from meshd.bus.link import BusError, Link

FENCE = "Nats-Expected-Last-Sequence"
MESSAGE_ID = "Nats-Msg-Id"
STREAM_NOT_FOUND = 10059
_NO_MESSAGE = 10037
_STORE_FAILED = 10077
_SERVER_FULL = (10002, 10023)
_DIRECT_RETRY_SECONDS = 60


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
    # The server's wall clock, for display only. Set by `Reader` alone.
    time: float = 0


@dataclass(frozen=True)
class Ack:
    seq: int
    duplicate: bool


class Stream:
    def __init__(self, link: Link, fleet: str, role: str, subject: str) -> None:
        self.link = link
        self.role = role
        self.name = f"{fleet}_{role.upper()}"
        self.subject = subject
        self._fleet = fleet
        self._retry_direct_at = 0.0

    def with_link(self, link: Link) -> "Stream":
        return Stream(link, self._fleet, self.role, self.subject)

    async def call(self, verb: str, body: object = None, *, suffix: str = "", timeout: float = 2) -> Any:
        data = b"" if body is None else json.dumps(body).encode()
        return _parse_reply(
            await self.link.request(f"$JS.API.{verb}.{self.name}{suffix}", data, timeout=timeout)
        )

    async def append(
        self,
        subject: str,
        data: bytes,
        *,
        id: str | None = None,
        after: int | None = None,
        headers: dict[str, str] | None = None,
    ) -> Ack:
        """Store a message. `id` deduplicates it; with `after`, that must be the last sequence (a fence)."""
        headers = (headers or {}) | {
            name: str(value) for name, value in ((MESSAGE_ID, id), (FENCE, after)) if value is not None
        }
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

    async def _direct_get(self, request: dict[str, object]) -> StoredMessage | None:
        """Get a message without headers, by direct get if allowed. That skips slow base64 and JSON."""
        if time.monotonic() >= self._retry_direct_at:
            try:
                got = await self.link.exchange(
                    f"$JS.API.DIRECT.GET.{self.name}", json.dumps(request).encode()
                )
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
