"""Reads JSON inputs, an array or a value a line, through a window of fixed size."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any

from meshd.cli.files import open_text, too_long
from meshd_protocol import limits
from meshd_protocol.errors import MeshdError, invalid

# As JSON, the largest input can be several times its packed size.
_WINDOW = 4 * limits.INPUT_BYTES
_SPACE = re.compile("[ \t\r\n\ufeff]*")
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_decode = json.JSONDecoder().raw_decode


def read_json_values(path: str) -> Iterator[Any]:
    """The entries of one array, or else the value of each line. The file is read as it is used."""
    return _values(_Window(path, open_text(path, newline=None)))


class _Window:
    def __init__(self, path: str, file: io.TextIOWrapper) -> None:
        self.path = path
        self.file = file
        self._text = ""
        self._at = 0
        self._lines_passed = 0
        self._ended = False
        self._new_line = True

    def peek(self) -> str:
        """Passes over white space. At the end of the file it gives nothing."""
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
            raise self.fault("more follows a value; give one array, or one value a line")
        try:
            value, self._at = _decode(self._text, self._at)
        except json.JSONDecodeError as error:
            cut_short = error.pos > len(self._text) - 10 or error.msg.startswith("Unterminated")
            if cut_short and not self._ended:
                raise too_long(self.path, self._line(self._at)) from None
            raise self.fault(error.msg.removesuffix(" at").removesuffix(" starting"), error.pos) from None
        except (ValueError, RecursionError) as error:
            raise self.fault(str(error)) from None
        self._new_line = False
        return value

    def holds_one_array(self) -> bool:
        """An array that more follows is the first of many lines. One too long for an input cannot be."""
        if self.peek() != "[":
            return False
        try:
            end = _decode(self._text, self._at)[1]
        except (ValueError, RecursionError):
            return True
        return not self._text[end:].strip()

    def fault(self, why: str, at: int | None = None) -> MeshdError:
        return invalid(
            f"{self.path}: line {self._line(self._at if at is None else at)}: not valid JSON: {why}"
        )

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
            raise self.fault("it is not UTF-8; save the file as UTF-8", bad.start())


def _values(window: _Window) -> Iterator[Any]:
    with window.file:
        if window.holds_one_array():
            yield from _entries(window)
            if window.peek():
                raise window.fault("more follows the array")
        while window.peek():
            yield window.value(on_its_line=True)


def _entries(window: _Window) -> Iterator[Any]:
    window.skip("[")
    if window.skip("]"):
        return
    yield window.value()
    while window.skip(","):
        yield window.value()
    if not window.skip("]"):
        raise window.fault("Expecting ',' or ']'")
