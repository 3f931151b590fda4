"""Feeds an open job. Any thread adds inputs, and the client's loop sends all that are waiting."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import count, groupby, islice, repeat, takewhile
from operator import itemgetter
from typing import Any

from meshd.client.connection import JobProxy
from meshd.client.pickling import Pickler
from meshd.client.upload import Blob, upload_blob
from meshd_protocol import codec
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.limits import KIB, MIB

# With the largest input, that still fits a message.
_APPEND_BYTES = 256 * KIB
_MAX_BLOBS_AN_APPEND = 64
# How far `map` reads ahead of the values that have been taken.
_MAX_INPUTS_AHEAD, _MAX_BYTES_AHEAD = 100_000, 64 * MIB
_MIN_INPUTS_AHEAD = 4
_NUMBER_BYTES, _POLL_SECONDS = 9, 0.005
_END = object()

# A packed input, what it needs uploaded, and what `Appender.starts` is asked about it.
Entry = tuple[bytes, list[Blob], Any]


class Appender:
    """Make it on the client's loop, and run `send_all` there."""

    def __init__(self, job: JobProxy) -> None:
        # Each is an `Entry`, or a bare number.
        self.waiting: deque[Any] = deque()
        # How many inputs have been taken for sending, and up to how many may be.
        self.taken = 0
        self.allowed: float = math.inf
        # Told each entry's index before it is sent. If it says no, the entry is dropped.
        self.starts: Callable[[Any, int], bool] | None = None
        self._job = job
        self._loop = asyncio.get_running_loop()
        self._stirred = asyncio.Event()
        self._asleep = self._ended = self._polling = False
        self._uploaded: set[str] = set()

    def add(self, entry: Entry) -> None:
        self.waiting.append(entry)
        self.wake()

    def add_numbers(self, numbers: Iterator[float]) -> None:
        """The iterator may block at any point, so meanwhile the sender looks for itself."""
        self._polling = True
        self.wake()
        try:
            self.waiting.extend(numbers)
        finally:
            self._polling = False
            self.wake()

    def end(self) -> None:
        """Closes the job once all that waits has been sent."""
        self._ended = True
        self.wake()

    def wake(self) -> None:
        if self._asleep and not self._loop.is_closed():
            self._asleep = False
            self._loop.call_soon_threadsafe(self._stirred.set)

    async def send_all(self) -> None:
        while True:
            # Before the look, so that whatever is added after it wakes this task.
            self._stirred.clear()
            self._asleep = True
            ended, polling = self._ended, self._polling
            if self.waiting and self.taken < self.allowed:
                self._asleep = False
                await self._send_some()
            elif ended and not self.waiting:
                await self._job.call("close", following=True)
                return
            elif polling:
                await asyncio.sleep(_POLL_SECONDS)
            else:
                await self._stirred.wait()

    async def _send_some(self) -> None:
        offset, inputs, size, blobs = self.taken, list[bytes](), 0, dict[str, Blob]()
        while size < _APPEND_BYTES and len(blobs) < _MAX_BLOBS_AN_APPEND and self.taken < self.allowed:
            try:
                if type(self.waiting[0]) is not tuple:
                    numbers = self._take_numbers((_APPEND_BYTES - size) // _NUMBER_BYTES + 1)
                    inputs.append(codec.pack_entries(numbers))
                    self.taken, size = self.taken + len(numbers), size + _NUMBER_BYTES * len(numbers)
                    continue
                packed, needed, ticket = self.waiting.popleft()
            except IndexError:
                break
            if self.starts is None or self.starts(ticket, self.taken):
                inputs.append(packed)
                self.taken, size = self.taken + 1, size + len(packed)
                if needed:
                    blobs.update((each.sha256, each) for each in needed)
        if not inputs:
            return
        names = {
            kept: [sha256 for sha256, each in blobs.items() if each.kept == kept] for kept in (False, True)
        }
        fields = {"job": self._job.id, "offset": offset, "objects": names[False], "keep": names[True]}
        request = codec.pack_with(dict(fields), "inputs", inputs, self.taken - offset)
        try:
            await self._append(request, blobs)
        except MeshdError as error:
            # The last call that needed one has been read, and the store has dropped it.
            if error.code != ErrorCode.UNKNOWN_UPLOAD:
                raise
            self._uploaded.clear()
            await self._append(request, blobs)

    def _take_numbers(self, most: int) -> list[float]:
        kinds = list(map(type, islice(self.waiting, most)))
        count = kinds.index(tuple) if tuple in kinds else len(kinds)
        return list(map(deque.popleft, repeat(self.waiting, count)))

    async def _append(self, request: bytes, blobs: dict[str, Blob]) -> None:
        for sha256 in blobs.keys() - self._uploaded:
            await upload_blob(self._job.connection, blobs[sha256])
        # Only the last append's are remembered, which are those that the next is likely to need.
        self._uploaded = set(blobs) if blobs else self._uploaded
        await self._job.connection.call("append", request, following=True)


class InputReader:
    """Reads a `map`'s iterator on the caller's thread, no further ahead than memory allows."""

    def __init__(self, inputs: Iterator[Any], pickler: Pickler, appender: Appender, batch: int) -> None:
        self.exhausted = False
        # Runs of inputs of one type, and what is left of the current one.
        self._runs, self._run = groupby(inputs, type), iter(list[Any]())
        self._pack = codec.packer()
        self._pickler = pickler
        self._appender = appender
        self._least = _MIN_INPUTS_AHEAD * batch
        self._read = self._delivered = self._bytes = 0
        # Now and then, the inputs and bytes read so far. `_freed` is the last such count that was delivered.
        self._marks: deque[tuple[int, int]] = deque()
        self._marked = self._freed = 0

    @property
    def has_room(self) -> bool:
        ahead = self._read - self._delivered
        within = ahead < _MAX_INPUTS_AHEAD and self._bytes - self._freed < _MAX_BYTES_AHEAD
        return not self.exhausted and (within or ahead < self._least)

    def on_delivered(self, count: int) -> None:
        self._delivered += count
        while self._marks and self._marks[0][0] <= self._delivered:
            self._freed = self._marks.popleft()[1]

    def read(self, seconds: float, while_: Callable[[], bool] = lambda: True) -> None:
        """Reads for up to that long. Each input is sent at once, even if the next is slow to come."""
        until = time.monotonic() + seconds
        # Iterators that run in C, for `_read_numbers`. Each ends when the reading has to.
        turns = zip(takewhile(until.__gt__, iter(time.monotonic, None)), iter(while_, False), strict=False)
        while self.has_room:
            if (value := next(self._run, _END)) is _END:
                if (following := next(self._runs, None)) is None:
                    self.exhausted = True
                    self._appender.end()
                    return
                self._run = following[1]
                continue
            self._add(value)
            if type(value) in (int, float):
                self._read_numbers(turns)
            if not next(turns, None):
                return

    def _add(self, value: Any) -> None:
        blobs: list[Blob] = []
        packed = self._pack(self._pickler.input(value, blobs))
        self._read, self._bytes = self._read + 1, self._bytes + len(packed)
        if blobs:
            self._bytes += sum(len(each.data) for each in blobs if not each.kept)
        if self._bytes - self._marked > MIB:
            self._marks.append((self._read, self._bytes))
            self._marked = self._bytes
        self._appender.add((packed, blobs, None))

    def _read_numbers(self, turns: Iterator[object]) -> None:
        """Numbers cannot change, so they are packed later and many at a time."""
        room, counter = max(0, _MAX_INPUTS_AHEAD - self._read + self._delivered), count()
        # In this order, no number is taken that is not handed over, and only those are counted.
        self._appender.add_numbers(
            map(itemgetter(1), zip(turns, islice(self._run, room), counter, strict=False))
        )
        self._read += next(counter)
