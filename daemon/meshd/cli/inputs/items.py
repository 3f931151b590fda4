"""Streams a job's items from a file of lines, CSV rows or JSON values. The file is opened at once."""

import csv
import io
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from meshd.cli.inputs.files import open_binary, open_text
from meshd_protocol import limits
from meshd_protocol.errors import MeshdError, invalid, over_limit

_BYTE_ORDER_MARK = "\ufeff"
_BLOCK = 1 << 16
_DELIMITERS = {"\t": "tabs", ",": "commas", ";": "semicolons"}
_SNIFFED_LINES = 20
_QUOTED = re.compile(r'"[^"]*("|$)')
# Excel's way to state the delimiter.
_STATED = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
# As JSON, the largest input can be several times its packed size.
_WINDOW = 4 * limits.INPUT_BYTES
_SPACE = re.compile("[ \t\r\n\ufeff]*")
_decode = json.JSONDecoder().raw_decode


def read_lines(path: str, *, null: bool) -> Iterator[str]:
    """The lines that are not blank. Bytes that are not UTF-8 reach the command unchanged."""
    if null:
        file = io.TextIOWrapper(open_binary(path), "utf-8", "surrogateescape", newline="")
        return filter(None, _split(path, file, "\0"))
    return _lines(path, open_text(path))


def _lines(path: str, file: io.TextIOWrapper) -> Iterator[str]:
    for line in _split(path, file, None):
        # Files that were joined with `cat` keep the mark that each began with.
        if (line := line.removeprefix(_BYTE_ORDER_MARK)).strip(" \t\r"):
            yield line.removesuffix("\r")


def _split(path: str, file: io.TextIOWrapper, end: str | None) -> Iterator[str]:
    number, rest = 1, ""
    try:
        with file:
            while block := file.read(_BLOCK):
                # A lone CR ends lines only in a file that has no LF. Elsewhere it is part of a name.
                end = end or ("\r" if "\r" in block[:-1] and "\n" not in block else "\n")
                *lines, rest = (rest + block).split(end)
                if end != "\0" and "\0" in block:
                    number += next(at for at, line in enumerate([*lines, rest]) if "\0" in line)
                    raise invalid(f"{path}: line {number} holds a NUL; for `find -print0`, add -0")
                if len(lines) == _BLOCK and end == "\0":
                    raise invalid(f"{path}: it holds nothing but NULs; give a list of names")
                yield from lines
                number += len(lines)
                if len(rest) > limits.INPUT_BYTES:
                    raise _too_long(path, number)
    except UnicodeError as error:
        raise invalid(f"{path}: {error}") from None
    yield rest


def _too_long(path: str, line: int) -> MeshdError:
    limit = f"{limits.INPUT_BYTES // limits.KIB} KiB"
    return over_limit(f"{path}: line {line} is over the limit of {limit} an input")


def read_csv_rows(path: str) -> Iterator[dict[str, str]]:
    """An object for each row, with the first row's names as its fields. Every value stays text."""
    return _CsvReader(path, open_text(path, newline="")).objects()


class _CsvReader:
    """Reads CSV as spreadsheets and people save it. Where it is in doubt, it raises."""

    def __init__(self, path: str, file: io.TextIOWrapper) -> None:
        self._path = path
        self._file = file
        # Where the row being read begins.
        self._line = 1

    def objects(self) -> Iterator[dict[str, str]]:
        csv.field_size_limit(limits.INPUT_BYTES)
        try:
            with self._file:
                yield from _rows_as_objects(self._rows())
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
        head = [header, *islice(lines, _SNIFFED_LINES)]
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
                raise _too_long(self._path, number)
            yield line.removeprefix(_BYTE_ORDER_MARK)


def _next_filled(lines: Iterator[str], passed: int) -> tuple[int, str]:
    """The number and text of the next line that is not empty. `passed` lines have been read."""
    filled = (each for each in enumerate(lines, passed + 1) if each[1].strip(' \r\n"' + "".join(_DELIMITERS)))
    return next(filled, (passed, ""))


def _delimiter(header: str, below: str) -> str:
    """Guesses the delimiter from the first two rows, whose quoted text has been taken out."""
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
    """Refuses a cell that is not UTF-8, which would arrive garbled, unless it names a file that is here."""
    for cell in row:
        if _NOT_UTF8.search(cell) and not os.path.lexists(cell):
            shown = os.fsencode(cell[:40]).decode(errors="replace")
            raise ValueError(f"{shown!r} is not UTF-8 and names no file; save the file as CSV in UTF-8")


def _rows_as_objects(rows: Iterator[list[str]]) -> Iterator[dict[str, str]]:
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


def read_json_values(path: str) -> Iterator[Any]:
    """The entries of one array, or else the value of each line."""
    return _json_values(_JsonReader(path, open_text(path, newline=None)))


class _JsonReader:
    """Reads JSON values one by one, through a window of fixed size."""

    def __init__(self, path: str, file: io.TextIOWrapper) -> None:
        self.path = path
        self.file = file
        self._text = ""
        self._at = 0
        self._lines_passed = 0
        self._ended = False
        self._new_line = True

    def peek(self) -> str:
        """The next character after any white space, or "" at the end of the file."""
        while True:
            if not self._ended and len(self._text) - self._at < _WINDOW:
                self._slide()
            if (space := _SPACE.match(self._text, self._at)) is None or space.end() == self._at:
                return self._text[self._at : self._at + 1]
            self._at, self._new_line = space.end(), self._new_line or "\n" in space[0]

    def skip(self, mark: str) -> bool:
        if found := self.peek() == mark:
            self._at += 1
        return found

    def value(self, *, on_its_line: bool = False) -> Any:
        self.peek()
        if on_its_line and not self._new_line:
            raise self.error_at("more follows a value; give one array, or one value a line")
        try:
            value, self._at = _decode(self._text, self._at)
        except json.JSONDecodeError as error:
            cut_short = error.pos > len(self._text) - 10 or error.msg.startswith("Unterminated")
            if cut_short and not self._ended:
                raise _too_long(self.path, self._line(self._at)) from None
            raise self.error_at(error.msg.removesuffix(" at").removesuffix(" starting"), error.pos) from None
        except (ValueError, RecursionError) as error:
            raise self.error_at(str(error)) from None
        self._new_line = False
        return value

    def holds_one_array(self) -> bool:
        """Whether the file is one array, and not an array a line. One too long for an input must be."""
        if self.peek() != "[":
            return False
        try:
            end = _decode(self._text, self._at)[1]
        except (ValueError, RecursionError):
            return True
        return not self._text[end:].strip()

    def error_at(self, why: str, at: int | None = None) -> MeshdError:
        line = self._line(self._at if at is None else at)
        return invalid(f"{self.path}: line {line}: not valid JSON: {why}")

    def _line(self, at: int) -> int:
        return self._lines_passed + self._text.count("\n", 0, at) + 1

    def _slide(self) -> None:
        try:
            more = self.file.read(_WINDOW)
        except UnicodeError as error:
            raise invalid(f"{self.path}: {error}") from None
        self._lines_passed = self._line(self._at) - 1
        self._text, self._at, self._ended = self._text[self._at :] + more, 0, len(more) < _WINDOW
        if not more.isascii() and (bad := _NOT_UTF8.search(self._text)):
            raise self.error_at("it is not UTF-8; save the file as UTF-8", bad.start())


def _json_values(reader: _JsonReader) -> Iterator[Any]:
    with reader.file:
        if reader.holds_one_array():
            yield from _array_entries(reader)
            if reader.peek():
                raise reader.error_at("more follows the array")
        while reader.peek():
            yield reader.value(on_its_line=True)


def _array_entries(reader: _JsonReader) -> Iterator[Any]:
    reader.skip("[")
    if reader.skip("]"):
        return
    yield reader.value()
    while reader.skip(","):
        yield reader.value()
    if not reader.skip("]"):
        raise reader.error_at("Expecting ',' or ']'")
