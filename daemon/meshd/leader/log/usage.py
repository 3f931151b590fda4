"""What the fleet's slots have been used for, by day. It is apart from the jobs, and so outlives them.

Each day has three tables: by user, by member, and its total. A large table is added to its month's once it is
a week old, so that a fleet of any size keeps a year in a few megabytes. Unchanged tables stay packed.
"""

import datetime
from collections.abc import Iterator
from typing import NamedTuple

from meshd_protocol import codec
from meshd_protocol.history import DAY_SECONDS, UsageKey

KEPT_DAYS = 400
_RECENT_DAYS, _MAX_DAILY_ROWS, _MAX_ROWS = 7, 64, 4000
OTHERS = "(others)"
_EPOCH = datetime.date(1970, 1, 1)
Rows = dict[str, list[int]]


class MeteredRun(NamedTuple):
    """One or more runs in a slot. `runs` is 0 for a run that goes on, or has been counted already."""

    user: str
    member: str
    ended_at: float
    seconds: float
    millicpus: int
    device_millis: int
    runs: int = 0
    cpu_seconds: float = 0
    taken_back: bool = False


class Amounts(NamedTuple):
    """A row. Times are in milliseconds, which pack smaller than floats."""

    runs: int
    evictions: int
    cpu: int
    gpu: int
    used_cpu: int
    evicted_cpu: int
    evicted_gpu: int


class _Period(NamedTuple):
    first_day: int
    last_day: int
    by: str


def date_of(day: int) -> datetime.date:
    return _EPOCH + datetime.timedelta(day)


class UsageBook:
    def __init__(self, stored: list[tuple[int, int, str, bytes]] | None = None) -> None:
        self._packed = {_Period(first, last, by): data for first, last, by, data in stored or ()}
        self._open: dict[_Period, Rows] = {}

    def stored(self) -> list[tuple[int, int, str, bytes]]:
        self._packed |= {period: codec.pack(rows) for period, rows in self._open.items()}
        self._open = {}
        return [(*period, data) for period, data in sorted(self._packed.items())]

    def add(self, run: MeteredRun) -> None:
        """Shares the run out among the days that it spans."""
        seconds = min(run.seconds, KEPT_DAYS * DAY_SECONDS, run.ended_at)
        last_day = int(run.ended_at // DAY_SECONDS)
        for day in range(int((run.ended_at - seconds) // DAY_SECONDS), last_day + 1):
            after = max(0, run.ended_at - (day + 1) * DAY_SECONDS)
            part = min(seconds, run.ended_at - day * DAY_SECONDS) - after
            cpu, gpu = round(part * run.millicpus), round(part * run.device_millis)
            count = run.runs if day == last_day else 0
            used = round(1000 * run.cpu_seconds * (part / seconds if seconds else 1))
            evicted = (count, cpu, gpu) if run.taken_back else (0, 0, 0)
            amounts = Amounts(count, evicted[0], cpu, gpu, used, *evicted[1:])
            if (total := _Period(day, day, "day")) not in self._open and total not in self._packed:
                self._age(day)
            for by, name in (("day", ""), ("user", run.user), ("member", run.member)):
                _add(self._rows(_Period(day, day, by)), name, amounts)

    def totals(self, by: UsageKey, since_day: int) -> Iterator[tuple[int, str, Amounts]]:
        """Each row of each period that reaches `since_day`, with the period's first day."""
        for period in sorted({*self._packed, *self._open}):
            if period.by == by and period.last_day >= since_day:
                rows = self._open.get(period) or codec.unpack(self._packed[period])
                yield from ((period.first_day, name, Amounts(*row)) for name, row in rows.items())

    def _rows(self, period: _Period) -> Rows:
        if (rows := self._open.get(period)) is None:
            rows = self._open[period] = (
                codec.unpack(self._packed.pop(period)) if period in self._packed else {}
            )
        return rows

    def _age(self, today: int) -> None:
        """Goes by the number of days that it has, so that one member's wrong clock cannot empty it."""
        periods = sorted({*self._packed, *self._open})
        days = [each.first_day for each in periods if each.by == "day"]
        oldest = days[-KEPT_DAYS] if len(days) >= KEPT_DAYS else 0
        recent = min(today - _RECENT_DAYS, days[-_RECENT_DAYS] if len(days) >= _RECENT_DAYS else 0)
        for period in periods:
            if period.last_day < oldest:
                self._rows(period)
                del self._open[period]
            elif period.first_day == period.last_day < recent and len(self._rows(period)) > _MAX_DAILY_ROWS:
                month = self._rows(_month_of(period))
                for name, row in self._open.pop(period).items():
                    _add(month, name, Amounts(*row))


def _month_of(period: _Period) -> _Period:
    first = date_of(period.first_day).replace(day=1)
    following = (first + datetime.timedelta(31)).replace(day=1)
    return _Period((first - _EPOCH).days, (following - _EPOCH).days - 1, period.by)


def _add(rows: Rows, name: str, amounts: Amounts) -> None:
    # Where the bus has no logins, a submitter can make up any number of users.
    name = name if name in rows or len(rows) < _MAX_ROWS else OTHERS
    rows[name] = [a + b for a, b in zip(rows[name], amounts, strict=True)] if name in rows else list(amounts)
