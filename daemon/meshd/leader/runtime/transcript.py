"""A page of logs: first the runs that have ended, in the order that they were stored, then those that run.

The cursor says how far the results stream has been read, and how much of each unfinished run has been
sent. It holds nothing of the leader's, so any leader can carry on from it.
"""

import base64
import codecs
from collections.abc import Iterator
from typing import Any, NamedTuple

from meshd.leader.events import RunsPlan
from meshd.leader.log.indexes import TraceKind
from meshd_protocol import codec
from meshd_protocol.answers import LogEntry, LogPage
from meshd_protocol.api import LogsRequest
from meshd_protocol.errors import MeshdError, invalid
from meshd_protocol.messages import LiveRun, Offsets, Output, TailRequest
from meshd_protocol.models import Count, WireModel
from meshd_protocol.ranges import Ranges
from meshd_protocol.results import Body, ResultBatch, StoredOutput, stored_outputs

# Other running items are passed over, and their output comes when they end.
_MAX_FOLLOWED = 1024
_ENTRY_BYTES = 400
_ERROR_CHARACTERS = 300
_STREAMS = ("stdout", "stderr")


# By item and stream.
Windows = dict[tuple[int, str], Output]


class LongOutput(NamedTuple):
    """One stream of one run: `stored`, and then `end`. The reader has the bytes before `sent`."""

    item: int
    stream: str
    stored: StoredOutput
    end: bytes
    sent: int


class Cursor(WireModel):
    token: str
    # Every batch up to this one has been sent, and of the next the items before `item`.
    seq: Count = 0
    item: Count = 0
    least_attempt: Count = 0
    offsets: list[Offsets] = []


def cursor_of(text: str, plan: RunsPlan) -> Cursor:
    try:
        cursor = codec.decode(Cursor, base64.urlsafe_b64decode(text))
    except (ValueError, MeshdError):
        cursor = None
    if cursor is None or cursor.token != plan.admitted.token or len(cursor.offsets) > _MAX_FOLLOWED + 1:
        raise invalid(f"cursor: is not one that an earlier page of job {plan.admitted.job}'s logs gave")
    return cursor


class Transcript:
    """Give it each batch after `seq`, then if there is room call `caught_up` and give it the live runs."""

    def __init__(self, plan: RunsPlan, request: LogsRequest, cursor: Cursor, room: int) -> None:
        self.seq = cursor.seq if plan.item else max(cursor.seq, plan.first_seq - 1)
        self.room = room
        self._plan = plan
        self._request = request
        self._item = cursor.item if self.seq == cursor.seq else 0
        self._cursor = cursor
        self._offsets = {(each.lease, each.item): each for each in cursor.offsets}
        self._entries: list[LogEntry] = []
        self._caught_up = self._behind = False

    def seqs_of_item(self) -> list[int]:
        traces = self._plan.item.traces if self._plan.item else []
        return [each.seq for each in traces if each.kind is TraceKind.STORED and each.seq > self.seq]

    def wants(self, attempt: int, rank: int | None) -> bool:
        request = self._request
        asked_for = request.attempt in (None, attempt) and request.rank in (None, rank or 0)
        return asked_for and attempt >= self._cursor.least_attempt

    def wants_stored(self, batch: ResultBatch) -> bool:
        last = batch.attempt >= self._plan.document.max_attempts and not batch.outgrew
        runs_again = batch.stopped or (batch.failed - batch.spent and not last)
        if self._request.unrecorded and not runs_again:
            return False
        return self.wants(batch.attempt, batch.part.rank if batch.part else None)

    def stored(self, seq: int, batch: ResultBatch, body: Body, windows: Windows) -> bool:
        """Returns whether all of it fitted. `windows` has what comes next of its `long_outputs`."""
        for position, details in self._details(batch, body):
            self._item = position
            ends = {each: windows.get((position, each)) or _stored_output(details, each) for each in _STREAMS}
            which = {"lease": batch.lease, "item": position, "attempt": batch.attempt}
            run = LiveRun.model_validate(which | ends | {"rank": batch.part.rank if batch.part else None})
            if self.room <= 0 or not self._add(batch.member, run, ending=details):
                return False
        self.pass_over(seq, batch)
        return True

    def long_outputs(self, batch: ResultBatch, body: Body) -> Iterator[LongOutput]:
        """Those that `stored` needs a window of. A batch has one item at most with any."""
        for position, details in self._details(batch, body):
            sent = self._offsets.get((batch.lease, position))
            for stream, stored in stored_outputs(details).items():
                if stream in _STREAMS:
                    yield LongOutput(position, stream, stored, details[stream], getattr(sent, stream, 0))

    def pass_over(self, seq: int, batch: ResultBatch | None) -> None:
        if batch and self._offsets:
            ended = batch.items | batch.stopped
            for key in [key for key in self._offsets if key[0] == batch.lease and key[1] in ended]:
                del self._offsets[key]
        self.seq, self._item = seq, 0

    def caught_up(self) -> None:
        self._caught_up = True
        if (leases := self._plan.leases) is not None:
            self._offsets = {key: each for key, each in self._offsets.items() if each.lease in leases}

    def tail_request(self, members: int) -> TailRequest:
        item = self._plan.item.position if self._plan.item else None
        share, offsets = max(0, self.room) // members, list(self._offsets.values())
        return TailRequest(token=self._plan.admitted.token, item=item, offsets=offsets, most_bytes=share)

    def live(self, member: str, run: LiveRun) -> None:
        known = self._offsets.get((run.lease, run.item))
        wanted = self.wants(run.attempt, run.rank) and run.item < self._plan.total
        if not wanted or not (known or len(self._offsets) < _MAX_FOLLOWED):
            return
        whole = self.room > 0 and self._add(member, run, ending=None)
        # A reader that falls behind what the member keeps would never catch up.
        outrun = known and (run.stdout.at > known.stdout or run.stderr.at > known.stderr)
        left = not whole or any(each.at + len(each.data) < each.end for each in (run.stdout, run.stderr))
        self._behind |= left and not outrun and bool(self._entries)

    def page(self) -> LogPage:
        plan, attempt = self._plan, self._request.attempt
        position = {"seq": self.seq, "item": self._item, "offsets": list(self._offsets.values())}
        cursor = self._cursor.model_copy(update=position)
        attempt_over = bool(plan.item and attempt and attempt < plan.item.attempt)
        return LogPage(
            entries=self._entries,
            cursor=base64.urlsafe_b64encode(codec.encode(cursor)).decode(),
            more=self._behind or not self._caught_up,
            final=self._caught_up and not self._behind and (plan.final or attempt_over),
        )

    def _details(self, batch: ResultBatch, body: Body) -> Iterator[tuple[int, dict[str, Any]]]:
        if item := self._plan.item:
            offset = offset_of(batch, item.position)
            if offset is not None and offset in body.details:
                yield item.position, body.details[offset]
        elif body.details:
            items = (batch.items or batch.stopped) & Ranges.span(0, self._plan.total)
            for offset, position in enumerate(items):
                recorded = (
                    self._request.unrecorded and batch.items and position not in batch.failed - batch.spent
                )
                if offset in body.details and position >= self._item and not recorded:
                    yield position, body.details[offset]

    def _add(self, member: str, run: LiveRun, *, ending: dict[str, Any] | None) -> bool:
        """Sends what is new of one run, and returns whether all of that fitted. `ending` is its details."""
        key, ended = (run.lease, run.item), ending is not None
        sent = self._offsets.get(key) or Offsets(lease=run.lease, item=run.item)
        pieces, reached, skipped, whole = {}, {}, 0, True
        for stream in _STREAMS:
            output, offset = getattr(run, stream), getattr(sent, stream)
            start = max(0, offset - output.at)
            piece = output.data[start : start + max(0, self.room)]
            cut = output.at + start + len(piece) < output.end
            pieces[stream] = _whole_characters(piece) if cut or not ended else piece
            reached[stream] = max(offset, output.at) + len(pieces[stream])
            skipped += max(0, output.at - offset)
            self.room -= len(piece)
            whole &= not cut
        last = ending if ending and whole else {}
        error = clipped(last["error"], _ERROR_CHARACTERS) if last.get("error") else None
        # With `skipped`, it is the beginning that was not kept.
        truncated = bool(last.get("truncated")) and "skipped" not in last
        if any(pieces.values()) or error or skipped or truncated:
            index = next(self._plan.document.indexes.of(Ranges.span(run.item, run.item + 1)))
            who = {
                "index": index,
                "attempt": run.attempt,
                "member": member,
                "run": run.lease,
                "rank": run.rank,
            }
            notes = {"skipped": skipped, "truncated": truncated, "error": error}
            self._entries.append(LogEntry.model_validate(who | pieces | notes))
            self.room -= _ENTRY_BYTES + len(error or "")
            self._offsets[key] = sent.model_copy(update=reached)
        if ended and whole:
            self._offsets.pop(key, None)
        return whole


def _stored_output(details: dict[str, Any], stream: str) -> Output:
    """What a function printed comes before its traceback."""
    data = details.get(f"log_{stream}", b"") + details.get(stream, b"")
    at = details.get("skipped", {}).get(stream, 0)
    return Output(at=at, data=data, end=at + len(data))


def _whole_characters(data: bytes) -> bytes:
    """Leaves a character that was cut in two for the next page, so that text stays text in JSON."""
    try:
        return data[: codecs.utf_8_decode(data, "strict", False)[1]]
    except UnicodeDecodeError:
        return data


def offset_of(batch: ResultBatch, position: int) -> int | None:
    """Where the item is in the batch's columns, if it is in them."""
    items = batch.items or batch.stopped
    return len(items & Ranges.span(0, position)) if position in items else None


def clipped(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[:limit] + "..."
