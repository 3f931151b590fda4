"""Captures what items print, for their results and for `meshd logs`.

There are two captures, with the same `read` and `take`, because they keep different things. A command's
output is its result, and is kept whole: the runner reads it from pipes of that item's own, `CommandOutput`
sees its tail, and a `Spool` holds the beginning of a long one. Functions and residents share the runner's
streams, since pipes would cost more than a trivial call. `OutputCapture` keeps the tail of that, as a log.
"""

import asyncio
import codecs
import errno
import os
import shutil
import tempfile
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from meshd.base.clock import now
from meshd.base.logs import Logger
from meshd.files.tree import explained
from meshd.runner import channel
from meshd_protocol import results
from meshd_protocol.limits import GIB, KIB, MIB
from meshd_protocol.messages import Output

# Over the items that have not been reported. Beyond it, the earliest lose their log.
_MAX_CAPTURED_BYTES = 16 * MIB
_MAX_READS = 16
_LOG_BYTES_A_SECOND = 8 * KIB
# An endless output stops short of filling the disk: at this share of it, or this much.
_FREE_SHARE, _FREE_BYTES = 0.02, 2 * GIB


class MarkSplitter:
    """Splits one stream into marked pieces and what lies between them, wherever its reads were cut."""

    def __init__(self) -> None:
        self._held = b""

    def split(self, data: bytes, *, more: bool) -> Iterator[tuple[int | None, bytes]]:
        """Each piece's offset, or None for unmarked bytes. With `more`, the read may have cut a piece."""
        data, self._held, at = self._held + data, b"", 0
        while (mark := data.find(channel.MARK, at)) >= 0:
            offset, size = channel.read_mark(data, mark)
            end = mark + channel.MARK_HEADER_BYTES + size
            if end > len(data):
                break
            if mark > at:
                yield None, data[at:mark]
            yield offset, data[mark + channel.MARK_HEADER_BYTES : end]
            at = end
        whole = len(data) if not more else mark if mark >= 0 else max(at, len(data) - len(channel.MARK) + 1)
        self._held = data[whole:]
        if whole > at:
            yield None, data[at:whole]


class _StreamTail:
    """The last bytes of one stream of one item."""

    __slots__ = ("data", "skipped")

    def __init__(self) -> None:
        self.data = bytearray()
        self.skipped = 0

    def add(self, data: bytes) -> int:
        """Appends the data, and returns how much the tail has grown."""
        self.data += data
        if (over := len(self.data) - channel.KEPT_BYTES) <= 0:
            return len(data)
        del self.data[:over]
        self.skipped += over
        return len(data) - over


class OutputCapture:
    """Reads a runner's own stdout and stderr, and keeps the tail of each item's part.

    Python's prints and a resident's lines come marked with their item. Anything else, such as what a C
    library or a child process writes, goes to the item that is running when it is read.
    """

    def __init__(self, cursor: memoryview, log: Logger) -> None:
        self.last_line = ""
        self._cursor = cursor
        self._log = log
        self._job: int | None = None
        # The latest second in which lines were logged, and their bytes.
        self._logged = (0, 0)
        self._items: OrderedDict[int, tuple[_StreamTail, _StreamTail]] = OrderedDict()
        self._bytes = 0
        self._pieces = {stream: MarkSplitter() for stream in channel.STREAMS}
        self._unended = dict.fromkeys(channel.STREAMS, b"")
        self._pipes: dict[int, int] = {}
        # For the runner. The caller closes them.
        self.write_ends = [self._open(stream) for stream in channel.STREAMS]

    def begin(self, job: int) -> None:
        """Forgets the last order's output, since offsets start again with each order."""
        self._items.clear()
        self._job, self._bytes, self.last_line = job, 0, ""

    def _drain(self) -> None:
        for stream in list(self._pipes):
            for _ in range(_MAX_READS):
                if not self._read(stream):
                    break

    def close(self) -> None:
        self._drain()
        for stream in list(self._pipes):
            self._close(stream)

    def read(self, offset: int, stream: int, start: int, max_bytes: int) -> Output:
        end = self._items[offset][stream] if offset in self._items else _StreamTail()
        at = max(0, start - end.skipped)
        data = bytes(end.data[at : at + max_bytes])
        return Output(at=end.skipped + at, data=data, end=end.skipped + len(end.data))

    def take(self, first: int, stop: int) -> dict[int, dict[str, Any]]:
        """The details of the items that have printed, by their offset from `first`."""
        self._drain()
        if stop > first and (late := self._items.pop(channel.IDLE, None)):
            # It was read after the last item had ended.
            for stream, end in enumerate(late):
                self._bytes -= len(end.data)
                self._add(stop - 1, stream, bytes(end.data))
        printed = [offset for offset in self._items if first <= offset < stop]
        return {offset - first: self._details(offset) for offset in printed}

    def _details(self, offset: int) -> dict[str, Any]:
        details: dict[str, Any] = {}
        for name, end in zip(channel.STREAMS.values(), self._items.pop(offset), strict=True):
            self._bytes -= len(end.data)
            if end.data:
                details[f"log_{name}"] = bytes(end.data)
            if end.skipped:
                details.setdefault("skipped", {})[name] = end.skipped
        return details

    def _open(self, stream: int) -> int:
        self._pipes[stream], theirs = os.pipe()
        os.set_blocking(self._pipes[stream], False)
        asyncio.get_running_loop().add_reader(self._pipes[stream], self._read, stream)
        return theirs

    def _close(self, stream: int) -> None:
        asyncio.get_running_loop().remove_reader(pipe := self._pipes.pop(stream))
        os.close(pipe)
        self._log_lines(stream, b"\n")

    def _read(self, stream: int) -> bool:
        """Reads one chunk, and returns whether there may be more."""
        running = self._cursor[channel.OFFSET]
        try:
            data = os.read(self._pipes[stream], channel.CHUNK_BYTES)
        except BlockingIOError:
            data = None
        more, texts = len(data or b"") == channel.CHUNK_BYTES, []
        for offset, text in self._pieces[stream].split(data or b"", more=more):
            self._add(running if offset is None else offset, stream, text)
            texts.append(text)
        if texts:
            self._log_lines(stream, b"".join(texts))
        if data == b"":
            self._close(stream)
        return more

    def _add(self, offset: int, stream: int, text: bytes) -> None:
        # What the set-up prints goes to the first item.
        offset = 0 if offset < channel.IDLE else offset
        if (ends := self._items.get(offset)) is None:
            ends = self._items[offset] = _StreamTail(), _StreamTail()
        self._bytes += ends[stream].add(text)
        while self._bytes > _MAX_CAPTURED_BYTES:
            self._bytes -= sum(len(end.data) for end in self._items.popitem(last=False)[1])

    def _log_lines(self, stream: int, text: bytes) -> None:
        ended, _, unended = (self._unended[stream] + text).rpartition(b"\n")
        self._unended[stream] = unended[-_LOG_BYTES_A_SECOND:]
        if last := ended[-KIB:].strip():
            self.last_line = last.splitlines()[-1].decode(errors="replace")
        second = int(now())
        logged = self._logged[1] if self._logged[0] == second else 0
        self._logged = second, logged + len(ended)
        for line in ended[: max(0, _LOG_BYTES_A_SECOND - logged)].decode(errors="replace").splitlines():
            self._log.info("program output", job=self._job, line=line)


class CommandOutput:
    """Reads the current command's output from the runner's rings, as `OutputCapture` reads a function's."""

    def __init__(self, cursor: memoryview, rings: channel.OutputRings) -> None:
        self._cursor = cursor
        self._rings = rings

    def read(self, offset: int, stream: int, start: int, max_bytes: int) -> Output:
        at, data = self._rings.read(stream, start, max_bytes)
        end = self._rings.ends[stream]
        # Once the runner has moved on, the rings hold another item's output.
        if self._cursor[channel.OFFSET] != offset or end < at + len(data):
            return Output(at=start, end=start)
        return Output(at=at, data=data, end=end)

    def take(self, first: int, stop: int) -> dict[int, dict[str, Any]]:
        """The details of the last of these items, by its offset from `first`. The others' output is gone."""
        if stop <= first:
            return {}
        names = channel.STREAMS.items()
        tails = {name: self._rings.read(stream, 0, channel.KEPT_BYTES) for stream, name in names}
        skipped = {name: at for name, (at, _) in tails.items() if at}
        details: dict[str, Any] = {name: data for name, (_, data) in tails.items()}
        return {stop - 1 - first: details | {"skipped": skipped, "truncated": bool(skipped)}}


class Spool:
    """Holds the beginning of a command's long output, in an unnamed file that cannot outlast the daemon."""

    def __init__(self, folder: Path) -> None:
        self.size = 0
        # Why some of it was dropped.
        self.error: str | None = None
        self._folder = folder
        self._file: BinaryIO | None = None
        self._decoder: codecs.IncrementalDecoder | None = codecs.getincrementaldecoder("utf-8")()

    async def add(self, data: bytes) -> None:
        if self.error is None:
            try:
                await asyncio.to_thread(self._write, data)
            except OSError as error:
                self.error = explained(error)
                self.close()

    def is_text(self, end: bytes) -> bool:
        """Whether the whole stream is UTF-8. Call it once, with the rest of the stream."""
        self._check_text(end, final=True)
        return self._decoder is not None

    async def pieces(self) -> AsyncIterator[bytes]:
        assert self._file is not None
        for offset in range(0, self.size, results.CHUNK_BYTES):
            yield await asyncio.to_thread(os.pread, self._file.fileno(), results.CHUNK_BYTES, offset)

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _write(self, data: bytes) -> None:
        disk = shutil.disk_usage(self._folder)
        if disk.free < min(disk.total * _FREE_SHARE, _FREE_BYTES):
            raise OSError(errno.ENOSPC, "its disk is nearly full")
        self._file = self._file or tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
        view = memoryview(data)
        while view:
            view = view[self._file.write(view) :]
        self.size += len(data)
        self._check_text(data, final=False)

    def _check_text(self, data: bytes, *, final: bool) -> None:
        try:
            if self._decoder:
                self._decoder.decode(data, final)
        except UnicodeDecodeError:
            self._decoder = None
