"""One lease as it runs: what is left to start, and what has finished and not been reported.

The main thread takes items from `todo` and appends to `values`, with no lock. The watcher thread can
empty `todo` and read `values` at any time, because each of those is one step under the GIL.
"""

from __future__ import annotations

import _thread
import os
from itertools import chain

from .channel import frame, now
from .packing import INLINE_BLOB_BYTES, messages

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

_MAX_UNREPORTED_BYTES = 4 << 20
_PIECE_BYTES = 1 << 20
_sending = _thread.allocate_lock()


class Batch:
    def __init__(self, channel: int, order: dict[str, Any], cpu_seconds: Callable[[], float]) -> None:
        self.order = order
        self._cpu_seconds = cpu_seconds
        self._reported_cpu = cpu_seconds()
        self.values: list[Any] = []
        # By offset: an item's error, exit code and output. An item with an error has failed.
        self.details: dict[int, dict[str, Any]] = {}
        self.interrupted: int | None = None
        self.retire = False
        self.peak_memory: int | None = None
        self.began = now()
        self.due: float = self.began + order["overrun"]
        self.overran = False
        self._channel = channel
        self._lock = _thread.allocate_lock()
        self.size = sum(len(range(*run)) for run in order["indexes"])
        # How many of its items it runs. The others are handed back.
        self.kept = self.size
        self._reported = 0
        self._reported_at = self.began
        self._bytes = 0
        self.over = False
        inputs = order["inputs"]
        self.todo: Iterator[Any] = self.indexes() if inputs is None else iter(inputs)

    def indexes(self) -> Iterator[int]:
        return chain.from_iterable([range(*run) for run in self.order["indexes"]])

    def finish(self, value: object = None, **details: Any) -> None:
        if details:
            self.details[len(self.values)] = details
            self._bytes += sum(len(details.get(key, b"")) for key in ("stdout", "stderr", "pickle"))
        self.values.append(value)
        if self._bytes > _MAX_UNREPORTED_BYTES or "skipped" in details:
            self.hand_back_rest()

    def amend_last(self, find_details: Callable[[int], dict[str, Any]]) -> None:
        """Adds to the last item's details, unless it has been reported."""
        with self._lock:
            last = len(self.values) - 1
            if last >= self._reported and (details := find_details(last)):
                self.details[last] = {**details, **self.details.get(last, {})}

    def send_output(self, stream: str, data: bytes) -> None:
        """Sends the next bytes of the current item's long output. It blocks while the daemon is behind."""
        with self._lock:
            send(self._channel, frame({"output": stream, "offset": len(self.values), "data": data}))

    def take_blob(self, pieces: list[Any]) -> bytes:
        """Returns the current item's `pickle` detail. A large blob goes ahead, as a long output does."""
        if (size := sum(map(len, pieces))) <= INLINE_BLOB_BYTES:
            return b"".join(pieces)
        for view in (memoryview(each) for each in pieces):
            for start in range(0, len(view), _PIECE_BYTES):
                self.send_output("pickle", bytes(view[start : start + _PIECE_BYTES]))
        self._bytes += size
        return b""

    def hand_back_rest(self) -> None:
        if rest := list(self.todo):
            self.kept = self.size - len(rest)

    def report(self, *, done: bool) -> None:
        with self._lock:
            if self.over:
                return
            self.over = done
            first, count, sent_at, cpu = self._reported, len(self.values), now(), self._cpu_seconds()
            report = {
                "first": first,
                "values": self.values[first:count],
                "details": {
                    at - first: each for at, each in list(self.details.items()) if first <= at < count
                },
                "seconds": sent_at - self._reported_at,
                "cpu_seconds": max(0, cpu - self._reported_cpu),
                "kept": self.kept,
                "interrupted": self.interrupted,
                "retire": self.retire,
                "peak_memory": self.peak_memory,
                "done": done,
            }
            if count > first:
                self._reported, self._reported_at, self._reported_cpu = count, sent_at, cpu
            for data in messages(report, divisible=not self.order["one_report"]):
                send(self._channel, data)


def send(channel: int, data: bytes) -> None:
    view = memoryview(data)
    with _sending:
        while view:
            view = view[os.write(channel, view) :]
