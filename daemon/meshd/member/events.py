"""What goes into the member's state machine, and what comes out."""

from dataclasses import dataclass

from meshd.effects import Log, Publish
from meshd_protocol.job import JobDocument
from meshd_protocol.messages import Availability, Beacon, Grant, Load, Orders, Refusal
from meshd_protocol.ranges import NOTHING, Ranges
from meshd_protocol.results import ResultBatch


@dataclass(frozen=True)
class Tick:
    """The time that the machine asked to be woken at has come."""


@dataclass(frozen=True)
class Sensed:
    availability: Availability
    load: Load
    warm: list[str]


@dataclass(frozen=True)
class Progress:
    """Word from a slot. Once it has `ended`, its processes are gone and what is left was not run."""

    lease: str
    batches: tuple[ResultBatch, ...] = ()
    unstarted: Ranges = NOTHING
    overran: bool = False
    ended: bool = False
    refusal: Refusal | None = None


@dataclass(frozen=True)
class Stored:
    seq: int


@dataclass(frozen=True)
class NotStored:
    """`full` names the stream that has no room. Without it, the outcome is unknown."""

    full: str | None = None


@dataclass(frozen=True)
class Leave:
    """The daemon is stopping."""


Event = Tick | Beacon | Orders | Sensed | Progress | Stored | NotStored | Leave


@dataclass(frozen=True)
class Run:
    """Run the lease and report `Progress` until it has ended. No process may outlive `expires`."""

    grant: Grant
    job: JobDocument
    expires: float | None


@dataclass(frozen=True)
class Extend:
    lease: str
    expires: float


@dataclass(frozen=True)
class Stop:
    lease: str
    grace: float


@dataclass(frozen=True)
class Store:
    """Append the batch to the results stream, then answer with `Stored` or `NotStored`."""

    batch: ResultBatch


@dataclass(frozen=True)
class Exit:
    """With `error`, the daemon cannot be a member. Without, it has left."""

    error: str | None = None


Effect = Publish | Log | Run | Extend | Stop | Store | Exit
