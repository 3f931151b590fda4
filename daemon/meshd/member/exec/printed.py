"""What comes out of a runner's own stdout and stderr: the log of a function or a resident, by item.

Python's prints and a resident's lines come marked with their item. Anything else, such as what a C library
or a child process writes, goes to the item that is running when it is read.
"""

import asyncio
import os
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from meshd.base.clock import now
from meshd.base.logs import Logger
from meshd.runner.channel import CHUNK_BYTES, IDLE, KEPT_BYTES, OFFSET, STREAMS
from meshd.runner.marked_output import HEADER_BYTES, MARK, header
from meshd_protocol.limits import KIB, MIB
from meshd_protocol.runs import Output

# Over the items that have not been reported. Beyond it, the earliest lose their log.
_MOST_BYTES = 16 * MIB
_MOST_READS = 16
_LOG_BYTES_A_SECOND = 8 * KIB


class Pieces:
    """Splits one stream into marked pieces and what lies between them, wherever its reads were cut."""

    def __init__(self) -> None:
        self._held = b""

    def split(self, data: bytes, *, more: bool) -> Iterator[tuple[int | None, bytes]]:
        """Each piece's offset, or None for unmarked bytes. With `more`, the read may have cut a piece."""
        data, self._held, at = self._held + data, b"", 0
        while (mark := data.find(MARK, at)) >= 0:
            offset, size = header(data, mark)
            end = mark + HEADER_BYTES + size
            if end > len(data):
                break
            if mark > at:
                yield None, data[at:mark]
            yield offset, data[mark + HEADER_BYTES : end]
            at = end
        whole = len(data) if not more else mark if mark >= 0 else max(at, len(data) - len(MARK) + 1)
        self._held = data[whole:]
        if whole > at:
            yield None, data[at:whole]


class _End:
    """The last bytes of one stream of one item."""

    __slots__ = ("data", "skipped")

    def __init__(self) -> None:
        self.data = bytearray()
        self.skipped = 0

    def add(self, data: bytes) -> int:
        """Returns how much it has grown."""
        self.data += data
        if (over := len(self.data) - KEPT_BYTES) <= 0:
            return len(data)
        del self.data[:over]
        self.skipped += over
        return len(data) - over


class Printed:
    def __init__(self, board: memoryview, log: Logger) -> None:
        self.last_line = ""
        self._board = board
        self._log = log
        self._job: int | None = None
        self._logged = (0, 0)
        self._items: OrderedDict[int, tuple[_End, _End]] = OrderedDict()
        self._bytes = 0
        self._pieces = {stream: Pieces() for stream in STREAMS}
        self._unended = dict.fromkeys(STREAMS, b"")
        self._pipes: dict[int, int] = {}
        # For the runner. The caller closes them.
        self.their_ends = [self._open(stream) for stream in STREAMS]

    def begin(self, job: int) -> None:
        """Offsets start again with each order."""
        self._items.clear()
        self._job, self._bytes, self.last_line = job, 0, ""

    def drain(self) -> None:
        for stream in list(self._pipes):
            for _ in range(_MOST_READS):
                if not self._read(stream):
                    break

    def close(self) -> None:
        self.drain()
        for stream in list(self._pipes):
            self._close(stream)

    def output(self, offset: int, stream: int, start: int, most: int) -> Output:
        end = self._items[offset][stream] if offset in self._items else _End()
        at = max(0, start - end.skipped)
        return Output(
            at=end.skipped + at, data=bytes(end.data[at : at + most]), end=end.skipped + len(end.data)
        )

    def take(self, first: int, stop: int) -> dict[int, dict[str, Any]]:
        """The details of the items that have printed, by their offset from `first`."""
        if stop > first and (late := self._items.pop(IDLE, None)):
            # It was read after the last item had ended.
            for stream, end in enumerate(late):
                self._bytes -= len(end.data)
                self._add(stop - 1, stream, bytes(end.data))
        return {
            offset - first: self._details(offset) for offset in list(self._items) if first <= offset < stop
        }

    def _details(self, offset: int) -> dict[str, Any]:
        details: dict[str, Any] = {}
        for name, end in zip(STREAMS.values(), self._items.pop(offset), strict=True):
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
        """Returns whether there may be more."""
        running = self._board[OFFSET]
        try:
            data = os.read(self._pipes[stream], CHUNK_BYTES)
        except BlockingIOError:
            data = None
        more, texts = len(data or b"") == CHUNK_BYTES, []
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
        offset = 0 if offset < IDLE else offset
        if (ends := self._items.get(offset)) is None:
            ends = self._items[offset] = _End(), _End()
        self._bytes += ends[stream].add(text)
        while self._bytes > _MOST_BYTES:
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
