"""Allowed hours, such as `Mon-Fri 18:00-08:00`, as spans of minutes since Monday's midnight."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

DAY = 24 * 60
_WEEK = 7 * DAY
_DAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_NAME = f"(?:{'|'.join(_DAYS)})"
_RUN = f"{_NAME}(?:-{_NAME})?"
_TIME = "(?:[01]?[0-9]|2[0-3]):[0-5][0-9]"
_ENTRY = re.compile(rf"({_RUN}(?:, ?{_RUN})*)? ?(?:({_TIME})-({_TIME}|24:00))?")


@dataclass(frozen=True)
class Span:
    start: int
    minutes: int

    def holds(self, minute: int) -> bool:
        return (minute - self.start) % _WEEK < self.minutes


def parse_hours(entries: Iterable[str]) -> list[Span]:
    return [span for entry in entries for span in _spans(entry)]


def _spans(entry: str) -> list[Span]:
    match = _ENTRY.fullmatch(" ".join(entry.lower().split()))
    if not match or not match[0]:
        raise ValueError(f"{entry[:40]!r} is not like 'Mon-Fri 18:00-08:00', 'Sat,Sun' or '22:00-06:00'")
    start, end = _minute(match[2] or "0:00"), _minute(match[3] or "0:00")
    # An end that is not after the start is on the next day.
    return [Span(day * DAY + start, (end - start) % DAY or DAY) for day in _days(match[1] or "mon-sun")]


def _days(text: str) -> Iterable[int]:
    for run in text.split(","):
        names = run.strip().split("-")
        first, last = _DAYS.index(names[0]), _DAYS.index(names[-1])
        yield from range(first, first + (last - first) % 7 + 1)


def _minute(text: str) -> int:
    hour, minute = text.split(":")
    return int(hour) * 60 + int(minute)
