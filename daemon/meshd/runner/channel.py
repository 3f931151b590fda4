"""How a runner and its daemon talk: pickled plain data on a socket, and a block of shared memory.

The shared memory holds the cursor, which says what item the runner is on, and a ring buffer for each of
the current command's output streams. Writing there costs no system call. It also survives the runner, so
a crash is charged to the right item, with its last output.

What a function or a resident prints goes to the runner's own stdout and stderr, marked with its item: the
daemon reads it later, when the runner may be many items further.
"""

from __future__ import annotations

import io
import mmap
import os
import pickle
import select
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

HEADER_BYTES = 8
_CURSOR_BYTES = 40
# The cursor is five 64-bit words.
OFFSET = 0  # Of the current item in its lease, or IDLE or SETTING_UP.
BEGAN = 1  # When that item began, in microseconds.
EXTRA_ITEMS = 2  # How many of the items after it may be running in its place.
REPORTING = 3  # While the last report is made, how many items have run.
GROWTH = 4  # By how many bytes earlier calls have raised the runner's peak memory, or UNKNOWN.
IDLE, SETTING_UP = -1, -2
UNKNOWN = 2**62
_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
CHUNK_BYTES = 1 << 16
KEPT_BYTES = 1 << 20
# The extra chunk is the one that may be half written.
_RING_BYTES = KEPT_BYTES + CHUNK_BYTES
# The shared memory holds the cursor, the two streams' ends, and their rings.
_RINGS_AT = _CURSOR_BYTES + 16
SHARED_BYTES = _RINGS_AT + 2 * _RING_BYTES
STDOUT, STDERR = 0, 1
STREAMS = {STDOUT: "stdout", STDERR: "stderr"}
# A piece is the mark, the item's offset in four bytes, its own size in two, and then what was printed.
MARK = b"\0\xffmeshd"
MARK_HEADER_BYTES = len(MARK) + 6
_PIECE_BYTES = select.PIPE_BUF - MARK_HEADER_BYTES


def now() -> float:
    """Monotonic, the same in every process, and counting the time that the machine slept."""
    return time.clock_gettime(_CLOCK)


def stamp(cursor: memoryview) -> None:
    cursor[BEGAN] = int(now() * 1e6)


class TooLargeError(Exception):
    pass


class _BoundedBuffer(io.BytesIO):
    max_bytes = float("inf")

    def write(self, data: Any, /) -> int:
        if self.tell() + len(data) > self.max_bytes:
            raise TooLargeError
        return super().write(data)


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        # Called only for what is not a plain built-in value, so plain data pays nothing.
        raise TypeError(f"a {type(value).__name__} cannot be sent")


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # A runner holds the user's code. It must not be able to run any in the daemon.
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def frame(message: object, max_bytes: float = _BoundedBuffer.max_bytes) -> bytes:
    """Pickles a message behind its length. Raises `TooLargeError` as soon as it is over `max_bytes`."""
    buffer = _BoundedBuffer()
    buffer.max_bytes = max_bytes
    buffer.write(bytes(HEADER_BYTES))
    pickler = _PlainPickler(buffer, protocol=4)
    # An object that is there twice is stored twice in the end, so it has to count twice here.
    pickler.fast = True
    pickler.dump(message)
    size = buffer.tell() - HEADER_BYTES
    buffer.seek(0)
    buffer.write(size.to_bytes(HEADER_BYTES, "big"))
    return buffer.getvalue()


def unframe(payload: bytes | memoryview) -> Any:
    return _PlainUnpickler(io.BytesIO(payload)).load()


def open_shared(descriptor: int) -> tuple[memoryview, OutputRings]:
    shared = memoryview(mmap.mmap(descriptor, SHARED_BYTES))
    return shared[:_CURSOR_BYTES].cast("q"), OutputRings(shared)


class OutputRings:
    """The last `KEPT_BYTES` of the current command's stdout and stderr, in shared memory.

    There is no lock: the writer moves a stream's end after it has copied, and the reader checks it again.
    """

    def __init__(self, shared: memoryview) -> None:
        # By stream, how many bytes have been printed.
        self.ends = shared[_CURSOR_BYTES:_RINGS_AT].cast("q")
        starts = (_RINGS_AT + stream * _RING_BYTES for stream in (STDOUT, STDERR))
        self._rings = [shared[at : at + _RING_BYTES] for at in starts]

    def clear(self) -> None:
        self.ends[STDOUT] = self.ends[STDERR] = 0

    def write(self, stream: int, chunk: bytes) -> None:
        ring, at = self._rings[stream], self.ends[stream] % _RING_BYTES
        fits = min(len(chunk), _RING_BYTES - at)
        ring[at : at + fits] = chunk[:fits]
        ring[: len(chunk) - fits] = chunk[fits:]
        self.ends[stream] += len(chunk)

    def read(self, stream: int, start: int, max_bytes: int) -> tuple[int, bytes]:
        """Where the bytes begin, which is after `start` if some have been overwritten, and the bytes."""
        ring, end = self._rings[stream], self.ends[stream]
        start = max(start, end - KEPT_BYTES)
        at, size = start % _RING_BYTES, max(0, min(max_bytes, end - start))
        data = bytes(ring[at : at + size]) + bytes(ring[: max(0, at + size - _RING_BYTES)])
        overwritten = max(0, self.ends[stream] - KEPT_BYTES - start)
        return start + overwritten, data[overwritten:]


def emit(descriptor: int, offset: int, data: bytes) -> None:
    """Prints data marked with its item. Each piece is one atomic write, so that writers never interleave."""
    head = MARK + offset.to_bytes(4, "big", signed=True)
    for start in range(0, len(data), _PIECE_BYTES):
        piece = data[start : start + _PIECE_BYTES]
        os.write(descriptor, head + len(piece).to_bytes(2, "big") + piece)


def read_mark(data: bytes, at: int) -> tuple[int, int]:
    """The offset and the size of the piece whose mark begins there."""
    fields = data[at + len(MARK) : at + MARK_HEADER_BYTES]
    return int.from_bytes(fields[:4], "big", signed=True), int.from_bytes(fields[4:], "big")
