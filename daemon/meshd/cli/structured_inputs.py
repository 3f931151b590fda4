"""Reads inputs that have fields: the rows of a CSV file, and JSON values."""

import csv
import io
import json
import re
from collections.abc import Iterator
from typing import Any

from meshd.cli.files import read_text
from meshd_protocol import limits
from meshd_protocol.errors import invalid

_SPACE = re.compile(r"[ \t\r\n]*")


def read_json_values(path: str) -> list[Any]:
    """The entries of one array, or else each value in turn, as in JSON lines."""
    text, values, decoder = read_text(path), [], json.JSONDecoder()
    at = 0
    try:
        while (space := _SPACE.match(text, at)) and space.end() < len(text):
            value, at = decoder.raw_decode(text, space.end())
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise invalid(f"{path}: not valid JSON: {error}") from None
    return values[0] if len(values) == 1 and isinstance(values[0], list) else values


def read_csv_rows(path: str) -> list[dict[str, str]]:
    """One object for each row, with the first row's names as its fields. Every value stays text."""
    text = read_text(path)
    header = next(iter(text.lstrip().splitlines()), "")
    csv.field_size_limit(limits.INPUT_BYTES)
    delimiter = max(",;\t", key=re.sub(r'"[^"]*"', "", header).count)
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    try:
        return list(_objects(row for row in reader if any(cell.strip() for cell in row)))
    except (csv.Error, ValueError) as error:
        raise invalid(f"{path}: line {reader.line_num}: {error}") from None


def _objects(rows: Iterator[list[str]]) -> Iterator[dict[str, str]]:
    names = [name.strip() for name in next(rows, [])]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"two columns are named {repeated[0]!r}")
    for row in rows:
        if len(row) != len(names):
            raise ValueError(f"it has {len(row)} fields, and the first row names {len(names)}")
        if unnamed := [cell for name, cell in zip(names, row, strict=True) if cell and not name]:
            raise ValueError(f"{unnamed[0][:40]!r} is in a column that the first row does not name")
        yield {name: cell for name, cell in zip(names, row, strict=True) if name}
