"""Marks what a function or a resident prints with the item that printed it.

The daemon reads a runner's output later than it is written, when the runner may be many items further.
Each marked piece is one atomic write, so pieces from several threads or processes never interleave.
"""

from __future__ import annotations

import io
import os
import select
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# A piece is the mark, the item's offset in four bytes, its own size in two, and then what was printed.
MARK = b"\0\xffmeshd"
HEADER_BYTES = len(MARK) + 6
_PIECE_BYTES = select.PIPE_BUF - HEADER_BYTES


def emit(descriptor: int, offset: int, data: bytes) -> None:
    head = MARK + offset.to_bytes(4, "big", signed=True)
    for start in range(0, len(data), _PIECE_BYTES):
        piece = data[start : start + _PIECE_BYTES]
        os.write(descriptor, head + len(piece).to_bytes(2, "big") + piece)


def header(data: bytes, at: int) -> tuple[int, int]:
    """The offset and the size of the piece whose mark begins there."""
    fields = data[at + len(MARK) : at + HEADER_BYTES]
    return int.from_bytes(fields[:4], "big", signed=True), int.from_bytes(fields[4:], "big")


class _ReopenableStream(io.FileIO):
    """A standard stream that a call can close for itself alone. `closings` is filled when one does."""

    def __init__(self, descriptor: int, mode: str, closings: list[bool]) -> None:
        super().__init__(descriptor, mode, closefd=False)
        self._closings = closings
        self._shut = False

    @property
    def closed(self) -> bool:
        return self._shut

    def close(self) -> None:
        self._shut, self._closings[:] = True, (True,)

    def reopen(self) -> None:
        self._shut = False


class _MarkingStream(_ReopenableStream):
    def __init__(self, descriptor: int, closings: list[bool], offset: Callable[[], int]) -> None:
        super().__init__(descriptor, "wb", closings)
        self._offset = offset
        self._pipe = os.fstat(descriptor)

    def write(self, data: Any, /) -> int:
        descriptor = self.fileno()
        if not os.path.samestat(os.fstat(descriptor), self._pipe):
            # The program has pointed it at a file of its own, where marks do not belong.
            return super().write(data)
        data = bytes(data)
        emit(descriptor, self._offset(), data)
        return len(data)


def replace_streams(offset: Callable[[], int], closings: list[bool]) -> None:
    """Installs marking standard streams. They are unbuffered, or an unended line would go to a later item."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        usual = getattr(sys, name)
        raw = (
            _MarkingStream(descriptor, closings, offset)
            if descriptor
            else _ReopenableStream(0, "rb", closings)
        )
        stream = io.TextIOWrapper(raw, usual.encoding, usual.errors, write_through=True)
        # Under both names, so that a program can wrap its `buffer` anew without that being closed.
        vars(sys).update({name: stream, f"__{name}__": stream})
        vars(stream)["mode"] = usual.mode
