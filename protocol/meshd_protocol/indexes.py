"""The indexes that users see, such as `1-10,20-40:2`, and their positions in a job."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain

from meshd_protocol import limits
from meshd_protocol.ranges import Ranges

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
