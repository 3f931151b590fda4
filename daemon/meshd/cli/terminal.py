"""Prints messages and tables. Names and errors come from other users, so control sequences are escaped."""

import sys
import unicodedata
from collections.abc import Iterable, Sequence
from typing import BinaryIO


def printable(text: str) -> str:
    """One line, with whatever a terminal would act on spelled out as an escape."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def say(message: str) -> None:
    print(f"meshd: {printable(message)}", file=sys.stderr, flush=True)


def write_all(stream: BinaryIO, data: bytes) -> None:
    view = memoryview(data)
    while view:
        # Under PYTHONUNBUFFERED the stream is a raw file, which may take only a part.
        view = view[stream.write(view) :]
    stream.flush()


def print_table(rows: Iterable[Sequence[object]]) -> None:
    """Prints aligned columns. No cell is wrapped or cut, so `grep` and `awk` see what a person sees."""
    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(width_of, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell + " " * (width - width_of(cell)) for cell, width in zip(row, widths, strict=True))
        print("  ".join(padded).rstrip())


def width_of(text: str) -> int:
    """The number of terminal columns that the text takes."""
    if text.isascii():
        return len(text)
    return sum(
        1 + (unicodedata.east_asian_width(char) in "WF") for char in text if not unicodedata.combining(char)
    )
