"""Prints what items wrote to either stream, on one stream. Lines say whose they are where several mix."""

from typing import BinaryIO

from meshd.cli.terminal import say, write_all
from meshd_protocol.answers import LogEntry


class LogPrinter:
    def __init__(self, stream: BinaryIO, *, items: bool, ranks: bool = True) -> None:
        """`items` and `ranks` say whether the entries may come from several."""
        self._stream = stream
        self._items, self._ranks = items, ranks
        self._open_line: tuple[object, ...] | None = None

    def print(self, entry: LogEntry) -> None:
        rank = "" if entry.rank is None else f" rank {entry.rank}"
        run = f"item {entry.index}{rank}, attempt {entry.attempt} on {entry.member}"
        if entry.skipped:
            self.say(f"{run}: {entry.skipped:,} bytes were not kept")
        label = (str(entry.index) * self._items + rank * self._ranks).strip()
        prefix = f"[{label}] ".encode() if label else b""
        self._write(entry.stdout, prefix, (run, "stdout"))
        self._write(entry.stderr, prefix, (run, "stderr"))
        if entry.truncated:
            self.say(f"{run}: the rest was not kept")
        if entry.error:
            self.say(f"{run} failed: {entry.error}")

    def say(self, message: str) -> None:
        if self._stream.isatty():
            self._end_line()
        say(message)

    def _write(self, data: bytes, prefix: bytes, source: tuple[object, ...]) -> None:
        if not data:
            return
        if source != self._open_line:
            self._end_line()
        lines = data[:-1].replace(b"\n", b"\n" + prefix) + data[-1:]
        write_all(self._stream, lines if self._open_line else prefix + lines)
        self._open_line = None if data.endswith(b"\n") else source

    def _end_line(self) -> None:
        if self._open_line:
            write_all(self._stream, b"\n")
        self._open_line = None
