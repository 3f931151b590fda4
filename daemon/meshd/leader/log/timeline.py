"""When and where a job's items ran, in bounded space. In a long job, many runs share a row."""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple, get_args

from pydantic_core import CoreSchema

from meshd.leader.log.indexes import stored_as
from meshd_protocol.history import SpanEnding

_ROW = struct.Struct("<BBddqq")
_ENDINGS: tuple[SpanEnding, ...] = get_args(SpanEnding)
# With this many members, one row for each of them and each ending is fewer than the rows that are kept.
_MAX_MEMBERS, _MAX_ROWS, _KEPT_ROWS = 40, 400, 250


class _Row(NamedTuple):
    member: int
    ending: int
    start: float
    end: float
    runs: int
    position: int


class RunTimeline:
    __slots__ = ("_members", "_rows")

    def __init__(self, stored: tuple[bytes, list[str]] = (b"", [])) -> None:
        self._rows, self._members = bytearray(stored[0]), list(stored[1])

    @classmethod
    def __get_pydantic_core_schema__(cls, _source: Any, handler: Any) -> CoreSchema:
        return stored_as(handler.generate_schema(tuple[bytes, list[str]]), cls, cls._stored)

    def _stored(self) -> tuple[bytes, list[str]]:
        return bytes(self._rows), self._members

    def copy(self) -> "RunTimeline":
        return RunTimeline(self._stored())

    def add(
        self, member: str, ending: SpanEnding, end: float, seconds: float, runs: int, position: int
    ) -> None:
        if member not in self._members and len(self._members) < _MAX_MEMBERS:
            self._members.append(member)
        number = self._members.index(member) if member in self._members else _MAX_MEMBERS
        self._rows += _ROW.pack(number, _ENDINGS.index(ending), end - seconds, end, runs, position)
        if len(self._rows) > _MAX_ROWS * _ROW.size:
            self._thin_out()

    def __iter__(self) -> Iterator[tuple[str | None, SpanEnding, float, float, int, int]]:
        """The member, ending, start, end, number of runs and first item of each row."""
        names = [*self._members, *[None] * (_MAX_MEMBERS + 1)]
        for member, ending, start, end, runs, position in _ROW.iter_unpack(self._rows):
            yield names[member], _ENDINGS[ending], start, end, runs, position

    def _thin_out(self) -> None:
        """Joins like rows across the shortest gaps. Successes go first, so that the rest stay in sight."""
        rows = sorted(map(_Row._make, _ROW.iter_unpack(self._rows)))
        gaps, reach = [], 0.0
        for at, row in enumerate(rows):
            if at and row[:2] == rows[at - 1][:2]:
                gap = row.start - reach
                gaps.append((row.ending != 0 and gap > 0, gap, at))
                reach = max(reach, row.end)
            else:
                reach = row.end
        joined = {at for *_, at in sorted(gaps)[: len(rows) - _KEPT_ROWS]}
        kept: list[_Row] = []
        for at, row in enumerate(rows):
            if at in joined:
                kept[-1] = kept[-1]._replace(end=max(kept[-1].end, row.end), runs=kept[-1].runs + row.runs)
            else:
                kept.append(row)
        self._rows = bytearray().join(_ROW.pack(*row) for row in kept)
