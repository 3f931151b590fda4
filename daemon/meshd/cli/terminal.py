"""What a command shows: messages, tables and the exit code. Control sequences in any text are escaped."""

import signal
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import BinaryIO


class ExitCode(IntEnum):
    OK = 0
    JOB_FAILED = 1
    BAD_INPUT = 2
    OUT_OF_REACH = 3
    TIMED_OUT = 124
    INTERRUPTED = 130
    # What a shell reports for a program that SIGPIPE ended.
    BROKEN_PIPE = 141


def unwind_on_signals() -> None:
    """Makes SIGTERM and SIGHUP end the command as Ctrl-C does, so that it can undo what it has started."""

    def leave(number: int, _frame: object) -> None:
        raise SystemExit(128 + number)

    for each in (signal.SIGTERM, signal.SIGHUP):
        # `nohup` asks for a signal to be ignored.
        if signal.getsignal(each) is not signal.SIG_IGN:
            signal.signal(each, leave)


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
    spacing = (char for char in text if not unicodedata.combining(char))
    return sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in spacing)


def print_json(value: object) -> None:
    from meshd_protocol.codec import to_json

    print(to_json(value), flush=True)
