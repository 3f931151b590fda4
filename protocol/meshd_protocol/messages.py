"""What members and the leader tell each other.

Any of these can be lost, repeated or late. Each one carries state, not a change to it, so the next
repairs the last.
"""

import hashlib
from functools import cached_property
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from meshd_protocol import codec
from meshd_protocol.claims import Claim, Part, Peer, Port
from meshd_protocol.fleet import Device, Pick
from meshd_protocol.limits import GIB
from meshd_protocol.models import Count, Message, Name, Share, Token, Wire
from meshd_protocol.needs import Arch
from meshd_protocol.placement import Candidate, ModelSpec
from meshd_protocol.ranges import Ranges
from meshd_protocol.units import format_size


class _Identity(Wire):
    """It is compared several times for every message, and pydantic's own way is slow."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))


class Epoch(_Identity):
    """The token tells apart two epochs that got one number from a wiped or rolled-back store."""

    number: Count
    token: Token


class Incarnation(_Identity):
    """One start of one daemon. `id` lives in its state directory."""

    name: Name
    id: Token
    start: Count

    @property
    def label(self) -> str:
        return f"{self.id}.{self.start}"


class DeviceLoad(Wire):
    """The figures of a device that move. They stay out of the `Offer`, whose digest would move with them."""

    share: Share | None = None
    utilization: Share | None = None
    memory_used: Count | None = None
    others_memory: Count | None = None


class Load(Wire):
    memory_available: Count | None = None
    others_cpu: Share | None = None
    cpu_pressure: Share | None = None
    memory_pressure: Share | None = None
    unknown_sensors: list[str] = Field(default_factory=list)


class Availability(Wire):
    """A busy member takes work that no idle member can. An unavailable one takes none."""

    busy: str | None = None
    unavailable: str | None = None
    # By device key, why the owner keeps that device from the fleet.
    devices: dict[str, str] = Field(default_factory=dict)


class Offer(Wire):
    """What a machine brings to the fleet."""

    version: str
    job_fields: list[str]
    address: str | None = None
    arch: Arch
    cpus: float = Field(ge=0, le=1e6)
    memory: Count
    labels: dict[str, str] = Field(default_factory=dict)
    allow_adhoc: bool = False
    programs: list[str] = Field(default_factory=list)
    engines: list[str] = Field(default_factory=list)
    rpc: bool = False
    devices: list[Device] = Field(default_factory=list)
    device_errors: dict[str, str] = Field(default_factory=dict)
    # The first and the last port that replicas and gangs may be given.
    ports: tuple[Port, Port] = (20000, 29999)
    electable: bool = True

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(codec.encode(self)).hexdigest()[:16]


class Holding(Wire):
    """A lease as its holder sees it: `items` have no acknowledged result yet."""

    epoch: Epoch
    number: Count
    job: Count
    token: Token
    slot: Token
    items: Ranges
    # None claims the CPUs and memory of the job's `needs`, and nothing else.
    claim: Claim | None = None
    part: Part | None = None
    # A gang's part holds its claim and does not run until `Orders.start` names it.
    waiting: bool = False
    # A replica's port has answered.
    ready: bool = False

    @cached_property
    def id(self) -> str:
        return f"{self.epoch.token}-{self.number}"

    @property
    def age(self) -> tuple[int, int]:
        """Lower is older."""
        return self.epoch.number, self.number


class Refusal(Wire):
    """Why a member cannot run a job: it lacks a path, or the program does not start."""

    job: Count
    token: Token
    kind: Literal["path", "start"]
    why: str
    # Refusals and evictions are counted together. Each is repeated until `Orders.heard` reaches it.
    number: Count = 0


class Eviction(Wire):
    """Items that had started when their lease was stopped. Their next run is a restart."""

    job: Count
    token: Token
    items: Ranges
    # Set when the member stopped a gang's part of its own accord, before any revocation.
    gang: Token | None = None
    number: Count = 0


Doing = Literal["fetching", "storing", "saving"]


class Transfer(Wire):
    """Bytes of one job on their way: its inputs and files, its results, or its checkpoints."""

    job: Count
    doing: Doing
    done: Count
    size: Count
    waits_for_room: bool = False

    def __str__(self) -> str:
        return f"{self.doing} {format_size(self.done)} of {format_size(self.size)}"


class FromMember(Message):
    topic: ClassVar[str]
    member: Incarnation


class Heartbeat(FromMember):
    topic = "heartbeat"
    beat: Count
    epoch: Epoch | None = None
    # The last `Orders.serial` of this epoch that arrived. An earlier grant that is not listed is gone.
    serial: Count = 0
    # The last acknowledged result. The leader reads up to it before it believes `leases`.
    results_seq: Count = 0
    leases: list[Holding] = Field(default_factory=list)
    refusals: list[Refusal] = Field(default_factory=list)
    evictions: list[Eviction] = Field(default_factory=list)
    availability: Availability = Field(default_factory=Availability)
    load: Load = Field(default_factory=Load)
    device_loads: dict[str, DeviceLoad] = Field(default_factory=dict)
    inventory: str
    warm: list[str] = Field(default_factory=list)
    transfers: list[Transfer] = Field(default_factory=list)
    leaving: bool = False


class Busy(FromMember):
    topic = "busy"
    availability: Availability


class Inventory(FromMember):
    topic = "inventory"
    digest: str
    offer: Offer


class Perf(FromMember):
    topic = "perf"
    item_seconds: dict[str, Annotated[float, Field(gt=0)]]


class SizeRequest(Message):
    """From the leader, on a member's `size` subject: the model is not on the submitter's machine."""

    token: Token
    job: Count
    model: ModelSpec


class Sized(FromMember):
    """`model` has its figures filled in. Without it, `refusal` says why."""

    topic = "sized"
    token: Token
    job: Count
    model: ModelSpec | None = None
    refusal: Refusal | None = None


class Beacon(Message):
    epoch: Epoch
    leader: Incarnation
    # The leader's own clock. Only the leader reads it, when the bus echoes the beacon back.
    sent: float
    successors: list[str] = Field(default_factory=list)
    resigned: bool = False


class Grant(Wire):
    lease: Holding
    attempt: Count
    start: Count
    # The job's quota, which no one item's output, files or checkpoint may pass.
    quota: Count = 4 * GIB
    # Where the chunks that hold these items' inputs begin and end, when they were uploaded.
    chunks: list[Count] = Field(default_factory=list)
    # How long the lease may run before its unstarted items are handed back. None is the usual time.
    overrun: float | None = Field(None, gt=0)
    # The tokens of the jobs that this one retries, the latest first. Their checkpoints are its own.
    lineage: list[Token] = Field(default_factory=list)
    # Every part of the gang, by rank.
    peers: list[Peer] = Field(default_factory=list)
    # A model with its figures, and where it goes. Rank 0 is the main, and rank n its n-th subordinate.
    model: ModelSpec | None = None
    placement: Candidate | None = None


class Orders(Message):
    """From the leader to one member. Orders that arrive after later ones are ignored."""

    epoch: Epoch
    to: Incarnation
    serial: Count
    grants: list[Grant] = Field(default_factory=list)
    # Packed job documents, by job token.
    specs: dict[str, bytes] = Field(default_factory=dict)
    revoke: list[str] = Field(default_factory=list)
    # Those of them whose job is ending. Nothing of theirs waits for room in the store.
    discard: list[str] = Field(default_factory=list)
    # The number of the last refusal or eviction that the leader has taken in.
    heard: Count = 0
    # Waiting parts whose whole gang now holds its claims.
    start: list[str] = Field(default_factory=list)
    # `no_overlap` leases, granted or renewed, run for a lease period from when this beat was sent.
    answers: Count | None = None
    renew: list[str] = Field(default_factory=list)
    # Jobs that have ended, by token. A runner that can serve no other is free to exit.
    ended: list[str] = Field(default_factory=list)
    resend_inventory: bool = False
    name_taken: bool = False


class Picks(Message):
    job: Count
    epoch: Epoch
    picks: list[Pick]
