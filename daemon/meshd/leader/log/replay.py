"""Rebuilds the ledger from a snapshot, the journal after it, and the results stream."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from meshd.leader.log.archive import PartContent
from meshd.leader.log.ledger import Ledger, Snapshot
from meshd.leader.log.writer import Append, entry_id
from meshd_protocol import codec
from meshd_protocol.errors import MeshdError
from meshd_protocol.journal import STORE_VERSION, Elected, Entry, Record, Snapshotted
from meshd_protocol.messages import Epoch, Incarnation
from meshd_protocol.models import M, validate
from meshd_protocol.results import ResultBatch

# Replaying a message costs about as much as reading this many more bytes.
_MESSAGE_COST = 64 * 1024


def replay_cost(size: int) -> int:
    """What a message of this size adds to the cost of a replay."""
    return _MESSAGE_COST + size


class UnreadableStoreError(Exception):
    """The store holds something that this daemon cannot fold, so it must not lead."""


@dataclass(frozen=True)
class JournalMessage:
    seq: int
    id: str
    fenced: bool
    data: bytes


class Replay:
    """Call `restore` if `snapshot` names one, `fold` each later result, then `bid`."""

    def __init__(self, messages: Iterable[JournalMessage]) -> None:
        self.ledger = Ledger()
        self.epoch: Epoch | None = None
        self.snapshot: Snapshotted | None = None
        self.skipped: list[int] = []
        self.cost = 0
        self._entries: list[tuple[JournalMessage, Entry]] = []
        for message in messages:
            self._read(message)
        self._records = self._records_after(self.snapshot.journal_seq if self.snapshot else 0)

    def restore(self, data: bytes, parts: Iterable[bytes] = ()) -> None:
        """`parts` are the contents of those that `snapshot` names."""
        assert self.snapshot is not None
        snapshot = _stored(Snapshot, data, "the snapshot")
        ended = [_stored(PartContent, each, "a part of the snapshot").ended for each in parts]
        try:
            self.ledger.restore(snapshot, zip(self.snapshot.parts, ended, strict=True))
        except MeshdError as error:
            raise UnreadableStoreError(f"a job in the snapshot cannot be read: {error}") from None

    def fold(self, seq: int, batch: ResultBatch | None) -> None:
        self._apply_before(seq)
        self.ledger.fold(seq, batch)
        self.cost += replay_cost(batch.size if batch else 0)

    def start_of_results(self) -> int:
        """The sequence after which results are to be folded."""
        # A rollback that an earlier epoch noticed comes first. It moves the cursor, and so this loop's end.
        while self._records and self._records[0][0] < self.ledger.results_seq:
            self.ledger.apply(self._records.popleft()[1])
        return self.ledger.results_seq

    def complete(self) -> Ledger:
        """Applies the records that follow the last result."""
        self._apply_before(2**63)
        return self.ledger

    def bid(
        self, leader: Incarnation, token: str, *, above: int, journal_seq: int, results: int, submissions: int
    ) -> tuple[Epoch, Append]:
        """The append that wins the next epoch. The three sequences are where the streams end."""
        self.complete()
        epoch = Epoch(number=max(above, self.epoch.number if self.epoch else 0) + 1, token=token)
        elected = Elected(leader=leader, submissions_seq=min(self.ledger.submissions_seq, submissions))
        record = Record(at=min(self.ledger.results_seq, results), clock=self.ledger.clock, change=elected)
        self.ledger.apply(record)
        data = codec.encode(Entry(epoch=epoch, records=[record]))
        return epoch, Append(journal_seq, entry_id(epoch, journal_seq + 1), data)

    def _read(self, message: JournalMessage) -> None:
        if not message.fenced:
            self.skipped.append(message.seq)
            return
        entry = _stored(Entry, message.data, f"journal entry {message.seq}")
        changes = [record.change for record in entry.records]
        if self.epoch is None or any(isinstance(change, Elected) for change in changes):
            self.epoch = entry.epoch
        if entry.epoch != self.epoch:
            self.skipped.append(message.seq)
            return
        self._entries.append((message, entry))
        for change in changes:
            if isinstance(change, Snapshotted):
                self.snapshot = change

    def _records_after(self, seq: int) -> deque[tuple[int, Record]]:
        """Each record with the results sequence that it follows."""
        records: deque[tuple[int, Record]] = deque()
        at = 2**63
        for message, entry in reversed(self._entries):
            if message.seq <= seq:
                break
            self.cost += replay_cost(len(message.data))
            for record in reversed(entry.records):
                # `at` falls only at a rollback. What came before it precedes the reused sequences.
                at = min(at, record.at)
                records.appendleft((at, record))
        return records

    def _apply_before(self, seq: int) -> None:
        while self._records and self._records[0][0] < seq:
            self.ledger.apply(self._records.popleft()[1])


def _stored(model: type[M], data: bytes, what: str) -> M:
    try:
        fields: Any = codec.unpack(data)
        version = fields.get("v") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > STORE_VERSION:
            versions = f"format version {version} and this daemon knows {STORE_VERSION}"
            raise UnreadableStoreError(f"{what} has {versions}; upgrade it")
        return validate(model, fields)
    except MeshdError as error:
        raise UnreadableStoreError(f"{what} cannot be read: {error}") from None
