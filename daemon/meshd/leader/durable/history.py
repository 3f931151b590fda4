"""The runs of a job's items that gave no record: failed attempts, parts of gangs, evictions and losses."""

import struct
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import Any, NamedTuple

from pydantic_core import CoreSchema, core_schema

from meshd_protocol.ranges import Ranges

# Start, stop, results sequence, kind, attempt, and the member's number.
_ROW = struct.Struct("<qqqBII")


class Kind(IntEnum):
    STORED = 0
    EVICTED = 1
    LOST = 2


class Trace(NamedTuple):
    """A stored run is the batch at `seq`. Any other came after that sequence, and has no batch."""

    seq: int
    kind: Kind = Kind.STORED
    attempt: int = 0
    member: str = ""


class History:
    """Packed rows, sorted by start. They overlap, so a search looks back as far as the longest reaches."""

    __slots__ = ("_longest", "_members", "_rows")

    def __init__(self, stored: tuple[bytes, int, list[str]] = (b"", 0, [])) -> None:
        rows, self._longest, members = stored
        self._rows = bytearray(rows)
        self._members = {name: number for number, name in enumerate(members)}

    @classmethod
    def __get_pydantic_core_schema__(cls, _source: Any, handler: Any) -> CoreSchema:
        return core_schema.no_info_after_validator_function(
            cls,
            handler.generate_schema(tuple[bytes, int, list[str]]),
            serialization=core_schema.plain_serializer_function_ser_schema(
                lambda value: (bytes(value._rows), value._longest, list(value._members))
            ),
        )

    def add(self, items: Ranges, trace: Trace) -> None:
        for start, stop in items.spans():
            member = self._members.setdefault(trace.member, len(self._members))
            at = self._after(start) * _ROW.size
            attempt = min(trace.attempt, 2**32 - 1)
            self._rows[at:at] = _ROW.pack(start, stop, trace.seq, trace.kind, attempt, member)
            self._longest = max(self._longest, stop - start)

    def of(self, item: int) -> list[Trace]:
        """Oldest first."""
        near = self._rows[self._after(item - self._longest) * _ROW.size : self._after(item) * _ROW.size]
        names = list(self._members)
        return sorted(
            Trace(seq, Kind(kind), attempt, names[member])
            for _, stop, seq, kind, attempt, member in _ROW.iter_unpack(near)
            if item < stop
        )

    def within(self, items: Ranges) -> "History":
        return self._with(
            (*span, *rest)
            for start, stop, *rest in self._all()
            for span in (items & Ranges((start, stop))).spans()
        )

    def between(self, first_seq: int, last_seq: int) -> "History":
        return self._with(row for row in self._all() if first_seq <= row[2] <= last_seq)

    def _all(self) -> Iterator[tuple[int, ...]]:
        return _ROW.iter_unpack(self._rows)

    def _with(self, rows: Iterable[tuple[int, ...]]) -> "History":
        packed = b"".join(_ROW.pack(*row) for row in sorted(rows))
        return History((packed, self._longest, list(self._members)))

    def _after(self, position: int) -> int:
        rows = range(len(self._rows) // _ROW.size)
        return bisect_right(rows, position, key=lambda row: _ROW.unpack_from(self._rows, row * _ROW.size)[0])
