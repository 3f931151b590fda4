"""Delivers what items produce: their results, a summary of their failures, their logs and their files."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO, TextIO

from meshd.cli.options import command_line
from meshd.cli.render.progress import ProgressBar, counted
from meshd.cli.terminal import printable, say, write_all
from meshd.client.blocking import Job
from meshd.client.download import make_writable_folder, new_folder
from meshd.client.results import ResultPage
from meshd_protocol import codec
from meshd_protocol.answers import JobStatus, LogEntry
from meshd_protocol.errors import invalid
from meshd_protocol.job import JobDocument
from meshd_protocol.results import with_text

_MAX_INPUT_CHARS = 80
_MAX_GROUPS, _SHOWN_GROUPS, _SHOWN_ITEMS = 1000, 5, 5
_MAX_CAUSE_CHARS = 200
# What tells one item's message from another's: quoted text, and words that hold a digit or a slash.
_PARTICULARS = re.compile(r"""(?<!\w)'[^']*'|"[^"]*"|[^\s:]*[\d/][^\s:]*""")
_DEFAULT_FOLDER = "meshd-output"


class ResultPrinter:
    """Prints results: an item's own bytes or value on stdout, and what went wrong on stderr."""

    def __init__(self, bar: ProgressBar, *, as_json: bool) -> None:
        self.truncated = False
        self.failures = FailureSummary()
        self._bar = bar
        self._as_json = as_json
        self._terminals = {stream for stream in (sys.stdout, sys.stderr) if stream.isatty()}
        self._pending: list[bytes] = []

    def print(self, job: Job, page: ResultPage) -> None:
        for items in page.slices:
            if not self._as_json and items.only_values:
                self._pending += map(_json_line, items.values())
            else:
                for record in items.records():
                    self._record(job, record)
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
        stored = record.get("stored", ())
        if self._as_json and stored:
            self._stream(sys.stdout, map(str.encode, job.record_json(record["index"])))
            self._pending.append(b"\n")
        elif self._as_json:
            self._pending.append(_json_line(with_text(record)))
        else:
            if "stdout" in stored:
                self._stream(sys.stdout, job.output(record, "stdout"))
            elif "stdout" in record:
                self._pending.append(record["stdout"])
            # A command has no value of its own.
            if "value" in record and "exit_code" not in record:
                self._pending.append(_json_line(record["value"]))
            if record.get("stderr"):
                pieces = job.output(record, "stderr") if "stderr" in stored else [record["stderr"]]
                self._stream(sys.stderr, pieces)
            if not record["ok"]:
                self.say(f"{_item_label(record)} failed on {record['member']}: {record.get('error')}")
        if record.get("truncated") and not stored:
            self.truncated = True
            self.say(f"the output of {_item_label(record)} was cut short")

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


@dataclass
class _FailureGroup:
    example: str
    count: int = 0
    indexes: list[int] = field(default_factory=list)


class FailureSummary:
    """Groups a job's failures, so that like errors take one line."""

    def __init__(self) -> None:
        self.first_index: int | None = None
        self._groups: dict[tuple[object, str], _FailureGroup] = {}
        self._count = 0

    def add(self, record: dict[str, Any]) -> None:
        """Counts the record of a failed item, whose outputs are bytes."""
        self._count += 1
        if self.first_index is None:
            self.first_index = record["index"]
        cause = _cause(record)
        key = record.get("exit_code"), _normalized(cause, record.get("input"))
        if key in self._groups or len(self._groups) < _MAX_GROUPS:
            group = self._groups.setdefault(key, _FailureGroup(cause))
            group.count += 1
            if group.count <= _SHOWN_ITEMS:
                group.indexes.append(record["index"])

    def lines(self) -> list[str]:
        """A line for each of the largest groups, the largest first."""
        shown = sorted(self._groups.values(), key=lambda group: -group.count)[:_SHOWN_GROUPS]
        lines = []
        for group in shown:
            indexes = ", ".join(map(str, group.indexes)) + (", ..." if group.count > _SHOWN_ITEMS else "")
            lines.append(f"{counted(group.count, 'item')} ({indexes}): {group.example}")
        if rest := self._count - sum(group.count for group in shown):
            lines.append(f"{counted(rest, 'item')} with other errors")
        return lines


def _cause(record: dict[str, Any]) -> str:
    """An item's error. An exit code says little, so a command's last line of stderr goes with it."""
    error = str(record.get("error"))[:_MAX_CAUSE_CHARS]
    said = record.get("stderr", b"")[-4096:].decode(errors="replace").strip()
    if "exit_code" not in record or not said:
        return error
    return f"{error}: {said.splitlines()[-1].strip()[:_MAX_CAUSE_CHARS]}"


def _normalized(cause: str, given: object) -> str:
    """The cause without the item's input and other particulars, so that like errors compare equal."""
    for value in given.values() if isinstance(given, dict) else [given]:
        if isinstance(value, str) and value and value in cause:
            cause = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", "0", cause)
    return _PARTICULARS.sub("0", cause)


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


class OutputFolder:
    """Saves the files that the items of `meshd run` leave, and says where they are."""

    def __init__(self, folder: str | None, document: JobDocument, *, sends: bool) -> None:
        """Checks `--output` now, so that a mistake shows before the job runs."""
        self._folder = folder
        self._asked = folder is not None
        self._globs = bool(document.collect)
        self._private = self._has_files = False
        if folder is not None:
            if not (document.collect or (sends and document.collect is None)):
                raise invalid("--output needs --collect or --send, for files to come back")
            make_writable_folder(folder)

    def on_private_fleet(self) -> None:
        self._private = True
        if self._globs and not self._asked:
            raise invalid("--collect needs --output DIR here, since a private fleet keeps nothing")

    def save(self, job: Job, page: ResultPage) -> None:
        self._has_files = self._has_files or page.has_files
        if self._folder is None and self._private and self._has_files:
            self._folder = new_folder(_DEFAULT_FOLDER)
        if self._folder is not None:
            job.fetch_page(page, self._folder)

    def report(self, job: Job, say: Callable[[str], None], *, any_succeeded: bool) -> None:
        if self._folder is None:
            if self._has_files:
                say(f"to get its files: {command_line('fetch', job.id, 'DIR')}")
            elif self._globs and any_succeeded:
                say("no item left a file that --collect matches")
        elif not self._asked:
            say(f"its items left files, which are in {self._folder}; --output DIR chooses the place")
        elif any_succeeded and not self._has_files:
            kind = "file that --collect matches" if self._globs else "new file"
            say(f"no item left a {kind}, so nothing was written to {self._folder}")
