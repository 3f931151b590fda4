"""Prints items and usage, as tables and as CSV."""

import csv
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING

from meshd.cli.render.progress import format_duration
from meshd.cli.terminal import print_table

if TYPE_CHECKING:
    from meshd_protocol.history import ItemRow, UsageRow

# Columns line up within this many rows, so that a table of any length starts at once.
_TABLE_ROWS = 5000
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?")
# A spreadsheet that expects semicolons or tabs starts a cell at each of them, also inside quotes.
_FORMULA = re.compile(r"""(^|[;\t\r\n])(?=[\s"]*[=+@\uff1d\uff0b\uff0d\uff20-])""")


def print_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    writer = csv.writer(sys.stdout)
    writer.writerow(columns)
    writer.writerows([_cell(row[name]) for name in columns] for row in rows)


def _cell(value: object) -> object:
    """An apostrophe keeps a spreadsheet from taking text for a formula."""
    if isinstance(value, float):
        return f"{value:.9f}".rstrip("0").rstrip(".")
    if not isinstance(value, str) or _NUMBER.fullmatch(value):
        return value
    text = _FORMULA.sub(r"\1'", value)
    return f"'{text}" if text[:1] in ("\t", "\r") else text


def print_items(items: Iterator["ItemRow"]) -> None:
    from meshd.cli.render.members import size

    rows: list[tuple[object, ...]] = [
        ("INDEX", "STATE", "MEMBER", "RUNS", "TIME", "CPU", "MEMORY", "INPUT", "ERROR")
    ]
    while True:
        for item in islice(items, _TABLE_ROWS):
            times = (None if each is None else _time(each) for each in (item.seconds, item.cpu_seconds))
            rows.append(
                (
                    item.index,
                    item.state,
                    item.member,
                    item.runs,
                    *times,
                    size(item.peak_memory),
                    item.input,
                    item.error,
                )
            )
        if not rows:
            return
        print_table(rows)
        rows = []


def _time(seconds: float) -> str:
    if 0 < seconds < 0.001:
        return "<1ms"
    return f"{seconds:.1f}s" if 1 <= seconds < 60 else format_duration(seconds)


def print_usage(rows: Sequence["UsageRow"], by: str) -> None:
    from meshd.cli.render.members import percent, size

    table: list[tuple[object, ...]] = [
        (by.upper(), "RUNS", "CPU TIME", "BUSY", "GPU TIME", "EVICTIONS", "TAKEN BACK")
    ]
    for row in rows if by == "day" else sorted(rows, key=lambda row: (-row.gpu_seconds, -row.cpu_seconds)):
        busy = (
            percent(row.used_cpu_seconds / row.cpu_seconds)
            if row.used_cpu_seconds and row.cpu_seconds
            else None
        )
        taken = (("CPU", row.evicted_cpu_seconds), ("GPU", row.evicted_gpu_seconds))
        back = ", ".join(f"{_hours(seconds)} {kind}" for kind, seconds in taken if seconds) or None
        times = _hours(row.cpu_seconds), busy, _hours(row.gpu_seconds)
        stored = [size(row.stored_bytes)] if by == "user" else []
        table.append((getattr(row, by), f"{row.runs:,}", *times, row.evictions, back, *stored))
    table[0] += ("STORED",) if by == "user" else ()
    print_table(table)


def _hours(seconds: float) -> str:
    return f"{seconds / 3600:,.1f}h" if seconds >= 3600 else format_duration(seconds)
