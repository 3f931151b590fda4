"""The end of what the current command has printed, in memory that the runner shares with its daemon.

Writing costs no system call, the daemon looks only when somebody asks, and the bytes outlast the runner.
There is no lock: the writer moves a stream's end after it has copied, and the reader checks the end again.
"""

from __future__ import annotations

import mmap

from .channel import BOARD_BYTES

CHUNK_BYTES = 1 << 16
KEPT_BYTES = 1 << 20
# The extra chunk is the one that may be half written.
_RING_BYTES = KEPT_BYTES + CHUNK_BYTES
# The shared memory holds the board, the two streams' ends, and their rings.
_RINGS_AT = BOARD_BYTES + 16
SHARED_BYTES = _RINGS_AT + 2 * _RING_BYTES
STDOUT, STDERR = 0, 1
STREAMS = {STDOUT: "stdout", STDERR: "stderr"}


def open_shared(descriptor: int) -> tuple[memoryview, Rings]:
    shared = memoryview(mmap.mmap(descriptor, SHARED_BYTES))
    return shared[:BOARD_BYTES].cast("q"), Rings(shared)


class Rings:
    def __init__(self, shared: memoryview) -> None:
        # By stream, how many bytes have been printed.
        self.ends = shared[BOARD_BYTES:_RINGS_AT].cast("q")
        self._rings = [
            shared[_RINGS_AT + stream * _RING_BYTES :][:_RING_BYTES] for stream in (STDOUT, STDERR)
        ]

    def clear(self) -> None:
        self.ends[STDOUT] = self.ends[STDERR] = 0

    def write(self, stream: int, chunk: bytes) -> None:
        ring, at = self._rings[stream], self.ends[stream] % _RING_BYTES
        fits = min(len(chunk), _RING_BYTES - at)
        ring[at : at + fits] = chunk[:fits]
        ring[: len(chunk) - fits] = chunk[fits:]
        self.ends[stream] += len(chunk)

    def read(self, stream: int, start: int, most: int) -> tuple[int, bytes]:
        """Where the bytes begin, which is after `start` if some have been overwritten, and the bytes."""
        ring, end = self._rings[stream], self.ends[stream]
        start = max(start, end - KEPT_BYTES)
        at, size = start % _RING_BYTES, max(0, min(most, end - start))
        data = bytes(ring[at : at + size]) + bytes(ring[: max(0, at + size - _RING_BYTES)])
        overwritten = max(0, self.ends[stream] - KEPT_BYTES - start)
        return start + overwritten, data[overwritten:]
