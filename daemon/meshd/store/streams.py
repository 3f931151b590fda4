"""A fleet's five streams, and how messages are erased from them.

Objects and snapshots are plain streams with a subject for each chunk. That gives random access, and a
purge by owner. Each stream has its own size limit, so a full one never blocks the journal or `forget`.
"""

import asyncio
import contextlib
import json
import math
import secrets
from collections.abc import Iterable
from typing import Any

from meshd.bus.disk import stream_sizes
from meshd.bus.link import BusError, BusMessage, Link
from meshd.bus.stream import STREAM_NOT_FOUND, Ack, JetStreamError, Stream, parse_delivery
from meshd.config.bus import BusSettings
from meshd.store.blobs import Blobs
from meshd_protocol.answers import StreamUse
from meshd_protocol.chunks import chunk_name
from meshd_protocol.limits import KIB, MIB
from meshd_protocol.subjects import Subjects

# A larger result goes over the link for bulk data.
_MAX_SMALL_RESULT_BYTES = 32 * KIB
# More than can be written between reading a stream's use and setting its limit.
_MARGIN = 16 * MIB
_NEARLY_FULL = 0.9
# The grant is searched for among the powers of two between these.
_MIN_POWER, _MAX_POWER, _SEARCH_STEPS = 20, 52, 9
_DELETES_IN_FLIGHT, _MAX_LISTED = 8, 256
_ALREADY_GONE = (10043, 10057)
_LISTING_SECONDS = 5
_PLACEMENT_TRIES = 30


class Store:
    def __init__(self, link: Link, subjects: Subjects, bulk: Link) -> None:
        self.link = link
        self.bulk = bulk
        self.subjects = subjects
        self.journal = Stream(link, subjects.fleet, "journal", subjects.journal)
        self.submissions = Stream(
            link, subjects.fleet, "submissions", subjects.submit, subjects.sent_by(None).submit
        )
        self.snapshots = Stream(link, subjects.fleet, "snapshots", subjects.snapshot(">"))
        self.results = Stream(link, subjects.fleet, "results", subjects.results("*"))
        self.objects = Stream(link, subjects.fleet, "objects", subjects.object(">"))
        # While this exists, the others are being replaced, and nobody leads. Its description says why.
        self.notice = Stream(link, subjects.fleet, "closed", f"{subjects.fleet}.store.closed")
        self.streams = self.journal, self.submissions, self.snapshots, self.results, self.objects
        self.blobs = Blobs(self.objects.with_link(bulk))
        self.snapshot_blobs = Blobs(self.snapshots.with_link(bulk))
        self._large_results = self.results.with_link(bulk)

    def inputs_subject(self, upload: str, start: int, stop: int) -> str:
        return self.subjects.object(upload, chunk_name(start, stop))

    async def append_result(self, token: str, data: bytes) -> Ack:
        stream = self.results if len(data) <= _MAX_SMALL_RESULT_BYTES else self._large_results
        return await stream.append(self.subjects.results(token), data)

    async def use(self) -> list[StreamUse]:
        return [_stream_use(stream, await stream.call("STREAM.INFO")) for stream in self.streams]

    async def ensure(self, settings: BusSettings, *, only: Stream | None = None) -> None:
        """Create the streams that are missing, with no limit until the leader calls `grow`."""
        if why := await self.closed_for():
            raise BusError(f"the store is closed for `{why}`; if that has stopped, run it again")
        wanted = await self.replicas(settings)
        for stream in [only] if only else self.streams:
            info = await _info_if_exists(stream) or await _create(stream, wanted)
            replicas = max(info["config"]["num_replicas"], wanted)
            # Apart, so that it holds even if more replicas are refused.
            if await _update(stream, info, subjects=stream.listens_on):
                info["config"]["subjects"] = stream.listens_on
            await _update(stream, info, num_replicas=replicas, allow_direct=replicas == 1)
            use = _stream_use(stream, info)
            # With a full journal nobody could lead, and so nobody could purge it.
            if stream is self.journal and use.size and use.used > use.size * _NEARLY_FULL:
                await self.widen(stream, _MARGIN)

    async def make_streams(self, replicas: int) -> None:
        """Make the streams anew in a closed store. They take no writes yet."""
        for stream in self.streams:
            await delete(stream)
            await _create(stream, replicas, subjects=[stream.closed_subject])

    async def replicas(self, settings: BusSettings) -> int:
        """How many copies each stream should have. The settings may date from before the bus grew."""
        info = await _info_if_exists(self.journal) if self.link.clustered else None
        return max(settings.replicas, info["config"]["num_replicas"] if info else 1)

    async def closed_for(self) -> str | None:
        info = await _info_if_exists(self.notice)
        return (info and str(info["config"]["description"])) or None

    async def close(self, command: str) -> None:
        """Stop all writes, which ends the leader's term, and keep anyone from leading until `reopen`."""
        if not await self.closed_for():
            await _create(self.notice, 1, description=command)
        for stream in self.streams:
            await listen_on(stream, [stream.closed_subject])

    async def reopen(self) -> None:
        """The next campaign has the streams take writes again."""
        await delete(self.notice)

    async def widen(self, stream: Stream, room: int) -> None:
        """Raise the stream's limit, if the server allows, so that it has `room` bytes left."""
        info = await stream.call("STREAM.INFO")
        if (use := _stream_use(stream, info)).size:
            await _update(stream, info, max_bytes=max(use.size, use.used + room))

    async def grow(self, settings: BusSettings) -> None:
        """Give each stream its share of what the server grants. Only the leader calls it.

        No limit is ever lowered, or set below what a stream holds: the server would drop its oldest messages.
        """
        reserved = sum(each.size or 0 for each in await self.use())
        sizes = stream_sizes(reserved + await self._spare_grant(await self.replicas(settings)))
        chosen = {"results": settings.results_bytes, "objects": settings.objects_bytes}
        for stream in self.streams:
            size = chosen.get(stream.role) or sizes[stream.role]
            info = await stream.call("STREAM.INFO")
            use = _stream_use(stream, info)
            minimum = use.size or (use.used + _MARGIN if use.used else MIB)
            # Less is tried only for a stream that has no limit yet.
            while (
                not await _update(stream, info, max_bytes=max(size, minimum))
                and size > minimum
                and not use.size
            ):
                size //= 2

    async def _spare_grant(self, replicas: int) -> int:
        """Find how many more bytes the server grants. It does not say, so resize an empty stream to see."""
        probe = Stream(self.link, self.subjects.fleet, "probe", f"{self.subjects.fleet}.store.probe")
        info = await _info_if_exists(probe) or await _create(probe, replicas)
        try:
            granted, low, high = 0, float(_MIN_POWER), float(_MAX_POWER)
            for _ in range(_SEARCH_STEPS):
                power = (low + high) / 2
                if await _update(probe, info, max_bytes=math.floor(2**power)):
                    granted, low = math.floor(2**power), power
                else:
                    high = power
            return granted
        finally:
            with contextlib.suppress(BusError):
                await probe.call("STREAM.DELETE")


def _stream_use(stream: Stream, info: dict[str, Any]) -> StreamUse:
    size = info["config"]["max_bytes"]
    return StreamUse(stream=stream.role, used=info["state"]["bytes"], size=size if size > 0 else None)


async def _info_if_exists(stream: Stream) -> dict[str, Any] | None:
    try:
        return dict(await stream.call("STREAM.INFO"))
    except JetStreamError as error:
        if error.number != STREAM_NOT_FOUND:
            raise
        return None
    except BusError as error:
        if error.no_responders:
            raise BusError("the bus has no JetStream: its disk is full, or nats-server lacks -js") from None
        raise


async def _create(stream: Stream, replicas: int, **more: object) -> dict[str, Any]:
    """Create a stream with no limit. This reopens one that looks absent as its limit exceeds the disk."""
    return dict(await stream.call("STREAM.CREATE", new_config(stream, replicas) | more, timeout=10))


def new_config(stream: Stream, replicas: int) -> dict[str, object]:
    return {
        "name": stream.name,
        "subjects": stream.listens_on,
        "storage": "file",
        # A full stream refuses what is new. It never drops what a user has yet to fetch.
        "discard": "new",
        "num_replicas": replicas,
        # Any replica would answer a direct get, even one that is behind.
        "allow_direct": replicas == 1,
    }


async def listen_on(stream: Stream, subjects: list[str]) -> None:
    if (info := await _info_if_exists(stream)) and info["config"]["subjects"] != subjects:
        await stream.call("STREAM.UPDATE", info["config"] | {"subjects": subjects})


async def delete(stream: Stream) -> None:
    if await _info_if_exists(stream):
        await stream.call("STREAM.DELETE", timeout=60)


async def _update(stream: Stream, info: dict[str, Any], **changes: object) -> bool:
    """Change a stream's configuration, and return whether the server agreed."""
    if (config := info["config"] | changes) != info["config"]:
        try:
            await stream.call("STREAM.UPDATE", config)
        except JetStreamError:
            return False
    return True


async def erase(
    stream: Stream, pattern: str | None = None, *, below: int | None = None, in_order: bool = False
) -> None:
    """Deletes the messages that match `pattern` and come before `below`. `in_order`, the oldest go first."""
    # To the server, a purge below 1 is a purge of everything.
    if below is not None and below <= 1:
        return
    if not stream.link.clustered:
        request = {"filter": pattern, "seq": below}
        await stream.call("STREAM.PURGE", {key: value for key, value in request.items() if value}, timeout=10)
        return
    # A cluster's messages are deleted one by one. A server before 2.9.21 that restarts replays a purge from
    # its log as a purge of all that the stream then held, and no client can tell a cluster's versions.
    info = await stream.info(pattern and {"subjects_filter": pattern})
    state = info["state"]
    first, stop = max(state["first_seq"], 1), min(below or 2**63, state["last_seq"] + 1)
    concurrency = 1 if in_order else _DELETES_IN_FLIGHT
    if pattern is None:
        await _delete(stream, range(first, stop), concurrency)
    elif state.get("subjects"):
        server = info["cluster"]["leader"]
        while seqs := [seq for seq in await _list_sequences(stream, pattern, first, server) if seq < stop]:
            await _delete(stream, seqs, concurrency)
            first = seqs[-1] + 1


async def _delete(stream: Stream, seqs: Iterable[int], concurrency: int) -> None:
    waiting = iter(seqs)

    async def delete_some() -> None:
        for seq in waiting:
            try:
                await stream.call("STREAM.MSG.DELETE", {"seq": seq, "no_erase": True})
            except JetStreamError as error:
                if error.number not in _ALREADY_GONE:
                    raise

    outcomes = await asyncio.gather(*(delete_some() for _ in range(concurrency)), return_exceptions=True)
    if error := next(filter(None, outcomes), None):
        raise error


async def _list_sequences(stream: Stream, pattern: str, first: int, server: str) -> list[int]:
    """List some matching sequences from `first` on. Only a consumer gives them without their data."""
    link, inbox = stream.link, stream.link.new_inbox()
    # A consumer lands on any replica, and one that is behind or astray would list the wrong sequences.
    for name in (secrets.token_hex(8) for _ in range(_PLACEMENT_TRIES)):
        consumer = await stream.make_consumer(name, first, filter_subject=pattern, headers_only=True)
        if consumer["cluster"].get("leader") == server:
            break
        stream.drop_consumer(name)
    else:
        raise BusError(f"the leader of the {stream.role} stream did not list its messages")
    seqs: list[int] = []
    count, done = min(consumer["num_pending"], _MAX_LISTED), asyncio.Event()

    def add(message: BusMessage) -> None:
        if message.reply:
            seqs.append(parse_delivery(message)[1].seq)
        if len(seqs) == count or not message.reply:
            done.set()

    with contextlib.ExitStack() as stack:
        stack.callback(stream.drop_consumer, name)
        stack.callback(link.subscribe(inbox, add))
        if count:
            stream.pull(name, json.dumps({"batch": count, "no_wait": True}).encode(), inbox)
            try:
                await asyncio.wait_for(done.wait(), _LISTING_SECONDS)
            except TimeoutError:
                raise BusError(f"the {stream.role} stream did not list its messages") from None
    return seqs
