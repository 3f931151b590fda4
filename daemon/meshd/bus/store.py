"""A fleet's five streams.

Objects and snapshots are plain streams with a subject for each chunk. That gives random access, and a
purge by owner. Each stream has its own room, so a full one never blocks the journal or `forget`.
"""

from collections.abc import Awaitable, Callable

from meshd.bus.link import BusError, Link
from meshd.bus.settings import BusSettings
from meshd.bus.stream import STREAM_NOT_FOUND, JetStreamError, Stream
from meshd_protocol.chunks import Chunk, chunk_name
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.limits import GIB, MIB
from meshd_protocol.results import CHUNK_BYTES
from meshd_protocol.subjects import Subjects

_SMALLEST_STREAM = 16 * MIB


class Store:
    def __init__(self, link: Link, subjects: Subjects) -> None:
        self.link = link
        self.subjects = subjects
        self.journal = Stream(link, subjects.fleet, "journal", subjects.journal)
        self.submissions = Stream(link, subjects.fleet, "submissions", subjects.submit)
        self.snapshots = Stream(link, subjects.fleet, "snapshots", subjects.snapshot(">"))
        self.results = Stream(link, subjects.fleet, "results", subjects.results("*"))
        self.objects = Stream(link, subjects.fleet, "objects", subjects.object(">"))

    async def ensure(self, settings: BusSettings, *, only: Stream | None = None) -> dict[str, int]:
        """Makes what is missing. Returns the room of each stream that got less than was asked."""
        sizes = {
            self.journal: GIB // 2,
            self.submissions: GIB // 2,
            self.snapshots: GIB,
            self.objects: settings.objects_bytes,
            self.results: settings.results_bytes,
        }
        shrunk = {}
        for stream in [only] if only else sizes:
            size = sizes[stream]
            chosen = f"{stream.role}_bytes" in settings.model_fields_set
            if (granted := await _ensure(stream, size, settings.replicas, chosen=chosen)) < size:
                shrunk[stream.role] = granted
        return shrunk

    async def put_inputs(self, upload: str, chunk: Chunk) -> None:
        subject = self.subjects.object(upload, chunk_name(chunk.start, chunk.stop))
        await self.objects.append(subject, chunk.data)

    async def inputs(self, upload: str, start: int, stop: int) -> bytes:
        return await read_chunk(self.objects, self.subjects.object(upload, chunk_name(start, stop)))


async def write_chunks(stream: Stream, prefix: str, data: bytes) -> list[int]:
    """Returns the sequence of each chunk."""
    seqs = []
    for number, start in enumerate(range(0, len(data), CHUNK_BYTES)):
        subject = f"{prefix}.{number}"
        seqs.append((await stream.append(subject, data[start : start + CHUNK_BYTES])).seq)
    return seqs


async def read_chunk(stream: Stream, subject: str) -> bytes:
    if (data := await stream.data_on(subject)) is not None:
        return data
    raise MeshdError(ErrorCode.RESULTS_LOST, f"the store no longer holds {subject}")


async def read_chunks(stream: Stream, prefix: str, count: int) -> bytes:
    return b"".join([await read_chunk(stream, f"{prefix}.{number}") for number in range(count)])


async def _ensure(stream: Stream, size: int, replicas: int, *, chosen: bool) -> int:
    try:
        config = (await stream.call("STREAM.INFO"))["config"]
    except JetStreamError as error:
        if error.number != STREAM_NOT_FOUND:
            raise
        config = {
            "name": stream.name,
            "subjects": [stream.subject],
            "storage": "file",
            # A full stream refuses what is new. It never drops what a user has yet to fetch.
            "discard": "new",
            "num_replicas": replicas,
            # Any replica would answer a direct get, even one that is behind.
            "allow_direct": replicas == 1,
        }
        return await _with_room(size, lambda room: stream.call("STREAM.CREATE", config | {"max_bytes": room}))
    except BusError as error:
        if error.no_responders:
            raise BusError("the bus has no JetStream; start nats-server with -js") from None
        raise
    # A stream is never made smaller here, since the server would drop its oldest messages.
    replicas = max(config["num_replicas"], replicas)
    grown = {
        "max_bytes": max(config["max_bytes"], size * chosen),
        "num_replicas": replicas,
        "allow_direct": replicas == 1,
    }
    if config["max_bytes"] > 0 and config | grown != config:
        try:
            await stream.call("STREAM.UPDATE", config | grown)
        except JetStreamError:
            return int(config["max_bytes"])
    return size


async def _with_room(size: int, create: Callable[[int], Awaitable[object]]) -> int:
    """The server sets a stream's room aside when it is made, and refuses if its disk is too small."""
    while True:
        try:
            await create(size)
        except JetStreamError as error:
            if "insufficient storage" not in error.message or size <= _SMALLEST_STREAM:
                raise
            size //= 4
        else:
            return size
