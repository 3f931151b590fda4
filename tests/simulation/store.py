"""The streams, with what JetStream promises of them and no more."""

import copy
from dataclasses import dataclass, field

from meshd.leader.durable.replay import JournalMessage
from meshd.leader.events import Append, Compact, Purge, SnapshotSaved, Surveyed, Tail
from meshd_protocol.journal import Snapshotted


@dataclass
class Stream:
    messages: dict = field(default_factory=dict)
    # A purge keeps the last sequence.
    last: int = 0

    def add(self, message: object) -> int:
        self.last += 1
        self.messages[self.last] = message
        return self.last

    def after(self, seq: int) -> list[tuple]:
        return [(at, self.messages[at]) for at in range(seq + 1, self.last + 1) if at in self.messages]

    def purge_before(self, seq: int) -> None:
        self.messages = {at: message for at, message in self.messages.items() if at >= seq}


class Store:
    STREAMS = ("journal", "snapshots", "submissions", "results")

    def __init__(self) -> None:
        self.journal, self.snapshots, self.submissions, self.results = (Stream() for _ in self.STREAMS)
        self.full = False

    def fence_admits(self, append: Append) -> bool:
        return append.after == self.journal.last

    def append(self, append: Append) -> bool:
        if admitted := self.fence_admits(append):
            self.journal.add(JournalMessage(self.journal.last + 1, append.id, True, append.data))
        return admitted

    def tail(self) -> Tail:
        last = self.journal.messages.get(self.journal.last)
        return Tail(self.journal.last, last.id if last else "")

    def snapshot(self, named: Snapshotted) -> tuple[bytes, list[bytes]] | None:
        blobs = dict(self.snapshots.messages.values())
        whole, *parts = found = [blobs.get(each.name) for each in (named, *named.parts)]
        return None if None in found else (whole, parts)

    def save_snapshot(self, blobs: dict[str, bytes], room: int) -> SnapshotSaved:
        """There is `room` for this many of the blobs."""
        for blob in list(blobs.items())[:room]:
            self.snapshots.add(blob)
        return SnapshotSaved(room >= len(blobs), frozenset(dict(self.snapshots.messages.values())))

    def compact(self, compact: Compact) -> None:
        self.journal.purge_before(compact.journal)
        self.submissions.purge_before(compact.submissions)
        kept = {at: blob for at, blob in self.snapshots.messages.items() if blob[0] not in compact.snapshots}
        self.snapshots.messages = kept

    def survey(self) -> Surveyed:
        return Surveyed(frozenset(batch.token for batch in self.results.messages.values()), frozenset())

    def purge(self, purge: Purge) -> None:
        kept = {at: batch for at, batch in self.results.messages.items() if batch.token not in purge.results}
        self.results.messages = kept

    def backup(self) -> dict[str, Stream]:
        streams = {name: getattr(self, name) for name in self.STREAMS}
        return {name: Stream(copy.copy(each.messages), each.last) for name, each in streams.items()}

    def restore(self, streams: dict[str, Stream]) -> None:
        for name, stream in streams.items():
            setattr(self, name, Stream(copy.copy(stream.messages), stream.last))
