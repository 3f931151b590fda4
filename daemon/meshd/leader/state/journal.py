"""The way out of the leader: decisions become records, and effects wait for the records before them."""

from collections import deque
from typing import Literal

from meshd.base.effects import Log
from meshd.leader.events import Effect
from meshd.leader.log.job_record import Folded
from meshd.leader.log.ledger import Ledger
from meshd.leader.log.replay import replay_cost
from meshd.leader.log.writer import JournalWriter
from meshd_protocol.journal import Change, Record
from meshd_protocol.results import ResultBatch

_RECENT_EVENTS = 100


class Journal:
    """The only writer of a live leader's ledger. It also keeps the time of the current event."""

    def __init__(self, ledger: Ledger, writer: JournalWriter[Effect], now: float, cost: int) -> None:
        self.ledger = ledger
        self.writer = writer
        self.now = now
        # The cost of replaying what has happened since the last snapshot.
        self.cost = cost
        self.recent: deque[tuple[float, Log]] = deque(maxlen=_RECENT_EVENTS)
        self._clock_offset = ledger.clock - now
        self._immediate: list[Effect] = []

    @property
    def clock(self) -> float:
        """The fleet's clock: the seconds for which it has had a leader."""
        return self.now + self._clock_offset

    def local_time(self, clock: float) -> float:
        """What `now` will be when the fleet's clock shows `clock`."""
        return clock - self._clock_offset

    def advance(self, now: float) -> None:
        self.now = now

    def record(self, change: Change) -> None:
        """Applies a decision to the ledger at once, and queues it for the journal."""
        record = Record(at=self.ledger.results_seq, clock=self.clock, change=change)
        self.ledger.apply(record)
        self.count_message(self.writer.append(record))

    def fold(self, seq: int, batch: ResultBatch | None) -> Folded | None:
        self.count_message(batch.size if batch else 0)
        return self.ledger.fold(seq, batch)

    def count_message(self, size: int) -> None:
        self.cost += replay_cost(size)

    def reset_cost(self) -> None:
        self.cost = 0

    def emit(self, effect: Effect) -> None:
        """Sends an effect once every record so far is stored, so a deposed leader's decisions die unseen."""
        self.writer.hold(effect)

    def emit_now(self, effect: Effect) -> None:
        """Sends an effect that follows from no record."""
        self._immediate.append(effect)

    def log(self, level: Literal["debug", "info", "warning", "error"], event: str, **fields: object) -> None:
        self.emit(entry := Log(level, event, fields))
        if level != "debug":
            self.recent.append((self.now, entry))

    def take_immediate(self) -> list[Effect]:
        immediate, self._immediate = self._immediate, []
        return immediate
