"""The journal's records: every decision that has to outlive its leader, as in a write-ahead log.

The durable state is rebuilt by replaying these records and the results stream together. A record's `at` is
the results sequence that the leader had applied when it decided, so every replay interleaves them alike.
"""

from typing import Annotated, Literal

from pydantic import Field

from meshd_protocol.chunks import AppendedChunk
from meshd_protocol.job import JobState
from meshd_protocol.membership import Invitation, MemberLogins, PasswordHash
from meshd_protocol.messages import Epoch, Holding, Incarnation
from meshd_protocol.models import Count, Token, WireModel
from meshd_protocol.people import Person
from meshd_protocol.ranges import Ranges

# Raise it for any change that an older daemon would replay differently: that daemon then does not lead.
STORE_VERSION = 2


class Elected(WireModel):
    """A leader opens an epoch. A cursor below the replayed one means that its stream was rolled back."""

    kind: Literal["elected"] = "elected"
    leader: Incarnation
    submissions_seq: Count


class Admitted(WireModel):
    """A job was submitted. `spec` is its packed document; with `rejected`, it was refused for that reason."""

    kind: Literal["admitted"] = "admitted"
    job: Count
    token: Token
    # Of a service. Its key follows from it.
    secret: Token | None = Field(None, repr=False)
    submitted_at: float
    # Of its submission. A bus that has lost messages gives their ids to other submissions.
    checksum: int | None = None
    spec: bytes = b""
    total: Count = 0
    upload: Token | None = None
    chunks: list[Count] = Field(default_factory=list)
    key: str | None = None
    rejected: str | None = None
    # The verified submitter, or empty for a caller in the daemons' account. Format 1 has no people: None.
    owner: str | None = None
    warning: str | None = None
    # By token, the size of the uploads and earlier results that it keeps in the store. Only with an owner.
    sizes: dict[Token, Count] = Field(default_factory=dict)
    # The owners of the jobs that it retries, where those differ from its own. It may use their files.
    uploaders: list[str] = Field(default_factory=list)
    # The tokens of the contents of `send` and `stdin`.
    sent: list[Token] = Field(default_factory=list)
    # The ended job whose successes this one inherits.
    retry_of: Count | None = None
    # The tokens of the jobs that this one retries, the latest first.
    lineage: list[Token] = Field(default_factory=list)
    # The latest retry of the job whose files it takes.
    earlier_stage: Count | None = None
    # By token, the size of each upload that `send_each` names.
    own_files: dict[Token, Count] = Field(default_factory=dict)


class Aliased(WireModel):
    """A submission repeated the idempotency key of `job`, so its id, `alias`, names that job too."""

    kind: Literal["aliased"] = "aliased"
    alias: Count
    job: Count


class Appended(WireModel):
    """Items were added to an `open` job. `contents` has the sizes of the uploads that they name, by token."""

    kind: Literal["appended"] = "appended"
    job: Count
    chunks: list[AppendedChunk]
    key: str | None = None
    contents: dict[Token, Count] = Field(default_factory=dict)
    # Those of them that stay for as long as the job does.
    kept: list[Token] = Field(default_factory=list)


class Closed(WireModel):
    kind: Literal["closed"] = "closed"
    job: Count


class Discarded(WireModel):
    """The reader of an `open` job has taken these items' records. The next snapshot frees their room."""

    kind: Literal["discarded"] = "discarded"
    job: Count
    items: Ranges


class Stopped(WireModel):
    """The job takes no more leases, and ends in `state` once its items have stopped."""

    kind: Literal["stopped"] = "stopped"
    job: Count
    state: JobState
    reason: str | None = None
    # Its earlier stage is the cause, so a retry of that runs this job again too.
    held_up: bool = False


class Dropped(WireModel):
    """These items fail without a run: they were cancelled, or are `held_up` by an earlier stage."""

    kind: Literal["dropped"] = "dropped"
    job: Count
    items: Ranges
    why: str
    held_up: bool = False


class Held(WireModel):
    """No item of the job starts while it is held. `by` is someone other than its owner."""

    kind: Literal["held"] = "held"
    job: Count
    held: bool
    by: str | None = None


class Idled(WireModel):
    """A service has stopped its replicas because nobody calls it, or has been called again."""

    kind: Literal["idled"] = "idled"
    job: Count
    idle: bool


class Updated(WireModel):
    """The job's document was changed in what only the leader reads."""

    kind: Literal["updated"] = "updated"
    job: Count
    spec: bytes


class Ended(WireModel):
    """The job's one final state. Results after this record's `at` are ignored."""

    kind: Literal["ended"] = "ended"
    job: Count
    state: JobState
    reason: str | None = None


class Attendance(WireModel):
    """The client of an attached job has fallen silent, or is back. No item starts while it is away."""

    kind: Literal["attendance"] = "attendance"
    job: Count
    present: bool


class Forgotten(WireModel):
    kind: Literal["forgotten"] = "forgotten"
    job: Count


class Fetched(WireModel):
    """These jobs' results have been read to their end, so they need not last for the whole retention."""

    kind: Literal["fetched"] = "fetched"
    jobs: list[Count]


class Emptied(WireModel):
    """All that a job has stored is deleted. Its status stays."""

    kind: Literal["emptied"] = "emptied"
    job: Count


class Joined(WireModel):
    kind: Literal["joined"] = "joined"
    member: Incarnation


class UnreportedRun(WireModel):
    """A run that has no result, as far as it had got."""

    job: Count
    lease: str
    position: Count
    seconds: float
    # How long before the record it was last known to run.
    age: float = 0
    millicpus: Count
    device_millis: Count


class Lost(WireModel):
    """A member left or fell silent. `running` names, by job, the items that may have taken it down."""

    kind: Literal["lost"] = "lost"
    member: str
    running: dict[int, Ranges] = {}
    # Those of them that had run for so long that a sleep or a cut link is the likelier cause.
    long_running: dict[int, Ranges] = {}
    # The `Incarnation.label` of the lost daemon. Format 1 has none, and there each loss counts in full.
    start: str = ""
    unreported: list[UnreportedRun] = []


class Evicted(WireModel):
    """These items were stopped after they had started. It costs them no attempt."""

    kind: Literal["evicted"] = "evicted"
    job: Count
    member: str
    items: Ranges


class Judged(WireModel):
    """A gang broke. It is `charged` an attempt, unless its parts failed only because a peer had gone."""

    kind: Literal["judged"] = "judged"
    job: Count
    gang: Token
    items: Ranges
    charged: bool


class Hosting(WireModel):
    """The leases of the leader's own member changed. That member usually dies with it, and cannot report."""

    kind: Literal["hosting"] = "hosting"
    member: str
    # The leases that are new or have changed. None clears them all.
    leases: list[Holding] | None = None
    ended: list[str] = Field(default_factory=list)


class Cordoned(WireModel):
    kind: Literal["cordoned"] = "cordoned"
    member: str
    cordoned: bool
    evict_at: float | None = None


class Marked(WireModel):
    """A program is marked as failing on a member. The attempts that it used up there are given back."""

    kind: Literal["marked"] = "marked"
    member: str
    program: str
    why: str
    until: float


class Unmarked(WireModel):
    kind: Literal["unmarked"] = "unmarked"
    member: str
    program: str


class MemberForgotten(WireModel):
    """A member that is down leaves the lists, and its login ends."""

    kind: Literal["member_forgotten"] = "member_forgotten"
    member: str


class Invited(WireModel):
    kind: Literal["invited"] = "invited"
    invitation: Invitation


class InvitationExpired(WireModel):
    kind: Literal["invitation_expired"] = "invitation_expired"
    id: Token


class Enrolled(WireModel):
    """A machine has used an invitation, and has a login of its own."""

    kind: Literal["enrolled"] = "enrolled"
    member: str
    password_hash: PasswordHash = Field(repr=False)
    invitation: Token


class Revoked(WireModel):
    """A member's login has ended. With `shared`, so has the one that members share."""

    kind: Literal["revoked"] = "revoked"
    member: str | None = None
    shared: bool


class Restored(WireModel):
    """The journal so far is a backup's. The fleet that it was restored into keeps its members' logins."""

    kind: Literal["restored"] = "restored"
    logins: MemberLogins


class PersonChanged(WireModel):
    kind: Literal["person"] = "person"
    person: Person


class Usage(WireModel):
    """By user, the average share of the fleet that they have held lately. It replaces the last one."""

    kind: Literal["usage"] = "usage"
    averages: dict[str, float]


class SnapshotPart(WireModel):
    """A blob of ended jobs. Snapshots share a part for as long as none of its jobs changes."""

    name: Token
    chunks: Count


class Snapshotted(WireModel):
    """A snapshot was stored. It holds the durable state as it was after the entry at `journal_seq`."""

    kind: Literal["snapshotted"] = "snapshotted"
    name: Token
    chunks: Count
    journal_seq: Count
    results_seq: Count
    submissions_seq: Count
    parts: list[SnapshotPart] = []


class Pulse(WireModel):
    """A no-op record. Its append proves that the writer still leads, and saves the fleet clock."""

    kind: Literal["pulse"] = "pulse"


_OfJobs = Admitted | Aliased | Stopped | Ended | Attendance | Evicted | Judged | Forgotten | Fetched | Emptied
OfOneMember = Lost | Hosting | Cordoned | Marked | Unmarked
OfOpenJobs = Appended | Closed | Discarded
Steering = Dropped | Held | Idled | Updated
Membership = MemberForgotten | Invited | InvitationExpired | Enrolled | Revoked | Restored
_OfFleet = Elected | PersonChanged | Usage | Snapshotted | Pulse
Change = _OfFleet | _OfJobs | OfOpenJobs | Steering | Joined | OfOneMember | Membership


class Record(WireModel):
    at: Count
    # Seconds that the fleet has had a leader. Deadlines use it, since wall clocks step and differ.
    clock: float
    change: Annotated[Change, Field(discriminator="kind")]


class Entry(WireModel):
    """One message in the journal: a batch of records, appended behind the fence."""

    v: int = STORE_VERSION
    epoch: Epoch
    records: list[Record]
