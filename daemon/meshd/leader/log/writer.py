"""Writes the journal behind its fence, and holds effects back until their records are stored.

The leader applies a record as soon as it decides, and keeps deciding. Nothing that follows from the
record leaves the process until the record is acknowledged, so a deposed leader's decisions die unseen.

One operation is in flight at a time: a pipelined append can slip past the fence behind a rival's.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import Generic, TypeVar

from meshd.config.fleet import Timings
from meshd_protocol import codec
from meshd_protocol.journal import STORE_VERSION, Record
from meshd_protocol.limits import KIB
from meshd_protocol.messages import Epoch

_ENTRY_BYTES = 512 * KIB
_RETRY_SECONDS = 0.1


Held = TypeVar("Held")


@dataclass(frozen=True)
class JournalTail:
    """The journal's last message."""

    seq: int
    id: str


@dataclass(frozen=True)
class Append:
    """Appends an entry behind the fence. Gives True for a clean acknowledgement; all else proves nothing."""

    after: int
    id: str
    data: bytes

    @property
    def tail(self) -> JournalTail:
        """How the journal ends once this is stored."""
        return JournalTail(self.after + 1, self.id)


@dataclass(frozen=True)
class Inspect:
    """Gives the journal's `JournalTail`, or None if it cannot be read."""


@dataclass(frozen=True)
class StepDown:
    """Ends the term. With `outranked_by`, campaign again at once, for an epoch above that number."""

    # None if nothing went wrong: the leader resigned, or a rival won.
    why: str | None
    outranked_by: int | None = None


def entry_id(epoch: Epoch, seq: int) -> str:
    return f"{epoch.token}-{seq}"


@dataclass(frozen=True)
class _InFlight:
    append: Append | None
    # How many steps its success completes.
    reaches: int


class JournalWriter(Generic[Held]):
    """Batches records into appends, and holds each effect until the records before it are stored."""

    def __init__(self, epoch: Epoch, tail: JournalTail, timings: Timings, now: float) -> None:
        self.tail = tail
        self._epoch = epoch
        self._heading: dict[str, object] = {"v": STORE_VERSION, "epoch": epoch.model_dump()}
        self._timings = timings
        # A step is a record to append or, as None, a check that this is still the last writer.
        self._steps: deque[bytes | None] = deque()
        self.asked = 0
        self._done = 0
        self._held: deque[tuple[int, Held]] = deque()
        self._in_flight: _InFlight | None = None
        self._next: Append | Inspect | None = None
        self._not_before = now
        self._confirmed = now
        self._failing_since: float | None = None
        self._deposed: str | None = None

    @property
    def settled(self) -> bool:
        return self._done == self.asked

    @property
    def written_through(self) -> int | None:
        """The sequence of the entry that holds the newest record, if that is known yet."""
        if any(self._steps):
            return None
        return self.tail.seq + bool(self._in_flight and self._in_flight.append)

    @property
    def wake_at(self) -> float:
        if self._failing_since is not None:
            give_up = self._failing_since + self._timings.journal_patience
            return min(give_up, self._not_before) if self._next else give_up
        return math.inf if self._in_flight else self._confirmed + self._timings.heartbeat

    def has_done(self, steps: int) -> bool:
        return self._done >= steps

    def append(self, record: Record) -> int:
        """Returns the record's size."""
        data = codec.encode(record)
        self._steps.append(data)
        self.asked += 1
        return len(data)

    def confirm(self) -> None:
        """Holds later effects until the journal shows, from now on, that nobody has taken over."""
        if not self._steps:
            self._steps.append(None)
            self.asked += 1

    def hold(self, effect: Held) -> None:
        self._held.append((self.asked, effect))

    def appended(self, stored: bool, now: float) -> None:
        if stored:
            self._complete(now)
        else:
            self._retry(Inspect(), now, pause=0)

    def inspected(self, tail: JournalTail | None, now: float) -> None:
        append = self._in_flight.append if self._in_flight else None
        if tail is None:
            self._retry(Inspect(), now, pause=_RETRY_SECONDS)
        elif tail == (append.tail if append else self.tail):
            self._complete(now)
        elif append and tail == self.tail:
            # The same bytes and id, so that it does not matter which copy lands.
            self._retry(append, now, pause=0 if self._failing_since is None else _RETRY_SECONDS)
        else:
            self._deposed = "another writer has the journal, or the store was wiped or rolled back"

    def effects(self, now: float) -> list[Held | Append | Inspect | StepDown]:
        """Returns the effects that may go now, and the next operation on the journal if one is due."""
        patience = self._timings.journal_patience
        if self._failing_since is not None and now >= self._failing_since + patience:
            self._deposed = f"the journal has been out of reach for {patience:g} s"
        if self._deposed:
            return [StepDown(self._deposed)]
        effects: list[Held | Append | Inspect | StepDown] = []
        while self._held and self._held[0][0] <= self._done:
            effects.append(self._held.popleft()[1])
        if self._in_flight is None:
            self._start_next(now)
        if self._next and now >= self._not_before:
            effects.append(self._next)
            self._next = None
        return effects

    def _start_next(self, now: float) -> None:
        # The fence compares only a number. After a long pause that number could belong to a new store.
        unsure = now >= self._confirmed + self._timings.takeover
        records: list[bytes] = []
        taken = size = 0
        while self._steps and not unsure:
            size += len(self._steps[0] or b"")
            if records and size > _ENTRY_BYTES:
                break
            taken += 1
            if record := self._steps.popleft():
                records.append(record)
        if taken or now >= self._confirmed + self._timings.heartbeat or unsure:
            append = self._entry(records) if records else None
            self._in_flight = _InFlight(append, self._done + taken)
            self._next, self._not_before = append or Inspect(), now

    def _entry(self, records: list[bytes]) -> Append:
        data = codec.pack_with(self._heading, "records", records, len(records))
        return Append(self.tail.seq, entry_id(self._epoch, self.tail.seq + 1), data)

    def _complete(self, now: float) -> None:
        if flight := self._in_flight:
            if flight.append:
                self.tail = flight.append.tail
            self._done, self._in_flight = flight.reaches, None
            self._confirmed, self._failing_since = now, None

    def _retry(self, operation: Append | Inspect, now: float, *, pause: float) -> None:
        if self._failing_since is None:
            self._failing_since = now
        self._next, self._not_before = operation, now + pause
