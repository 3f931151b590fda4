"""What goes into the leader's state machine, and what comes out."""

from dataclasses import dataclass
from typing import Any

from meshd.base.effects import Log, Publish
from meshd.leader.answers.plans import PagePlan, RunsPlan
from meshd_protocol.api import JobRequest, Request
from meshd_protocol.errors import MeshdError
from meshd_protocol.journal import Admitted
from meshd_protocol.messages import Beacon, Busy, Heartbeat, Inventory, Perf, Sized
from meshd_protocol.results import ResultBatch


@dataclass(frozen=True)
class Tick:
    """The time that the machine asked to be woken at has come."""


@dataclass(frozen=True)
class Submitted:
    """The next message of the submissions stream, checked and with its long inputs stored."""

    admitted: Admitted
    size: int


@dataclass(frozen=True)
class ResultRead:
    """The next message of the results stream. `batch` is None when it is not a batch."""

    seq: int
    batch: ResultBatch | None


@dataclass(frozen=True)
class CaughtUp:
    """Every result that was stored before the last `CatchUp` has been delivered."""


@dataclass(frozen=True)
class Appended:
    """Only a clean acknowledgement is `stored`. A refusal, a duplicate or a time-out proves nothing."""

    stored: bool


@dataclass(frozen=True)
class Tail:
    """The journal's last message."""

    seq: int
    id: str


@dataclass(frozen=True)
class Inspected:
    tail: Tail | None


@dataclass(frozen=True)
class SnapshotSaved:
    """`present` names every blob that the snapshots stream holds a chunk of, after the try."""

    whole: bool
    present: frozenset[str]


@dataclass(frozen=True)
class StoreSized:
    """The room of the stream that has the most."""

    largest: int


@dataclass(frozen=True)
class Delivered:
    """A reader has been sent the last page of a job's results."""

    job: int


@dataclass(frozen=True)
class SnapshotsLost:
    """The snapshots stream was deleted, and has been made anew."""


@dataclass(frozen=True)
class Surveyed:
    """The tokens that results and objects are stored under."""

    results: frozenset[str]
    objects: frozenset[str]


class Receipt(JobRequest):
    """The shell's own request for the status that it answers a submission with."""


@dataclass(frozen=True)
class Asked:
    ticket: int
    request: Request


Event = (
    Tick
    | Beacon
    | Heartbeat
    | Busy
    | Inventory
    | Perf
    | Sized
    | Submitted
    | ResultRead
    | CaughtUp
    | Appended
    | Inspected
    | SnapshotSaved
    | StoreSized
    | Delivered
    | SnapshotsLost
    | Surveyed
    | Asked
)


@dataclass(frozen=True)
class Append:
    """Append behind the fence, then answer with `Appended`."""

    after: int
    id: str
    data: bytes


@dataclass(frozen=True)
class Inspect:
    """Read the journal's last message, then answer with `Inspected`."""


@dataclass(frozen=True)
class CatchUp:
    """Deliver the results stream up to its present end, then answer with `CaughtUp`."""


@dataclass(frozen=True)
class SaveSnapshot:
    """Store each under its name, then answer with `SnapshotSaved`."""

    blobs: dict[str, bytes]


@dataclass(frozen=True)
class Compact:
    """Drop what an acknowledged snapshot holds: everything before these sequences, and these older blobs."""

    journal: int
    submissions: int
    snapshots: frozenset[str]


@dataclass(frozen=True)
class Survey:
    """List what is stored, then answer with `Surveyed`."""


@dataclass(frozen=True)
class Purge:
    results: frozenset[str]
    objects: frozenset[str]


@dataclass(frozen=True)
class Trim:
    """Drop a service's batches up to this sequence, and the objects that held their bodies."""

    token: str
    through_seq: int
    objects: tuple[str, ...]


@dataclass(frozen=True)
class Announce:
    """Publish this `JobEvent` as JSON, on its job's `events` subject."""

    event: dict[str, Any]


Answer = dict[str, Any] | PagePlan | RunsPlan | MeshdError


@dataclass(frozen=True)
class Reply:
    ticket: int
    answer: Answer


@dataclass(frozen=True)
class StepDown:
    """With `outranked_by`, campaign again at once, for an epoch above that number."""

    why: str
    outranked_by: int | None = None


Effect = (
    Publish
    | Log
    | Append
    | Inspect
    | CatchUp
    | SaveSnapshot
    | Compact
    | Survey
    | Purge
    | Trim
    | Announce
    | Reply
    | StepDown
)
