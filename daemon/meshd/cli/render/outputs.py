"""Prints a job's results: each item's own bytes or value on stdout, and what went wrong on stderr."""

import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from meshd.cli.render.progress import ProgressBar
from meshd.cli.terminal import write_all
from meshd.client.blocking import Job
from meshd.client.failures import FailureSummary, cause_of
from meshd.client.results import BatchSlice, ResultPage
from meshd.runner.template import as_text
from meshd_protocol import codec
from meshd_protocol.results import NO_MEMBER, with_text

_MAX_INPUT_CHARS = 80
_MAX_HELD_BYTES = 1 << 16
# Of failures that are alike, `run` names this many, and prints a traceback for the first alone.
NAMED_FAILURES = 10
_STREAMS = ("stdout", "stderr")


class RunText:
    """How far one run's two streams have been printed. With `whole_lines`, a line is held until it ends."""

    def __init__(self, prefix: bytes = b"", *, whole_lines: bool = False) -> None:
        self.taken = dict.fromkeys(_STREAMS, 0)
        self._prefix = prefix
        self._whole_lines = whole_lines
        self._held = dict.fromkeys(_STREAMS, b"")
        self._mid_line = dict.fromkeys(_STREAMS, False)

    def add(self, stream: str, data: bytes) -> bytes:
        """Takes the stream's next bytes, and returns what to print."""
        self.taken[stream] += len(data)
        data = self._held[stream] + data
        held = len(data) - 1 - max(data.rfind(b"\n"), data.rfind(b"\r")) if self._whole_lines else 0
        end = len(data) - held if held < _MAX_HELD_BYTES else len(data)
        self._held[stream] = data[end:]
        return self._tagged(stream, data[:end])

    def rest(self, stream: str, pieces: Iterable[bytes], at: int = 0) -> Iterator[bytes]:
        """What is left to print of a stream that has ended. Its `pieces` begin `at` that byte."""
        self.taken[stream] = max(self.taken[stream], at)
        for piece in pieces:
            yield self.add(stream, piece[max(0, self.taken[stream] - at) :])
            at += len(piece)
        held, self._held[stream] = self._held[stream], b""
        yield self._tagged(stream, held)

    def _tagged(self, stream: str, data: bytes) -> bytes:
        if not (self._prefix and data):
            return data
        first, self._mid_line[stream] = b"" if self._mid_line[stream] else self._prefix, data[-1:] != b"\n"
        return first + data[:-1].replace(b"\n", b"\n" + self._prefix) + data[-1:]


class ResultPrinter:
    """With `brief`, failures that are alike do not each get their traceback and their line."""

    def __init__(self, bar: ProgressBar, *, as_json: bool, tag: bool = False, brief: bool = False) -> None:
        self.truncated = False
        self.failures = FailureSummary()
        self._bar = bar
        self._as_json = as_json
        self._tag = tag
        self._brief = brief
        self._terminals = {stream for stream in (sys.stdout, sys.stderr) if stream.isatty()}
        self._pending: list[bytes] = []

    def pages(self, job: Job) -> Iterator[ResultPage]:
        return job.pages()

    def print(self, job: Job, page: ResultPage) -> None:
        for items in page.slices:
            self._slice(job, items)
        self._flush()
        self._bar.show(page.status)

    def summarize(self) -> None:
        for line in self.failures.lines():
            self.say(f"  {line}")

    def say(self, message: str) -> None:
        self._flush()
        self._bar.say(message)

    def _slice(self, job: Job, items: BatchSlice) -> None:
        if items.only_values and not (self._as_json or self._tag):
            self._pending += map(_json_line, items.values())
            return
        for record in items.records():
            if self._as_json:
                self._json(job, record)
            else:
                self._record(job, record, RunText(self._prefix(record.get("input", record["index"]))))

    def _prefix(self, given: object) -> bytes:
        """As in GNU parallel, the values of a product are joined by spaces."""
        if not self._tag:
            return b""
        values = [given]
        if isinstance(given, dict) and list(given) == [str(number + 1) for number in range(len(given))]:
            values = list(given.values())
        return os.fsencode(" ".join(map(as_text, values))) + b"\t"

    def _json(self, job: Job, record: dict[str, Any]) -> None:
        if not record["ok"]:
            self.failures.add(record)
        if "stored" in record:
            self._stream(sys.stdout, map(str.encode, job.record_json(record["index"])))
            self._pending.append(b"\n")
        else:
            self._pending.append(_json_line(with_text(record)))
        self._note_if_cut(record)

    def _record(
        self, job: Job, record: dict[str, Any], text: RunText, *, known_failure: bool = False
    ) -> None:
        alike = 0 if record["ok"] else self.failures.add(record)
        stored, stderr = record.get("stored", ()), record.get("stderr", b"")
        if "stdout" in stored:
            self._stream(sys.stdout, text.rest("stdout", job.output(record, "stdout")))
        elif "stdout" in record:
            self._pending += text.rest("stdout", [record["stdout"]])
        # A command has no value of its own.
        if "value" in record and "exit_code" not in record:
            self._pending += text.rest("stdout", [_json_line(record["value"])])
        named = not self._brief or alike <= NAMED_FAILURES
        repeats = self._brief and (alike > 1 or known_failure) and b"\n" in stderr.rstrip()
        if stderr and (text.taken["stderr"] or (named and not repeats)):
            pieces = job.output(record, "stderr") if "stderr" in stored else [stderr]
            self._stream(sys.stderr, text.rest("stderr", pieces))
        if alike and record["member"] == NO_MEMBER:
            if named:
                self.say(f"{_item_label(record)} has no result: {record['error']}")
        elif alike and named:
            why = cause_of(record) if repeats else record.get("error")
            self.say(f"{_item_label(record)} failed on {record['member']}: {why}")
        if alike == NAMED_FAILURES + 1 and not named:
            self.say("more items fail like that; they are only counted from here on")
        self._note_if_cut(record)

    def _note_if_cut(self, record: dict[str, Any]) -> None:
        if record.get("truncated") and "stored" not in record:
            self.truncated = True
            self.say(f"the output of {_item_label(record)} was cut short")

    def _stream(self, stream: TextIO, pieces: Iterable[bytes]) -> None:
        self._flush()
        for piece in filter(None, pieces):
            self._write(stream, piece)

    def _flush(self) -> None:
        data, self._pending = b"".join(self._pending), []
        if data:
            self._write(sys.stdout, data)

    def _write(self, stream: TextIO, data: bytes) -> None:
        # Also for a pipe: the program at its other end may well print to this terminal.
        with self._bar.hidden():
            write_all(stream.buffer, data)
            if stream in self._terminals:
                self._bar.mid_line = not data.endswith(b"\n")


def _json_line(value: object) -> bytes:
    if type(value) is int and value.bit_length() < 64:
        return b"%d\n" % value
    return codec.to_json(value).encode() + b"\n"


def _item_label(record: dict[str, Any]) -> str:
    if "input" not in record:
        return f"item {record['index']}"
    text = record["input"] if isinstance(record["input"], str) else codec.to_json(record["input"])
    if len(text) > _MAX_INPUT_CHARS:
        text = "..." + text[-_MAX_INPUT_CHARS:]
    return f"item {record['index']} ({text})"
