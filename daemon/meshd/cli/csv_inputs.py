"""Reads the rows of a CSV file, as spreadsheets and people save it. Where it is in doubt, it stops."""

import csv
import io
import os
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from meshd.cli.files import BYTE_ORDER_MARK, open_text, too_long
from meshd_protocol import limits
from meshd_protocol.errors import invalid

_DELIMITERS = {"\t": "tabs", ",": "commas", ";": "semicolons"}
_LINES_LOOKED_AT = 20
_QUOTED = re.compile(r'"[^"]*("|$)')
# Excel's way to state the delimiter.
_STATED = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_NOT_UTF8 = re.compile("[\udc80-\udcff]")


def read_csv_rows(path: str) -> Iterator[dict[str, str]]:
    """An object for each row, with the first row's names as its fields. Every value stays text."""
    return _Table(path, open_text(path, newline="")).objects()


class _Table:
    def __init__(self, path: str, file: io.TextIOWrapper) -> None:
        self._path = path
        self._file = file
        # Where the row being read begins.
        self._line = 1

    def objects(self) -> Iterator[dict[str, str]]:
        csv.field_size_limit(limits.INPUT_BYTES)
        try:
            with self._file:
                yield from _objects(self._rows())
        except csv.Error as error:
            why = "a quote is not closed" if "end of data" in str(error) else error
            raise invalid(f"{self._path}: line {self._line}: {why}") from None
        except ValueError as error:
            raise invalid(f"{self._path}: line {self._line}: {error}") from None

    def _rows(self) -> Iterator[list[str]]:
        lines = self._lines()
        start, header = _next_filled(lines, 0)
        stated = _STATED.fullmatch(header)
        if stated:
            start, header = _next_filled(lines, start)
        self._line = start
        head = [header, *islice(lines, _LINES_LOOKED_AT)]
        outline = re.split("\r\n?|\n", _QUOTED.sub("x", "".join(head)))
        delimiter = stated[1] if stated else _delimiter(outline[0], _next_filled(iter(outline[1:]), 0)[1])
        # Someone who types `a, b` does not mean the space. A program that writes one does.
        spaced = delimiter + " " in outline[0]
        reader = csv.reader(chain(head, lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
        for row in reader:
            if (text := "".join(row)).strip():
                if not text.isascii():
                    _check_text(row)
                yield row
            self._line = start + reader.line_num

    def _lines(self) -> Iterator[str]:
        number = 0
        while line := self._file.readline(limits.INPUT_BYTES + 1):
            number += 1
            if "\0" in line:
                raise invalid(f"{self._path}: line {number} holds a NUL; save the file as CSV in UTF-8")
            if len(line) > limits.INPUT_BYTES:
                raise too_long(self._path, number)
            yield line.removeprefix(BYTE_ORDER_MARK)


def _next_filled(lines: Iterator[str], passed: int) -> tuple[int, str]:
    filled = (each for each in enumerate(lines, passed + 1) if each[1].strip(' \r\n"' + "".join(_DELIMITERS)))
    return next(filled, (passed, ""))


def _delimiter(header: str, below: str) -> str:
    """Of the first two rows, without what they have in quotes."""
    found = [each for each in _DELIMITERS if each in header]
    if not found and (other := next((each for each in _DELIMITERS if each in below), None)):
        raise ValueError(
            f"it names one column, and the next line has {_DELIMITERS[other]}; remove a title above the "
            "column names, or put the cell in double quotes"
        )
    fitting = found if len(found) < 2 else [each for each in found if header.count(each) == below.count(each)]
    if len(found) > 1 and len(fitting) != 1 and fitting[:1] != ["\t"]:
        raise ValueError(
            f"it has {' and '.join(_DELIMITERS[each] for each in found)}, and either could divide the "
            f"columns; say which with a first line such as sep={found[-1]}"
        )
    return fitting[0] if fitting else ","


def _check_text(row: list[str]) -> None:
    """The name of a file that is here has to keep its bytes. Other text would arrive garbled."""
    for cell in row:
        if _NOT_UTF8.search(cell) and not os.path.lexists(cell):
            shown = os.fsencode(cell[:40]).decode(errors="replace")
            raise ValueError(f"{shown!r} is not UTF-8 and names no file; save the file as CSV in UTF-8")


def _objects(rows: Iterator[list[str]]) -> Iterator[dict[str, str]]:
    header = next(rows, [])
    names = [name.strip() for name in header]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise ValueError(f"two columns are named {repeated[0][:40]!r}")
    while names and not names[-1]:
        names.pop()
    for row in rows:
        if len(row) < len(names):
            raise ValueError(f"it has {len(row)} fields, and the first row names {len(names)}")
        if row == header and len(names) > 1:
            raise ValueError("it repeats the names of the columns; remove it")
        fields = dict(zip(names, row, strict=False))
        if len(row) > len(names) or "" in fields:
            unnamed = (cell for at, cell in enumerate(row) if at >= len(names) or not names[at])
            if stray := next((cell for cell in unnamed if cell.strip()), None):
                raise ValueError(
                    f"{stray[:40]!r} is in a column that the first row does not name; remove a title above "
                    "the column names, or put a cell that holds the delimiter in double quotes"
                )
            fields.pop("", None)
        yield fields
