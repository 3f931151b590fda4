"""What goes into the leader's state machine, and what comes out.

Events go in. Effects come out, and are of two kinds. An output is sent and forgotten. An operation is work
on the store, which the host answers exactly once, with its result or with a `MeshdError`.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from meshd.base.effects import Log, Publish, Tick
from meshd.leader.log.indexes import Trace
from meshd.leader.log.writer import Append, Inspect, StepDown
from meshd_protocol.answers import JobStatus
from meshd_protocol.api import Request
from meshd_protocol.chunks import AppendedChunk, Chunk
from meshd_protocol.errors import MeshdError
from meshd_protocol.job import JobDocument
from meshd_protocol.journal import Admitted, Snapshotted
from meshd_protocol.messages import Beacon, Busy, FolderAnswer, Heartbeat, Inventory, LoginsHeld, Perf, Sized
from meshd_protocol.ranges import Indexes, Ranges
from meshd_protocol.results import ResultBatch

ItemState = Literal["queued", "succeeded", "failed", "unfinished"]


@dataclass(frozen=True)
class PageSource:
    """Where some items' records are: at a results sequence, or in a batch that no member wrote."""

    items: Ranges
    place: int | ResultBatch


@dataclass(frozen=True)
class PagePlan:
    """A page of results. The runtime may send fewer items than are named here."""

    token: str
    lineage: list[str]
    array: str | None
    indexes: Indexes
    sources: list[PageSource]
    delivered: Ranges
    # Whether these are the last records that the job will ever have.
    final: bool
    status: JobStatus


@dataclass(frozen=True)
class ItemPlan:
    """One item's state, and the traces of its runs."""

    position: int
    index: int
    state: ItemState
    traces: list[Trace]
    # The attempt that runs, or will. Every earlier one is over.
    attempt: int


@dataclass(frozen=True)
class RunsPlan:
    """Where the runs of a job, or of one `item` of it, are to be found."""

    admitted: Admitted
    document: JobDocument
    total: int
    item: ItemPlan | None
    # Where the item's input is, if it was appended and is still stored.
    appended: AppendedChunk | None
    first_seq: int
    last_seq: int
    # Members that may be running them now.
    holders: list[str]
    # The leases whose batches may still come. None while a new leader does not know.
    leases: frozenset[str] | None
    # Whether there will never be another run.
    final: bool

    @property
    def tokens(self) -> tuple[str, ...]:
        return self.admitted.token, *self.admitted.lineage


@dataclass(frozen=True)
class ObjectsPlan:
    """The tokens that a job's files and checkpoints are under: its own, then those of the jobs it retries."""

    tokens: tuple[str, ...]


@dataclass(frozen=True)
class ItemsPlan:
    """Some items, and all of their runs, oldest first. The numbers are positions."""

    admitted: Admitted
    document: JobDocument
    items: Ranges
    traces: list[tuple[Ranges, Trace]]
    lost_seconds: list[tuple[int, float]]
    # The member that each is running on.
    running: dict[int, str]
    settled: Ranges
    failed: Ranges
    # Why items failed that have no batch to say so.
    causes: list[tuple[Ranges, str]]
    final: bool
    next: int | None


@dataclass(frozen=True)
class InputsPlan:
    """The items whose inputs are asked for, all in one stored chunk, and where the next page begins."""

    admitted: Admitted
    document: JobDocument
    items: Ranges
    next: int | None


Plan = PagePlan | RunsPlan | ObjectsPlan | InputsPlan | ItemsPlan


# Operations of a campaign.


@dataclass(frozen=True)
class ReadJournal:
    """Gives every `JournalMessage`, and the stream's last sequence."""


@dataclass(frozen=True)
class ReadSnapshot:
    """Gives the bytes of a snapshot, and then of each of its parts. The journal ended at `journal_seq`."""

    snapshot: Snapshotted
    journal_seq: int


@dataclass(frozen=True)
class ReadResults:
    """Passes each message after a sequence to `fold`. Gives the stream's last sequence."""

    after: int
    fold: Callable[[int, ResultBatch | None], None]


@dataclass(frozen=True)
class CountSubmissions:
    """Gives the last sequence of the submissions stream."""


@dataclass(frozen=True)
class SizeStore:
    """Sets a limit on each stream that has none. Gives the room that one job may take, if it is known."""


# Operations of a leader, beside the journal's `Append` and `Inspect`.


@dataclass(frozen=True)
class CatchUpResults:
    """Ends once every result that is stored now has been delivered. It never fails."""


@dataclass(frozen=True)
class CatchUpSubmissions:
    """Gives the sequence of the last submission delivered, once all that are stored now have been."""


@dataclass(frozen=True)
class StoreSubmission:
    """Appends a job to the submissions stream. Gives its sequence, which is the job's id."""

    data: bytes
    message_id: str | None
    retry_of: str | None
    caller: str | None = None


@dataclass(frozen=True)
class StoreInputs:
    """Stores a job's inputs as a new upload. Gives the upload's token."""

    chunks: list[Chunk]


@dataclass(frozen=True)
class StoreChunks:
    """Stores each piece of appended inputs as an object of that name, under a job's token."""

    token: str
    named: dict[str, bytes]


@dataclass(frozen=True)
class FindUploads:
    """Gives the size of each of `contents` that is stored whole, and the names of the chunks of `upload`."""

    contents: tuple[str, ...]
    upload: str | None


@dataclass(frozen=True)
class ReadOwnFiles:
    """Reads the upload that a `send_each` names. Gives the place of each SHA-256 in it, for errors."""

    token: str
    size: int


@dataclass(frozen=True)
class NewPassword:
    """Gives a random password."""


@dataclass(frozen=True)
class SaveSnapshot:
    """Stores each blob under its name. Gives a `SnapshotOutcome`."""

    blobs: dict[str, bytes]


@dataclass(frozen=True)
class SnapshotOutcome:
    whole: bool = False
    # The store answered, and would not take it.
    refused: bool = False
    # Every name that the stream has.
    present: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Compact:
    """Drops what a recorded snapshot replaces: everything before these sequences, and these older blobs."""

    journal: int
    submissions: int
    snapshots: frozenset[str]


@dataclass(frozen=True)
class Trim:
    """Drops the batches of a job that runs on, up to this sequence, and these objects of its."""

    token: str
    through_seq: int
    objects: tuple[str, ...]


@dataclass(frozen=True)
class ListStore:
    """Gives the set of tokens that results are stored under, and the set that objects are."""


@dataclass(frozen=True)
class Purge:
    """Deletes all that is stored under these tokens."""

    results: frozenset[str]
    objects: frozenset[str]


_Campaigning = ReadJournal | ReadSnapshot | ReadResults | CountSubmissions | SizeStore
_Admitting = CatchUpSubmissions | StoreSubmission | StoreInputs | StoreChunks | FindUploads | ReadOwnFiles
_Tidying = SaveSnapshot | Compact | Trim | ListStore | Purge
Operation = Append | Inspect | CatchUpResults | NewPassword | _Campaigning | _Admitting | _Tidying

# Outputs.

Answer = dict[str, Any] | Plan | MeshdError


@dataclass(frozen=True)
class Reply:
    """Answers the `Asked` with this ticket."""

    ticket: int
    answer: Answer


@dataclass(frozen=True)
class Announce:
    """Publishes this `JobEvent` as JSON, on its job's `events` subject, and to each of `listeners`."""

    event: dict[str, Any]
    listeners: tuple[str, ...] = ()


@dataclass(frozen=True)
class ReadyForSubmission:
    """Every submission so far has been admitted or rejected. A host that waits for this bounds memory."""


@dataclass(frozen=True)
class AdoptionOver:
    """A new leader has heard of every member's leases, or has waited long enough."""


Output = Publish | Log | Reply | Announce | ReadyForSubmission | AdoptionOver
Effect = Operation | Output | StepDown

# Events.


@dataclass(frozen=True)
class Completed:
    operation: Operation
    result: Any


@dataclass(frozen=True)
class SubmissionRead:
    """The next message of the submissions stream. The host makes up the job's random `token`."""

    seq: int
    data: bytes
    time: float
    token: str
    retry_of: str | None = None
    message_id: str | None = None
    # The stream has not dropped repeats of the message id, so the leader has to.
    may_repeat: bool = False
    caller: str | None = None
    # Random too, and kept only if the job is a service.
    secret: str | None = None


@dataclass(frozen=True)
class ResultRead:
    """The next message of the results stream. `batch` is None when it is not a batch."""

    seq: int
    batch: ResultBatch | None


@dataclass(frozen=True)
class Submit:
    """A request to check a job document and store it."""

    data: bytes


@dataclass(frozen=True)
class BeginUpload:
    """A request to write under a token. Unless it is refused, `UploadEnded` must follow."""

    token: str
    # Of a file. None for inputs.
    size: int | None = None
    # The bytes of the inputs that come with this request.
    added: int = 0


@dataclass(frozen=True)
class Asked:
    """A client's request. A repeat of it has the same `message_id`. The bus has verified `caller`."""

    ticket: int
    request: Request | Submit | BeginUpload
    message_id: str | None = None
    caller: str | None = None


@dataclass(frozen=True)
class UploadEnded:
    """`whole` says that the client is being told that the store has all of its file."""

    token: str
    whole: bool = False
    message_id: str | None = None


@dataclass(frozen=True)
class Delivered:
    """A reader has been sent the last page of a job's results."""

    job: int


@dataclass(frozen=True)
class StoreSized:
    """The streams have grown, and one job may now take this much."""

    room: int


@dataclass(frozen=True)
class SnapshotsLost:
    """The snapshots stream was deleted, and has been made anew."""


@dataclass(frozen=True)
class ReplicaElected:
    """Another server now answers for a stream. It may still hold what was deleted while it was away."""


@dataclass(frozen=True)
class Resign:
    """The daemon is stopping. The leader may take `within` seconds to journal its own member's leaving."""

    within: float


Report = Beacon | Heartbeat | Busy | Inventory | Perf | Sized | FolderAnswer | LoginsHeld
_FromStore = Completed | SubmissionRead | ResultRead | StoreSized | SnapshotsLost | ReplicaElected
Event = Tick | Report | _FromStore | Asked | UploadEnded | Delivered | Resign


def checksum(data: bytes, message_id: str | None) -> int:
    """Tells submissions apart as the stream does, by their message id if they have one."""
    return zlib.crc32(message_id.strip().encode(errors="replace") if message_id else data)
