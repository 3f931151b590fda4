"""The events that go into the member's state machine, and the effects that come out."""

from dataclasses import dataclass
from typing import Literal

from meshd.base.effects import Log, Publish, Tick
from meshd.member.core.workloads import WorkloadRules, rules_for
from meshd.member.devices.survey import Survey
from meshd_protocol.fleet import Device
from meshd_protocol.job import JobDocument
from meshd_protocol.messages import Availability, Beacon, Grant, Load, Orders, Refusal, Transfer
from meshd_protocol.ranges import NOTHING, Ranges
from meshd_protocol.results import ResultBatch


@dataclass(frozen=True)
class Sensed:
    """The owner's policy has decided on an `action` for running items. `grace` caps an evicted job's own."""

    availability: Availability
    load: Load
    warm: list[str]
    action: Literal["run", "freeze", "evict"] = "run"
    grace: float = 10


@dataclass(frozen=True)
class Probed:
    survey: Survey


@dataclass(frozen=True)
class Addressed:
    """The member's address is known: the configured one, or else its end of the bus connection."""

    address: str


@dataclass(frozen=True)
class ModelsCached:
    models: list[str]


@dataclass(frozen=True)
class Progress:
    """A running lease's report. Once it has `ended`, its processes are gone and the rest was not run."""

    lease: str
    batches: tuple[ResultBatch, ...] = ()
    unstarted: Ranges = NOTHING
    overran: bool = False
    ended: bool = False
    refusal: Refusal | None = None
    # What had started when the lease was stopped.
    evicted: Ranges = NOTHING
    # Said when they change: whether a replica's port answers, and whether nobody has called it for long.
    ready: bool | None = None
    idle: bool | None = None


@dataclass(frozen=True)
class Stored:
    seq: int


@dataclass(frozen=True)
class NotStored:
    """A batch's append failed. `full` names the stream with no room; without it the outcome is unknown."""

    full: str | None = None


@dataclass(frozen=True)
class Transferring:
    transfers: list[Transfer]


@dataclass(frozen=True)
class Shed:
    """The machine is short of memory, and this lease has to be evicted."""

    lease: str
    grace: float


@dataclass(frozen=True)
class Leave:
    """The daemon is stopping."""


@dataclass(frozen=True)
class Finish:
    """The daemon is about to be restarted, and takes no new work for this long."""

    seconds: float


_FromMachine = Sensed | Probed | Addressed | ModelsCached | Shed | Leave | Finish
Event = Tick | Beacon | Orders | _FromMachine | Progress | Stored | NotStored | Transferring


@dataclass(frozen=True)
class Run:
    """Run the lease and report `Progress` until it has ended. No process may outlive `expires`."""

    grant: Grant
    job: JobDocument
    expires: float | None
    # What it has claimed, in the claim's order, and every device of the machine.
    devices: tuple[Device, ...] = ()
    present: tuple[Device, ...] = ()

    @property
    def rules(self) -> WorkloadRules:
        return rules_for(self.job, self.grant.lease.part)


@dataclass(frozen=True)
class Extend:
    lease: str
    expires: float


@dataclass(frozen=True)
class Stop:
    """Thaw the lease if it is frozen, and stop its processes. It comes again only to shorten the grace."""

    lease: str
    grace: float


@dataclass(frozen=True)
class Discard:
    """A stopped lease's job is ending, so what the lease has left need not wait for the store."""

    lease: str


@dataclass(frozen=True)
class Freeze:
    lease: str
    frozen: bool


@dataclass(frozen=True)
class Vacate:
    """End the idle runners that have used any of these devices, named by key: they may hold its memory."""

    devices: frozenset[str]


@dataclass(frozen=True)
class JobsEnded:
    """End the idle runners that only these jobs, named by token, could use."""

    tokens: frozenset[str]


@dataclass(frozen=True)
class StoreBatch:
    """Append the batch to the results stream, then answer with `Stored` or `NotStored`."""

    batch: ResultBatch


@dataclass(frozen=True)
class Exit:
    """End the member. With `error`, the daemon cannot be a member. Without, it has left the fleet."""

    error: str | None = None


Effect = Publish | Log | Run | Extend | Stop | Discard | Freeze | Vacate | JobsEnded | StoreBatch | Exit
