"""Copies a whole stream to a file and back, with its sequences, through JetStream's snapshots."""

import asyncio
import json
import secrets
import time
from typing import IO, Any

from meshd.bus.link import BusError, BusMessage, Link
from meshd.bus.stream import JetStreamError, Stream
from meshd.store.streams import new_config
from meshd_protocol.limits import KIB

# nats-server 2.9 sends a chunk every 10 ms whether or not the last arrived, and then drops a slow client.
_SENT_CHUNK, _LOADED_CHUNK = 32 * KIB, 256 * KIB
_SILENT_SECONDS = 60
# The server unpacks all of a stream before it answers the last chunk.
_UNPACK_SECONDS = 6 * 3600
_POLL_SECONDS = 0.1
# A 2.9 cluster fills these in for a new stream but not for a restored one, which then refuses every update.
_LIMITS = "max_consumers", "max_msgs", "max_bytes", "max_msg_size", "max_msgs_per_subject"
_DEFAULTS = dict.fromkeys(_LIMITS, -1) | {"duplicate_window": 120 * 10**9}


async def save_stream(stream: Stream, file: IO[bytes]) -> dict[str, Any]:
    """Writes the stream to the file. Returns its state when the copy began."""
    link, inbox = stream.link, stream.link.new_inbox()
    ended = asyncio.Future[None]()
    chunks = 0

    def fail(error: Exception) -> None:
        if not ended.done():
            ended.set_exception(error)

    def on_chunk(message: BusMessage) -> None:
        nonlocal chunks
        chunks += 1
        if ended.done():
            return
        if message.reply and int(message.reply.rpartition(".")[2]) != chunks:
            fail(BusError(f"a part of the {stream.role} stream was lost on its way"))
        elif message.data:
            try:
                # On the loop, so that a slow disk slows the socket, and nothing piles up here.
                file.write(message.data)
            except OSError as error:
                fail(error)
            if message.reply:
                link.publish(message.reply, b"")
        elif message.headers.get("Status", "204") != "204":
            fail(BusError(f"the bus stopped sending the {stream.role} stream: {message.headers}"))
        else:
            ended.set_result(None)

    def on_link(cause: str | None) -> None:
        fail(
            BusError(f"the connection to the bus was lost ({cause}); a link slower than 30 Mbit can do that")
        )

    unsubscribe = link.subscribe(inbox, on_chunk)
    link.watchers.append(on_link)
    try:
        request = {"deliver_subject": inbox, "no_consumers": True, "chunk_size": _SENT_CHUNK}
        state = (await stream.call("STREAM.SNAPSHOT", request, timeout=_SILENT_SECONDS))["state"]
        while not ended.done():
            before = chunks
            if not (await asyncio.wait([ended], timeout=_SILENT_SECONDS))[0] and chunks == before:
                raise BusError(f"the bus stopped sending the {stream.role} stream")
        ended.result()
    finally:
        ended.cancel()
        link.watchers.remove(on_link)
        unsubscribe()
    return {key: state[key] for key in ("messages", "bytes", "first_seq", "last_seq")}


async def load_stream(stream: Stream, file: IO[bytes], state: dict[str, Any], replicas: int) -> None:
    """Makes a stream that does not exist from what `save_stream` gave. It takes no writes yet."""
    link, config = (
        stream.link,
        new_config(stream, replicas) | _DEFAULTS | {"subjects": [stream.closed_subject]},
    )
    begun = await stream.call("STREAM.RESTORE", {"config": config, "state": state}, timeout=_SILENT_SECONDS)
    while chunk := file.read(_LOADED_CHUNK):
        if refusal := await deliver_chunk(link, begun["deliver_subject"], chunk):
            raise BusError(f"the bus refused the {stream.role} stream: {refusal[:200]!r}")
    answer = json.loads(await link.request(begun["deliver_subject"], b"", timeout=_UNPACK_SECONDS))
    if "error" in answer:
        raise JetStreamError(answer["error"])
    if answer["state"]["last_seq"] < state["last_seq"]:
        raise BusError(f"the bus could read only a part of the {stream.role} stream")
    if replicas > 1:
        await _await_replicas(stream, answer["state"]["messages"], replicas)


async def deliver_chunk(link: Link, subject: str, chunk: bytes) -> bytes:
    """In a cluster, the subject can be named before our server has heard that another listens on it."""
    give_up = time.monotonic() + _SILENT_SECONDS
    while True:
        try:
            return await link.request(subject, chunk, timeout=_SILENT_SECONDS)
        except BusError as error:
            if not error.no_responders or time.monotonic() > give_up:
                raise
        await asyncio.sleep(_POLL_SECONDS)


async def _await_replicas(stream: Stream, messages: int, replicas: int) -> None:
    """Waits until each replica has every message. A consumer lands on any of them, and counts its own."""
    counts: dict[str, int] = {}
    moved_at = time.monotonic()
    while sum(count >= messages for count in counts.values()) < replicas:
        if time.monotonic() > moved_at + _SILENT_SECONDS:
            raise BusError(f"the {stream.role} stream is not reaching every bus host: {counts} of {messages}")
        name = secrets.token_hex(8)
        try:
            consumer = await stream.make_consumer(name, 1, headers_only=True)
        except BusError:
            consumer = None
        stream.drop_consumer(name)
        if consumer and counts.get(server := consumer["cluster"]["leader"]) != consumer["num_pending"]:
            counts[server], moved_at = consumer["num_pending"], time.monotonic()
        else:
            await asyncio.sleep(_POLL_SECONDS)
