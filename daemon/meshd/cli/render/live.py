"""Prints a job's output while its items run.

What a running item has printed comes from its log, and the rest from its record, so no byte is lost or
printed twice. A finished item waits a moment for those before it, which keeps quick jobs in item order.
"""

import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TextIO

from meshd.cli.render.outputs import NAMED_FAILURES, ResultPrinter, RunText
from meshd.cli.render.progress import ProgressBar
from meshd.client.blocking import Job
from meshd.client.failures import FailureSummary
from meshd.client.results import BatchSlice, ResultPage
from meshd_protocol.answers import LogEntry
from meshd_protocol.job import JobDocument
from meshd_protocol.ranges import NOTHING, Ranges
from meshd_protocol.results import NO_MEMBER

_POLL_SECONDS = 0.15
_ORDER_SECONDS = 0.5


@dataclass
class _Run:
    id: str
    text: RunText
    # Bytes of it were missed, so the rest is left to its record.
    behind: bool = False


class LivePrinter(ResultPrinter):
    def __init__(self, bar: ProgressBar, document: JobDocument, *, tag: bool) -> None:
        super().__init__(bar, as_json=False, tag=tag, brief=True)
        self._document = document
        self._several = True
        self._cursor: str | None = None
        # By index, the runs that have been seen and have not ended.
        self._runs: dict[int, _Run] = {}
        self._retries = 0
        self._retried = FailureSummary()
        self._held: list[BatchSlice] = []
        self._printed = NOTHING
        self._held_since = self._read_at = time.monotonic()

    def pages(self, job: Job) -> Iterator[ResultPage]:
        return job.pages(in_order=False, wait=_POLL_SECONDS)

    def print(self, job: Job, page: ResultPage) -> None:
        status, now = page.status, time.monotonic()
        self._several = status.total > 1 or status.open
        # An item's earlier attempts come before its record.
        retried = any(each.source.batch.attempt > 1 for each in page.slices)
        ended_early = status.state.final and status.succeeded + status.failed < status.total
        if retried or ended_early or (now > self._read_at + _POLL_SECONDS / 2 and not status.state.final):
            self._read_logs(job)
        self._held_since = self._held_since if self._held else now
        self._held = sorted([*self._held, *page.slices], key=lambda each: each.start, reverse=True)
        due = (
            status.state.final
            or now > self._held_since + _ORDER_SECONDS
            or any(map(self._was_seen, page.slices))
        )
        while self._held and (due or not Ranges.span(0, self._held[-1].start) - self._printed):
            self._slice(job, items := self._held.pop())
            self._printed |= Ranges.span(items.start, items.stop)
        self._flush()
        self._bar.show(status)

    def _was_seen(self, items: BatchSlice) -> bool:
        return any(run.id == items.source.batch.lease for run in self._runs.values())

    def _slice(self, job: Job, items: BatchSlice) -> None:
        if items.only_values and not (self._tag or self._runs):
            super()._slice(job, items)
            return
        for offset, record in enumerate(items.records(), items.offset):
            prefix = self._prefix(record.get("input", record["index"]))
            run = self._run_of(record["index"], items.source.batch.lease, record["member"])
            text = self._runs.pop(record["index"]).text if run else RunText(prefix)
            if "exit_code" not in record:
                # A function's prints are no part of its record.
                details = items.body.details.get(offset, {})
                for name in text.taken:
                    at = details.get("skipped", {}).get(name, 0)
                    self._stream(self._target(name), text.rest(name, [details.get(f"log_{name}", b"")], at))
                text = RunText(prefix)
            known = not record["ok"] and self._retried.has(
                _failure(record["error"], record.get("stderr", b""))
            )
            self._record(job, record, text, known_failure=known)

    def _read_logs(self, job: Job) -> None:
        until = time.monotonic() + _ORDER_SECONDS
        while True:
            page = job.live_logs(self._cursor)
            for entry in page.entries:
                self._entry(job, entry)
            self._cursor, self._read_at = page.cursor, time.monotonic()
            if not page.more or self._read_at > until:
                return

    def _entry(self, job: Job, entry: LogEntry) -> None:
        run, repeats = self._run_of(entry.index, entry.run, entry.member), False
        if entry.error:
            self._retries += 1
            repeats = self._retried.add({"index": entry.index} | _failure(entry.error, entry.stderr)) > 1
            if self._retries > NAMED_FAILURES and not run:
                return
        if not run:
            given = job.item(entry.index).input if self._tag else None
            text = RunText(self._prefix(entry.index if given is None else given), whole_lines=self._several)
            run = self._runs[entry.index] = _Run(entry.run, text)
        if entry.skipped and not run.behind:
            # Only a command's record has all that it printed.
            run.behind = bool(self._document.command) and self._document.results == "all"
            what = "the rest follows when it ends" if run.behind else f"{entry.skipped:,} bytes are left out"
            self.say(f"item {entry.index} prints faster than it can be followed; {what}")
            run.text.taken["stdout"] += 0 if run.behind else entry.skipped
        if not run.behind:
            quiet = repeats and not run.text.taken["stderr"] and b"\n" in entry.stderr.rstrip()
            for name, data in (("stdout", entry.stdout), ("stderr", b"" if quiet else entry.stderr)):
                self._stream(self._target(name), [run.text.add(name, data)])
        if entry.error:
            self._end(
                entry.index, f"attempt {entry.attempt} failed on {entry.member}: {entry.error}; retrying"
            )

    def _run_of(self, index: int, run_id: str, member: str) -> _Run | None:
        """The run, if some of it has been printed. An earlier run of the item is marked as over."""
        if (run := self._runs.get(index)) and run.id != run_id:
            self._end(
                index, "was stopped" if member == NO_MEMBER else f"was interrupted; retrying on {member}"
            )
        return self._runs.get(index)

    def _end(self, index: int, how: str) -> None:
        text = self._runs.pop(index).text
        for name in text.taken:
            self._stream(self._target(name), text.rest(name, []))
        self.say(f"item {index} {how}")

    def _target(self, name: str) -> TextIO:
        """A function's stdout is kept apart from its values."""
        return sys.stdout if name == "stdout" and not self._document.function else sys.stderr


def _failure(error: str, stderr: bytes) -> dict[str, object]:
    """As much of a record as a log entry has."""
    return {"error": error, "stderr": stderr, "exit_code": None}
