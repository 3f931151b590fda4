"""The messages between members and the leader.

Any of these can be lost, repeated or late. Each one carries state, not a change to it, so the next
repairs the last.
"""

import hashlib
from functools import cached_property
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from meshd_protocol import codec
from meshd_protocol.chunks import AppendedChunk
from meshd_protocol.fleet import Device, Pick
from meshd_protocol.limits import GIB, KIB
from meshd_protocol.membership import PasswordHash
from meshd_protocol.models import Count, Message, Name, Share, Token, WireModel
from meshd_protocol.people import PersonName
from meshd_protocol.placement import Candidate, ModelSpec
from meshd_protocol.ranges import Ranges
from meshd_protocol.resources import Arch, Claim, Part, Peer, Port
from meshd_protocol.units import format_size


class _FastCompared(WireModel):
    """A model with quick `==` and `hash`. These are compared for every message, and pydantic's are slow."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))


class Epoch(_FastCompared):
    """One leader's term. The token tells apart two that got one number from a wiped or rolled-back store."""

    number: Count
    token: Token


class Incarnation(_FastCompared):
    """One start of one daemon. `id` and the count of starts are kept in its state directory."""

    name: Name
    id: Token
    start: Count

    @property
    def label(self) -> str:
        return f"{self.id}.{self.start}"


class DeviceLoad(WireModel):
    """A device's changing figures. They stay out of the `Offer`, whose digest would change with them."""

    share: Share | None = None
    utilization: Share | None = None
    memory_used: Count | None = None
    others_memory: Count | None = None


class Load(WireModel):
    memory_available: Count | None = None
    others_cpu: Share | None = None
    cpu_pressure: Share | None = None
    memory_pressure: Share | None = None
    unknown_sensors: list[str] = Field(default_factory=list)


class Availability(WireModel):
    """Whether a member takes work. If busy, only work that no idle member can; if unavailable, none."""

    busy: str | None = None
    unavailable: str | None = None
    # By device key, why the owner keeps that device from the fleet.
    devices: dict[str, str] = Field(default_factory=dict)


class Offer(WireModel):
    """A member's inventory: the resources, programs and job fields that it offers to the fleet."""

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
    models: list[str] = Field(default_factory=list)
    devices: list[Device] = Field(default_factory=list)
    device_errors: dict[str, str] = Field(default_factory=dict)
    # The first and the last port that replicas and gangs may be given.
    ports: tuple[Port, Port] = (20000, 29999)
    electable: bool = True
    # Whether it runs each person's items under another account than its own.
    accounts: bool = False
    # Whether it is on the bus under a login that no other member has.
    own_login: bool = False

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(codec.encode(self)).hexdigest()[:16]


class Holding(WireModel):
    """A lease as its member holds it. `items` are those that have no acknowledged result yet."""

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
    # A replica's port answers.
    ready: bool = False
    # Nobody has called the replica for its job's `idle_after`.
    idle: bool = False
    # On the fleet's clock, so that a later leader knows how long it has run.
    granted_at: float | None = None

    @cached_property
    def id(self) -> str:
        return f"{self.epoch.token}-{self.number}"

    @property
    def age(self) -> tuple[int, int]:
        """A sort key for leases, in the order of their grants. Lower is older."""
        return self.epoch.number, self.number


class Refusal(WireModel):
    """Why a member cannot run a job: it lacks a path, or the program does not start."""

    job: Count
    token: Token
    kind: Literal["path", "start"]
    why: str
    # The path is the job's `cwd`.
    cwd: bool = False
    # Refusals and evictions share one counter. Each is repeated until `Orders.heard` reaches its number.
    number: Count = 0


class Eviction(WireModel):
    """Items that had started when their lease was stopped. Their next run is a restart."""

    job: Count
    token: Token
    items: Ranges
    # Set when the member stopped a gang's part of its own accord, before any revocation.
    gang: Token | None = None
    number: Count = 0


Doing = Literal["fetching", "storing", "saving", "preparing"]


class Transfer(WireModel):
    """The progress of one job's bytes in transit: its inputs and files, its results, or its checkpoints."""

    job: Count
    doing: Doing
    done: Count
    size: Count
    waits_for_room: bool = False

    def __str__(self) -> str:
        if self.doing == "preparing":
            return "preparing its Python environment"
        return f"{self.doing} {format_size(self.done)} of {format_size(self.size)}"


class FromMember(Message):
    topic: ClassVar[str]
    member: Incarnation


class Heartbeat(FromMember):
    """A member's periodic report. It proves that the member lives, and lists and renews its leases."""

    topic = "heartbeat"
    beat: Count
    epoch: Epoch | None = None
    # The last `Orders.serial` of this epoch that arrived. An earlier grant that is not listed is gone.
    serial: Count = 0
    # The last acknowledged result. The leader reads results up to it before it believes `leases`.
    results_seq: Count = 0
    leases: list[Holding] = Field(default_factory=list)
    refusals: list[Refusal] = Field(default_factory=list)
    evictions: list[Eviction] = Field(default_factory=list)
    availability: Availability = Field(default_factory=Availability)
    load: Load = Field(default_factory=Load)
    device_loads: dict[str, DeviceLoad] = Field(default_factory=dict)
    # The digest of its `Offer`.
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
    """Asks a member, on its `size` subject, to read the sizes of a model that the submitter does not have."""

    token: Token
    job: Count
    model: ModelSpec
    # It is read with the rights of this person's items.
    person: str | None = None
    hub_token: str | None = Field(None, repr=False)


class Sized(FromMember):
    """The answer to a `SizeRequest`: `model` with its sizes filled in, or else a `refusal`."""

    topic = "sized"
    token: Token
    job: Count
    model: ModelSpec | None = None
    refusal: Refusal | None = None


class FolderQuestion(Message):
    """Asks a member, on its `enter` subject, whether a person's items could run in a folder."""

    person: str | None = None
    folder: str


class FolderAnswer(FromMember):
    topic = "entered"
    question: FolderQuestion
    why_not: str | None = None


LOGINS_REPORT_SECONDS = 2


class Logins(Message):
    """Tells the bus's servers whom to let in: people, members, and machines that are invited."""

    passwords: dict[PersonName, Token] = Field(default_factory=dict, repr=False)
    members: dict[Name, PasswordHash] = Field(default_factory=dict, repr=False)
    invitations: dict[Token, PasswordHash] = Field(default_factory=dict, repr=False)
    # Whether the two logins of the servers' own configuration stay: that of people, and that of members.
    shared: bool = True
    shared_by_members: bool = True

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(codec.encode(self)).hexdigest()[:16]


class LoginsHeld(Message):
    """A server's report of the `Logins` that are in force there. `shared` if it has the shared login."""

    server: Token
    digest: Token
    shared: bool = False
    # Of every server of a bus that has several.
    urls: list[str] = Field(default_factory=list)


class Beacon(Message):
    """The leader's heartbeat. When it stops, the `successors` stand for election in that order."""

    epoch: Epoch
    leader: Incarnation
    # The leader's own clock. Only the leader reads it, when the bus echoes the beacon back.
    sent: float
    successors: list[str] = Field(default_factory=list)
    resigned: bool = False


class Grant(WireModel):
    """A new lease, with all that its member needs to run it but the job's document."""

    lease: Holding
    attempt: Count
    start: Count
    # The job's quota, which no one item's output, files or checkpoint may pass.
    quota: Count = 4 * GIB
    # Where the chunks that hold these items' inputs begin and end, when they were uploaded.
    chunks: list[Count] = Field(default_factory=list)
    # In their place, for inputs that were appended.
    appended: list[AppendedChunk] = Field(default_factory=list)
    # How long the lease may run before its unstarted items are handed back. None is the usual time.
    overrun: float | None = Field(None, gt=0)
    # The tokens of the jobs that this one retries, the latest first. Their checkpoints are its own.
    lineage: list[Token] = Field(default_factory=list)
    # The owners of those jobs, where they differ. Its sent files may be stored as theirs.
    uploaders: list[str] = Field(default_factory=list)
    # The id and the token of the job whose files its items take.
    earlier_stage: tuple[Count, Token] | None = None
    # In place of `needs.memory`, for an item that has outgrown that.
    memory: Count = 0
    # No member can enter the job's `cwd`, and the job does not need it.
    without_cwd: bool = False
    # Every part of the gang, by rank.
    peers: list[Peer] = Field(default_factory=list)
    # A model with its figures, and where it goes. Rank 0 is the main, and rank n its n-th subordinate.
    model: ModelSpec | None = None
    placement: Candidate | None = None
    # A service's secret, from which its key follows.
    secret: str = Field("", repr=False)


class Orders(Message):
    """The leader's grants and revocations for one member. Those that arrive after later ones are ignored."""

    epoch: Epoch
    to: Incarnation
    serial: Count
    grants: list[Grant] = Field(default_factory=list)
    # Packed job documents, by job token.
    specs: dict[str, bytes] = Field(default_factory=dict)
    revoke: list[str] = Field(default_factory=list)
    # The revoked leases whose job is ending. Their results need not wait for room in the store.
    discard: list[str] = Field(default_factory=list)
    # Acknowledges refusals and evictions up to this number.
    heard: Count = 0
    # Waiting parts whose whole gang now holds its claims.
    start: list[str] = Field(default_factory=list)
    # The `Heartbeat.beat` that this answers. `no_overlap` leases run for a lease period from its sending.
    answers: Count | None = None
    renew: list[str] = Field(default_factory=list)
    # Jobs that have ended, by token. A runner that can serve no other job is free to exit.
    ended: list[str] = Field(default_factory=list)
    resend_inventory: bool = False
    name_taken: bool = False


class Picks(Message):
    job: Count
    epoch: Epoch
    picks: list[Pick]


TAIL_BYTES = 512 * KIB
TAIL_RUNS = 256


class Offsets(WireModel):
    """How many bytes of one run's output a reader has already. `item` is a position.

    A live tail and the stored batch count alike, so a reader passes between them without repeating a byte.
    """

    lease: Token
    item: Count
    stdout: Count = 0
    stderr: Count = 0


class TailRequest(Message):
    """Asks a member, on its `tail` subject, for the output of running items. It replies with a `Tail`."""

    token: Token
    # None asks for every running item of the job.
    item: Count | None = None
    # A run that is not listed is read from 0.
    offsets: list[Offsets] = []
    # The limit on output, over all the runs in the reply.
    most_bytes: int = Field(TAIL_BYTES, ge=0, le=TAIL_BYTES)


class Output(WireModel):
    """A piece of a stream. It begins `at` the offset asked for, or later if the member has dropped bytes."""

    at: Count = 0
    data: bytes = b""
    # Where the stream ends for now.
    end: Count = 0


class LiveRun(WireModel):
    lease: Token
    item: Count
    attempt: Count
    rank: Count | None = None
    seconds: float = Field(0, ge=0)
    arguments: list[str] | None = None
    directory: str | None = None
    devices: list[str] = []
    peak_memory: Count | None = None
    stdout: Output = Field(default_factory=Output)
    stderr: Output = Field(default_factory=Output)


class Tail(Message):
    """The answer to a `TailRequest`: items that are running now, and at most `TAIL_RUNS` of them."""

    runs: list[LiveRun] = []
