"""The streams, with what JetStream promises of them and no more. The leader's unit tests use them too."""

import copy
import math
from dataclasses import dataclass, field

from meshd.leader import events
from meshd.leader.log.replay import JournalMessage
from meshd.leader.log.writer import Append, Inspect, JournalTail
from meshd_protocol.chunks import chunk_name
from meshd_protocol.errors import ErrorCode, MeshdError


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

    def keep(self, wanted) -> None:
        self.messages = {at: message for at, message in self.messages.items() if wanted(at, message)}


class Store:
    STREAMS = ("journal", "snapshots", "submissions", "results")

    def __init__(self) -> None:
        self.journal, self.snapshots, self.submissions, self.results = (Stream() for _ in self.STREAMS)
        # By token: the size of a file, or the names of the chunks of some inputs.
        self.objects: dict[str, int | list[str]] = {}
        # Appended inputs, by job token and name.
        self.chunks: dict[tuple[str, str], bytes] = {}
        self.full = False
        # How many blobs of a snapshot it still takes.
        self.snapshot_room = math.inf
        self._uploads = 0

    def perform(self, operation: events.Operation) -> object:
        """Any operation but the two catch-ups, which concern a leader's own readers."""
        match operation:
            case Append():
                if admitted := self.fence_admits(operation):
                    self.journal.add(
                        JournalMessage(self.journal.last + 1, operation.id, True, operation.data)
                    )
                return admitted
            case Inspect():
                return self.tail()
            case events.ReadJournal():
                return list(self.journal.messages.values()), self.journal.last
            case events.ReadSnapshot(named):
                blobs = dict(self.snapshots.messages.values())
                found = [blobs.get(each.name) for each in (named, *named.parts)]
                return MeshdError(ErrorCode.RESULTS_LOST, "the snapshot is gone") if None in found else found
            case events.ReadResults(after, fold):
                for seq, batch in self.results.after(after):
                    fold(seq, batch)
                return self.results.last
            case events.CountSubmissions():
                return self.submissions.last
            case events.NewPassword():
                return f"password{self.journal.last}"
            case events.StoreSubmission():
                return self.submissions.add(operation)
        return self._perform_on_blobs(operation)

    def _perform_on_blobs(self, operation: events.Operation) -> object:
        match operation:
            case events.StoreInputs(chunks):
                self._uploads += 1
                self.objects[f"inputs{self._uploads}"] = [
                    chunk_name(each.start, each.stop) for each in chunks
                ]
                return f"inputs{self._uploads}"
            case events.StoreChunks(token, named):
                self.chunks.update({(token, name): data for name, data in named.items()})
            case events.FindUploads(contents, upload):
                sizes = {each: self.objects[each] for each in contents if each in self.objects}
                return sizes, self.objects.get(upload, [])
            case events.SaveSnapshot(blobs):
                for blob in list(blobs.items())[: min(len(blobs), self.snapshot_room)]:
                    self.snapshots.add(blob)
                whole, present = self.snapshot_room >= len(blobs), dict(self.snapshots.messages.values())
                return events.SnapshotOutcome(whole, not whole, frozenset(present))
            case events.Compact():
                self.journal.keep(lambda at, _: at >= operation.journal)
                self.submissions.keep(lambda at, _: at >= operation.submissions)
                self.snapshots.keep(lambda _, blob: blob[0] not in operation.snapshots)
            case events.Trim():
                for name in operation.objects:
                    self.chunks.pop((operation.token, name), None)
                self.results.keep(
                    lambda at, batch: batch.token != operation.token or at > operation.through_seq
                )
            case events.ListStore():
                return frozenset(batch.token for batch in self.results.messages.values()), frozenset(
                    self.objects
                )
            case events.Purge():
                self.results.keep(lambda _, batch: batch.token not in operation.results)
                self.objects = {
                    token: each for token, each in self.objects.items() if token not in operation.objects
                }
            case _:
                assert isinstance(operation, events.SizeStore), operation
        return None

    def fence_admits(self, append: Append) -> bool:
        return append.after == self.journal.last

    def tail(self) -> JournalTail:
        last = self.journal.messages.get(self.journal.last)
        return JournalTail(self.journal.last, last.id if last else "")

    def backup(self) -> dict[str, Stream]:
        streams = {name: getattr(self, name) for name in self.STREAMS}
        return {name: Stream(copy.copy(each.messages), each.last) for name, each in streams.items()}

    def restore(self, streams: dict[str, Stream]) -> None:
        for name, stream in streams.items():
            setattr(self, name, Stream(copy.copy(stream.messages), stream.last))
