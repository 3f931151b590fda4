"""Prints results: an item's own bytes or value on stdout, and what went wrong on stderr."""

import sys
from collections.abc import Iterable
from itertools import chain
from typing import Any, TextIO

from meshd.cli.failure_summary import FailureSummary
from meshd.cli.progress import ProgressBar
from meshd.cli.terminal import write_all
from meshd.client.blocking import Job
from meshd.client.for_commands import beginning_of, json_pieces
from meshd.client.pages import Page
from meshd_protocol import codec
from meshd_protocol.answers import JobStatus
from meshd_protocol.results import stored_outputs, with_text

_LONGEST_INPUT = 80


class Outputs:
    def __init__(self, bar: ProgressBar, *, as_json: bool) -> None:
        self.truncated = False
        self.failures = FailureSummary()
        self._bar = bar
        self._as_json = as_json
        self._terminals = {stream for stream in (sys.stdout, sys.stderr) if stream.isatty()}
        self._pending: list[bytes] = []

    def print(self, job: Job, page: Page) -> None:
        for stretch in page.stretches:
            if self._as_json or stretch.body.details or stretch.failed:
                for record in stretch.records():
                    self._record(job, record)
            else:
                self._pending += map(_json_line, stretch.values())
        self._flush()
        self._bar.show(page.status)

    def summarize(self) -> None:
        for line in self.failures.lines():
            self.say(f"  {line}")

    def say(self, message: str) -> None:
        self._flush()
        self._bar.say(message)

    def _record(self, job: Job, record: dict[str, Any]) -> None:
        if not record["ok"]:
            self.failures.add(record)
        stored = stored_outputs(record) if "stored" in record else {}
        if self._as_json and stored:
            self._stream(sys.stdout, map(str.encode, json_pieces(job, record["index"])))
            self._pending.append(b"\n")
        elif self._as_json:
            self._pending.append(_json_line(with_text(record)))
        else:
            if "stdout" in stored:
                self._stream(sys.stdout, beginning_of(job, stored["stdout"]))
            if "stdout" in record:
                self._pending.append(record["stdout"])
            # A command has no value of its own.
            if "value" in record and "exit_code" not in record:
                self._pending.append(_json_line(record["value"]))
            if record.get("stderr"):
                beginning = beginning_of(job, stored["stderr"]) if "stderr" in stored else ()
                self._stream(sys.stderr, chain(beginning, [record["stderr"]]))
            if not record["ok"]:
                self.say(f"{_item(record)} failed on {record['member']}: {record.get('error')}")
        if record.get("truncated") and not stored:
            self.truncated = True
            self.say(f"the output of {_item(record)} was cut short")

    def _stream(self, stream: TextIO, pieces: Iterable[bytes]) -> None:
        self._flush()
        for piece in pieces:
            self._write(stream, piece)

    def _flush(self) -> None:
        data, self._pending = b"".join(self._pending), []
        if data:
            self._write(sys.stdout, data)

    def _write(self, stream: TextIO, data: bytes) -> None:
        # Also for a pipe: the program at its other end may well print to this terminal.
        with self._bar.aside():
            write_all(stream.buffer, data)
            if stream in self._terminals:
                self._bar.mid_line = not data.endswith(b"\n")


def ending(status: JobStatus) -> str:
    counts = f"{status.succeeded:,} of {status.total:,} succeeded" + f", {status.failed:,} failed" * bool(
        status.failed
    )
    return f"job {status.id} {status.state}: {counts}" + (f"; {status.reason}" if status.reason else "")


def _json_line(value: object) -> bytes:
    return (
        b"%d\n" % value
        if type(value) is int and value.bit_length() < 64
        else codec.to_json(value).encode() + b"\n"
    )


def _item(record: dict[str, Any]) -> str:
    if "input" not in record:
        return f"item {record['index']}"
    text = record["input"] if isinstance(record["input"], str) else codec.to_json(record["input"])
    return (
        f"item {record['index']} ({text if len(text) <= _LONGEST_INPUT else '...' + text[-_LONGEST_INPUT:]})"
    )
