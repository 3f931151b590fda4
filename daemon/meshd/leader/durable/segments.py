"""The index from a job's items to the batches that hold their records."""

import struct
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

from pydantic_core import CoreSchema, core_schema

from meshd_protocol.ranges import Ranges

_ROW = struct.Struct("<qqq")


class Segments:
    """Rows of start, stop and results sequence, sorted by start. Packed, since a job can have millions."""

    def __init__(self, rows: bytes = b"") -> None:
        self._rows = bytearray(rows)

    @classmethod
    def __get_pydantic_core_schema__(cls, _source: Any, _handler: Any) -> CoreSchema:
        return core_schema.no_info_after_validator_function(
            cls,
            core_schema.bytes_schema(),
            serialization=core_schema.plain_serializer_function_ser_schema(lambda value: bytes(value._rows)),
        )

    def __len__(self) -> int:
        return len(self._rows) // _ROW.size

    def add(self, items: Ranges, seq: int) -> None:
        for start, stop in items.spans():
            at = self._after(start) * _ROW.size
            self._rows[at:at] = _ROW.pack(start, stop, seq)

    def find(self, items: Ranges) -> Iterator[tuple[int, int, int]]:
        """The rows that cover `items`, cut to fit, in item order."""
        for start, stop in items.spans():
            for row in range(max(0, self._after(start) - 1), self._after(stop - 1)):
                low, high, seq = self._row(row)
                if high > start:
                    yield max(low, start), min(high, stop), seq

    def within(self, items: Ranges) -> "Segments":
        return Segments(b"".join(_ROW.pack(*row) for row in self.find(items)))

    def drop_after(self, seq: int) -> Ranges:
        """Forgets the rows that point past `seq`, and returns their items."""
        rows = list(_ROW.iter_unpack(self._rows))
        self._rows = bytearray().join(_ROW.pack(*row) for row in rows if row[2] <= seq)
        return Ranges.union(Ranges.span(start, stop) for start, stop, at in rows if at > seq)

    def _row(self, row: int) -> tuple[int, ...]:
        return _ROW.unpack_from(self._rows, row * _ROW.size)

    def _after(self, position: int) -> int:
        return bisect_right(range(len(self)), position, key=lambda row: self._row(row)[0])
