"""Where in the results stream a job's runs are: its records, its other runs, and its replicas' exits.

They are part of the stored `JobRecord`, and packed, since one job can have millions of rows.
"""

import struct
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from typing import Any, NamedTuple

from pydantic_core import CoreSchema, core_schema

from meshd_protocol.limits import MIB
from meshd_protocol.ranges import Ranges

_INDEX_ROW = struct.Struct("<qqq")
_MIN_EXITS = 100
_EXITS_A_REPLICA = 3
_MAX_EXIT_BYTES = 64 * MIB


def stored_as(schema: CoreSchema, load: Callable[[Any], Any], dump: Callable[[Any], Any]) -> CoreSchema:
    dumping = core_schema.plain_serializer_function_ser_schema(dump)
    return core_schema.no_info_after_validator_function(load, schema, serialization=dumping)


class ResultIndex:
    """Maps items to the batches that hold their records: rows of start, stop and sequence, by start."""

    def __init__(self, rows: bytes = b"") -> None:
        self._rows = bytearray(rows)

    @classmethod
    def __get_pydantic_core_schema__(cls, _source: Any, _handler: Any) -> CoreSchema:
        return stored_as(core_schema.bytes_schema(), cls, cls._stored)

    def _stored(self) -> bytes:
        return bytes(self._rows)

    def __len__(self) -> int:
        return len(self._rows) // _INDEX_ROW.size

    def add(self, items: Ranges, seq: int) -> None:
        for start, stop in items.spans():
            at = self._after(start) * _INDEX_ROW.size
            self._rows[at:at] = _INDEX_ROW.pack(start, stop, seq)

    def find(self, items: Ranges) -> Iterator[tuple[int, int, int]]:
        """The rows that cover `items`, cut to fit, in item order."""
        for start, stop in items.spans():
            for row in range(max(0, self._after(start) - 1), self._after(stop - 1)):
                low, high, seq = self._row(row)
                if high > start:
                    yield max(low, start), min(high, stop), seq

    def within(self, items: Ranges) -> "ResultIndex":
        return ResultIndex(b"".join(_INDEX_ROW.pack(*row) for row in self.find(items)))

    def drop(self, items: Ranges) -> None:
        first, stop = max(0, self._after(items.first) - 1), self._after(items.bounds[-1] - 1)
        span = slice(first * _INDEX_ROW.size, stop * _INDEX_ROW.size)
        left = (
            (Ranges.span(low, high) - items, seq)
            for low, high, seq in _INDEX_ROW.iter_unpack(self._rows[span])
        )
        self._rows[span] = b"".join(
            _INDEX_ROW.pack(*each, seq) for rest, seq in left for each in rest.spans()
        )

    def oldest_seq(self) -> int | None:
        return min((seq for _, _, seq in _INDEX_ROW.iter_unpack(self._rows)), default=None)

    def drop_after(self, seq: int) -> Ranges:
        """Forgets the rows that point past `seq`, and returns their items."""
        rows = list(_INDEX_ROW.iter_unpack(self._rows))
        self._rows = bytearray().join(_INDEX_ROW.pack(*row) for row in rows if row[2] <= seq)
        return Ranges.union(Ranges.span(start, stop) for start, stop, at in rows if at > seq)

    def _row(self, row: int) -> tuple[int, ...]:
        return _INDEX_ROW.unpack_from(self._rows, row * _INDEX_ROW.size)

    def _after(self, position: int) -> int:
        return bisect_right(range(len(self)), position, key=lambda row: self._row(row)[0])


# Start, stop, results sequence, kind, attempt, and the member's number.
_TRACE_ROW = struct.Struct("<qqqBII")


class TraceKind(IntEnum):
    STORED = 0
    EVICTED = 1
    LOST = 2


class Trace(NamedTuple):
    """One run of an item. A stored run is the batch at `seq`; any other came after it, and has no batch."""

    seq: int
    kind: TraceKind = TraceKind.STORED
    attempt: int = 0
    member: str = ""


class RunHistory:
    """The runs that gave no record: failed attempts, parts of gangs, evictions and losses.

    Rows are sorted by start. They overlap, so a search looks back as far as the longest reaches.
    """

    __slots__ = ("_longest", "_members", "_rows")

    def __init__(self, stored: tuple[bytes, int, list[str]] = (b"", 0, [])) -> None:
        rows, self._longest, members = stored
        self._rows = bytearray(rows)
        self._members = {name: number for number, name in enumerate(members)}

    @classmethod
    def __get_pydantic_core_schema__(cls, _source: Any, handler: Any) -> CoreSchema:
        return stored_as(handler.generate_schema(tuple[bytes, int, list[str]]), cls, cls._stored)

    def _stored(self) -> tuple[bytes, int, list[str]]:
        return bytes(self._rows), self._longest, list(self._members)

    def add(self, items: Ranges, trace: Trace) -> None:
        for start, stop in items.spans():
            member = self._members.setdefault(trace.member, len(self._members))
            at = self._after(start) * _TRACE_ROW.size
            attempt = min(trace.attempt, 2**32 - 1)
            self._rows[at:at] = _TRACE_ROW.pack(start, stop, trace.seq, trace.kind, attempt, member)
            self._longest = max(self._longest, stop - start)

    def of(self, item: int) -> list[Trace]:
        """Oldest first."""
        first, stop = self._after(item - self._longest), self._after(item)
        near = self._rows[first * _TRACE_ROW.size : stop * _TRACE_ROW.size]
        names = list(self._members)
        rows = (row[2:] for row in _TRACE_ROW.iter_unpack(near) if item < row[1])
        return sorted(Trace(seq, TraceKind(kind), attempt, names[at]) for seq, kind, attempt, at in rows)

    def over(self, items: Ranges) -> Iterator[tuple[Ranges, Trace]]:
        first, stop = self._after(items.first - self._longest), self._after(items.bounds[-1] - 1)
        near, names = self._rows[first * _TRACE_ROW.size : stop * _TRACE_ROW.size], list(self._members)
        for start, end, seq, kind, attempt, at in _TRACE_ROW.iter_unpack(near):
            if common := items & Ranges.span(start, end):
                yield common, Trace(seq, TraceKind(kind), attempt, names[at])

    def within(self, items: Ranges) -> "RunHistory":
        cut = ((items & Ranges((start, stop)), rest) for start, stop, *rest in self._all())
        return self._with((*span, *rest) for kept, rest in cut for span in kept.spans())

    def between(self, first_seq: int, last_seq: int) -> "RunHistory":
        return self._with(row for row in self._all() if first_seq <= row[2] <= last_seq)

    def _all(self) -> Iterator[tuple[int, ...]]:
        return _TRACE_ROW.iter_unpack(self._rows)

    def _with(self, rows: Iterable[tuple[int, ...]]) -> "RunHistory":
        packed = b"".join(_TRACE_ROW.pack(*row) for row in sorted(rows))
        return RunHistory((packed, self._longest, list(self._members)))

    def _after(self, position: int) -> int:
        offsets = range(0, len(self._rows), _TRACE_ROW.size)
        return bisect_right(offsets, position, key=lambda at: _TRACE_ROW.unpack_from(self._rows, at)[0])


class LoggedBatch(NamedTuple):
    """A batch that may be deleted while its job runs: a replica's exit, or any of an `open` job."""

    seq: int
    size: int
    # The object that holds the batch's body, if it is not in the batch.
    spilled: str | None
    # The other objects that it names.
    objects: tuple[str, ...] = ()


def exits_to_trim(exits: list[LoggedBatch], replicas: int, through_seq: int) -> list[LoggedBatch]:
    """Picks the oldest exits to delete, so that a crash loop stays small. Those after `through_seq` stay."""
    count, size = len(exits) - _MIN_EXITS - _EXITS_A_REPLICA * replicas, sum(each.size for each in exits)
    going: list[LoggedBatch] = []
    for each in exits[:-1]:
        if each.seq > through_seq or (len(going) >= count and size <= _MAX_EXIT_BYTES):
            break
        going.append(each)
        size -= each.size
    return going
