"""Prints what items and replicas write, as `logs` gives it."""

import json
import sys
from collections.abc import Iterator
from typing import BinaryIO

from meshd.cli.terminal import printable, say, write_all
from meshd.client.blocking import Job
from meshd_protocol.answers import JobStatus, LogEntry


class LogPrinter:
    """Prints what items wrote to either stream, on one stream. Where several mix, lines are labelled."""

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
        label = f"{entry.index if self._items else ''}{rank if self._ranks else ''}".strip()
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


def print_service(job: Job, *, as_json: bool) -> Iterator[JobStatus]:
    """Prints each URL as it becomes ready, and the replicas' output on stderr. Yields statuses to the end."""
    yield (now := job.status())
    printer = LogPrinter(sys.stderr.buffer, items=now.total > 1)
    printer.say(f"job {job.id} is a service, and runs until Ctrl-C; its URLs follow as they become ready")
    ready: list[str] = []
    for entries in job.log_pages(follow=True):
        for entry in entries:
            printer.print(entry)
        before, ready = set(ready), job.endpoints()
        for url in ready:
            if url not in before:
                print(json.dumps({"url": url}) if as_json else printable(url), flush=True)
        for url in sorted(before.difference(ready)):
            printer.say(f"{url} is gone")
        yield job.status()
