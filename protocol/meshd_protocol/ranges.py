"""Sets of items, kept as sorted half-open spans so that size costs nothing.

Items are named by position, 0 to total - 1. `Indexes` turns a position into the user's index.
"""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, starmap
from operator import attrgetter, lt
from typing import Any

from pydantic_core import CoreSchema, core_schema

from meshd_protocol import limits

_INTEGER = frozenset([int])


class Ranges:
    """An immutable set of non-negative integers. On the wire: start, stop, start, stop, ...

    Each operator loops over the spans of its smaller operand only, and copies the rest.
    """

    __slots__ = ("_size", "bounds")

    def __init__(self, bounds: tuple[int, ...] = ()) -> None:
        self.bounds = bounds
        self._size: int | None = None

    @classmethod
    def span(cls, start: int, stop: int) -> Ranges:
        return cls((start, stop) if start < stop else ())

    @classmethod
    def of(cls, numbers: Iterable[int]) -> Ranges:
        bounds: list[int] = []
        for number in sorted(set(numbers)):
            if bounds and bounds[-1] == number:
                bounds[-1] += 1
            else:
                bounds += (number, number + 1)
        return cls(tuple(bounds))

    @classmethod
    def union(cls, sets: Iterable[Ranges]) -> Ranges:
        bounds: list[int] = []
        for start, stop in sorted(chain.from_iterable(each.spans() for each in sets)):
            if bounds and start <= bounds[-1]:
                bounds[-1] = max(bounds[-1], stop)
            else:
                bounds += (start, stop)
        return cls(tuple(bounds))

    @classmethod
    def checked(cls, bounds: object) -> Ranges:
        if isinstance(bounds, Ranges):
            return bounds
        if (
            not isinstance(bounds, list | tuple)
            or len(bounds) % 2
            or not _INTEGER.issuperset(map(type, bounds))
            or not all(map(lt, (-1, *bounds), (*bounds, 2**63)))
        ):
            raise ValueError("ranges are an even number of rising, non-negative integers")
        return cls(tuple(bounds))

    @classmethod
    def __get_pydantic_core_schema__(cls, _source: Any, _handler: Any) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(
            cls.checked, serialization=core_schema.plain_serializer_function_ser_schema(attrgetter("bounds"))
        )

    def spans(self) -> Iterator[tuple[int, int]]:
        bounds = iter(self.bounds)
        return zip(bounds, bounds, strict=True)

    @property
    def span_count(self) -> int:
        return len(self.bounds) // 2

    @property
    def first(self) -> int:
        return self.bounds[0]

    def slice(self, start: int, stop: int) -> Ranges:
        """Return the numbers from the start-th up to the stop-th, counting from 0."""
        bounds: list[int] = []
        passed = 0
        for low, high in self.spans():
            if passed >= stop:
                break
            begin, end = max(low, low + start - passed), min(high, low + stop - passed)
            if begin < end:
                bounds += (begin, end)
            passed += high - low
        return Ranges(tuple(bounds))

    def first_spans(self, count: int) -> Ranges:
        return Ranges(self.bounds[: 2 * count])

    def offsets_in(self, whole: Ranges) -> Iterator[tuple[int, int]]:
        """Yield the spans that this subset takes in a list with one entry for each number of `whole`."""
        passed = 0
        for low, high in whole.spans():
            for start, stop in (self & Ranges((low, high))).spans():
                yield passed + start - low, passed + stop - low
            passed += high - low

    def __or__(self, other: Ranges) -> Ranges:
        small, large = (self, other) if len(self.bounds) < len(other.bounds) else (other, self)
        if not small.bounds:
            return large
        bounds = list(large.bounds)
        for start, stop in small.spans():
            left, right = bisect_left(bounds, start), bisect_right(bounds, stop)
            # An even position lies outside the set: a bound is needed only where that changes.
            edges = ((start, left), (stop, right))
            bounds[left:right] = [bound for bound, at in edges if at % 2 == 0]
        return Ranges(tuple(bounds))

    def __sub__(self, other: Ranges) -> Ranges:
        if not self.bounds or not other.bounds:
            return self
        # Only the part of `other` that can matter is complemented.
        first, last = self.bounds[0], self.bounds[-1]
        left, right = bisect_right(other.bounds, first), bisect_left(other.bounds, last)
        if left == right:
            return NOTHING if left % 2 else self
        gaps = (first,) * (1 - left % 2) + other.bounds[left:right] + (last,) * (1 - right % 2)
        return self & Ranges(gaps)

    def __and__(self, other: Ranges) -> Ranges:
        small, large = (self, other) if len(self.bounds) < len(other.bounds) else (other, self)
        if not small.bounds or small.bounds == large.bounds:
            return small
        left = bisect_right(large.bounds, small.bounds[0])
        if left == bisect_left(large.bounds, small.bounds[-1]):
            return small if left % 2 else NOTHING
        bounds: list[int] = []
        for start, stop in small.spans():
            left, right = bisect_right(large.bounds, start), bisect_left(large.bounds, stop)
            bounds += (start,) * (left % 2) + large.bounds[left:right] + (stop,) * (right % 2)
        return Ranges(tuple(bounds))

    def __contains__(self, number: int) -> bool:
        return bisect_right(self.bounds, number) % 2 == 1

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(starmap(range, self.spans()))

    def __len__(self) -> int:
        if self._size is None:
            self._size = sum(self.bounds[1::2]) - sum(self.bounds[::2])
        return self._size

    def __bool__(self) -> bool:
        return bool(self.bounds)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ranges) and self.bounds == other.bounds

    def __hash__(self) -> int:
        return hash(self.bounds)

    def __repr__(self) -> str:
        return f"Ranges({self.bounds})"


NOTHING = Ranges()


_PART = re.compile(r"\s*([0-9]{1,15})\s*(?:-\s*([0-9]{1,15})\s*(?::\s*([0-9]{1,15})\s*)?)?")
_MAX_INTERLEAVED = 20_000


class Indexes:
    """The indexes that users see, such as `1-10,20-40:2`, in rising order. The n-th is at position n."""

    def __init__(self, runs: Iterable[range]) -> None:
        self._runs = list(runs)
        self._starts = [0, *accumulate(map(len, self._runs))]

    @classmethod
    def parse(cls, text: str) -> Indexes:
        """Parse Slurm's array syntax. An index that is named twice is one item."""
        parts = text.split(",")
        if len(parts) > limits.ARRAY_RANGES:
            raise ValueError(f"{len(parts):,} ranges are over the limit of {limits.ARRAY_RANGES:,}")
        return cls(_disjoint(sorted(map(_parse_part, parts), key=lambda run: run.start)))

    @classmethod
    def of_job(cls, array: str | None) -> Indexes:
        """Return the indexes of a job's `array`. With none, an item's index is its position."""
        return cls([range(limits.ITEMS)]) if array is None else cls.parse(array)

    @property
    def total(self) -> int:
        return self._starts[-1]

    def runs(self, items: Ranges) -> Iterator[range]:
        for start, stop in items.spans():
            while start < min(stop, self.total):
                at = bisect_right(self._starts, start) - 1
                run = self._runs[at][start - self._starts[at] : stop - self._starts[at]]
                yield run
                start += len(run)

    def of(self, items: Ranges) -> Iterator[int]:
        return chain.from_iterable(self.runs(items))


def _parse_part(part: str) -> range:
    match = _PART.fullmatch(part)
    if not match:
        raise ValueError(f"{part[:40]!r} is not a range; write them like 1-10,20-40:2")
    first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
    if last < first:
        raise ValueError(f"the range {part.strip()} ends before it starts")
    if step == 0:
        raise ValueError(f"the range {part.strip()} has a step of 0")
    return range(first, last + 1, step if first + step <= last else 1 + last - first)


def _disjoint(runs: list[range]) -> Iterator[range]:
    groups: list[list[range]] = []
    reach = -1
    for run in runs:
        if run.start > reach:
            groups.append([])
        groups[-1].append(run)
        reach = max(reach, run[-1])
    budget = _MAX_INTERLEAVED
    for group in groups:
        if len(group) == 1:
            yield group[0]
        elif all(run.step == 1 or len(run) == 1 for run in group):
            yield range(group[0].start, max(run[-1] for run in group) + 1)
        else:
            budget -= sum(map(len, group))
            if budget < 0:
                raise ValueError(f"stepped ranges that overlap may name at most {_MAX_INTERLEAVED:,} indexes")
            yield from (range(*span) for span in Ranges.of(chain(*group)).spans())
