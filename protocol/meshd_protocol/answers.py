"""The leader's answers to the requests in `api`, and its events on `<fleet>.events.<job>`."""

from typing import Annotated, Any, Literal

from pydantic import Field, WithJsonSchema

from meshd_protocol.errors import ErrorCode
from meshd_protocol.files import CodeFolder, Collected, SentFile, SentFrom
from meshd_protocol.fleet import MemberView, Pick
from meshd_protocol.history import JobUse
from meshd_protocol.job import JobState
from meshd_protocol.messages import Transfer
from meshd_protocol.models import WireModel
from meshd_protocol.people import PersonView
from meshd_protocol.placement import Candidate, ModelSpec
from meshd_protocol.ranges import Ranges
from meshd_protocol.results import ResultBatch
from meshd_protocol.units import format_size

_NEARLY_FULL = 0.8

Ending = Literal["running", "succeeded", "failed", "evicted", "lost", "stopped"]
_OutputBytes = Annotated[bytes, WithJsonSchema({"type": "string"})]


class Cause(WireModel):
    code: ErrorCode
    message: str


class Failure(WireModel):
    """The answer to any request that was refused or could not be served."""

    error: Cause


class JobStatus(WireModel):
    """Where a job stands. `reason` says why it waits, or why it ended early."""

    id: int
    state: JobState
    reason: str | None = None
    name: str | None = None
    user: str | None = None
    program: str | None = None
    priority: int = 0
    max_parallel: int | None = None
    held: bool = False
    service: bool = False
    # More items may be appended.
    open: bool = False
    submitted_at: float
    # On the fleet's clock, from its admission until now or until it ended.
    seconds: float = 0
    total: int
    succeeded: int
    failed: int
    running: int
    queued: int
    by_member: dict[str, int]
    # What its slots hold now.
    cpus: float = 0
    gpus: float = 0
    # The job that this one retries, and how many of `succeeded` it took over from there.
    retry_of: int | None = None
    inherited: int = 0
    # What members are fetching or storing for it now.
    transfers: list[Transfer] = []
    # What has gone wrong without failing an item, such as a checkpoint that was not saved.
    warning: str | None = None
    use: JobUse | None = None


class Accepted(WireModel):
    """The answer to `submit`. `reason` says why no member can run the job."""

    job: int
    state: JobState | None = None
    reason: str | None = None


class Retried(Accepted):
    """The answer to `retry`: `items` run again. If all had succeeded it is 0, and `job` is the old job."""

    items: int
    # The new job of each other stage of its pipeline that runs again, by the old one's id.
    stages: dict[int, int] = {}


class Added(WireModel):
    """The answer to `append`: its `count` items have the indexes from `first`."""

    job: int
    first: int
    count: int


class Forgot(WireModel):
    job: int


class Attended(WireModel):
    """The answer to `attend`. Ask again in `again_in` seconds, without the jobs that have `ended`."""

    again_in: float
    ended: list[int]


class SavedCheckpoint(WireModel):
    """An item's latest checkpoint: a tar in numbered chunks, for `download`."""

    index: int
    rank: int
    object: str
    chunks: int


class Checkpoints(WireModel):
    """A page of a job's checkpoints. Ask again with `after` set to `next`, until that is null."""

    checkpoints: list[SavedCheckpoint]
    gang: bool
    next: int | None


class JobCode(WireModel):
    """The answer to `code`: what a client needs of a job to bring its retry's code and files up to date."""

    # In a pipeline, its latest retry.
    job: int
    ended: bool
    cwd: str | None
    in_scratch: bool
    keeps_files: bool
    code: list[CodeFolder]
    sent_from: list[SentFrom]
    send: list[SentFile]
    send_each: str | None
    # The other stages that a retry would run again.
    stages: list[int]


class ItemFiles(WireModel):
    index: int
    # Of the job that ran the item, which may be one that this job retries.
    token: str
    files: Collected


class FilesPage(WireModel):
    """Ask again with `cursor` while there is `more`."""

    token: str
    items: list[ItemFiles]
    cursor: str
    more: bool


class InputsPage(WireModel):
    """Items as pairs of index and input. Ask again with `after` set to `next`, until that is null."""

    items: list[tuple[int, Any]]
    next: int | None


class Uploaded(WireModel):
    upload: str


class Downloaded(WireModel):
    data: bytes


class ItemRun(WireModel):
    """One start of an item, or of one part of its gang. A field is null where it is not known."""

    attempt: int
    member: str
    rank: int | None = None
    ending: Ending
    exit_code: int | None = None
    error: str | None = None
    arguments: list[str] | None = None
    directory: str | None = None
    devices: list[str] = []
    peak_memory: int | None = None
    seconds: float | None = None
    cpu_seconds: float | None = None


class ItemStatus(WireModel):
    """Where one item stands. `runs` are its latest, oldest first; `earlier_runs` counts those left out."""

    job: int
    index: int
    state: Literal["queued", "running", "succeeded", "failed", "unfinished"]
    input: Any = None
    runs: list[ItemRun]
    earlier_runs: int = 0


class LogEntry(WireModel):
    """The next output of one run. In JSON an output is text, or `stdout_base64` when it is not UTF-8."""

    index: int
    attempt: int
    member: str
    # The same for all entries of one start of the item.
    run: str = ""
    rank: int | None = None
    stdout: _OutputBytes = b""
    stderr: _OutputBytes = b""
    # Bytes before these that were not kept.
    skipped: int = 0
    # Set on the last entry of a run: whether later output was not kept, and why the run failed.
    truncated: bool = False
    error: str | None = None


class LogPage(WireModel):
    """A page of a job's output. With `more`, ask again at once. With `final`, nothing will follow."""

    entries: list[LogEntry]
    cursor: str
    more: bool
    final: bool


class ResultRecord(WireModel):
    """The result of one item. A field that does not apply is absent."""

    index: int
    ok: bool
    member: str
    attempt: int
    input: Any = None
    value: Any = None
    exit_code: int | None = None
    stdout: str | None = None
    stderr: str | None = None
    stdout_base64: str | None = None
    stderr_base64: str | None = None
    truncated: bool = False
    error: str | None = None
    files: Collected | None = None
    # It was cut to fit a message, and the `record` request gives the whole of it.
    partial: bool = False


class RecordPage(WireModel):
    records: list[ResultRecord]
    cursor: str
    final: bool


class PagePart(WireModel):
    """A stored batch, and those of its `items` that count: a duplicate run's are left out."""

    batch: ResultBatch
    items: Ranges


class BatchPage(WireModel):
    parts: list[PagePart]
    # The job's token: a job that got the same id from a wiped store has another.
    token: str
    # The tokens of the jobs that it retries.
    lineage: list[str] = []
    array: str | None = None
    cursor: str
    final: bool
    status: JobStatus


def cursor_text(delivered: Ranges) -> str:
    """Encode a results cursor: the set of items already delivered, so any leader can carry on from it."""
    return "c" + ".".join(map(str, delivered.bounds))


class RecordPiece(WireModel):
    """A piece of one record. Join each `text` until `next` is null, and parse the whole as JSON."""

    text: str
    next: int | None


class Endpoint(WireModel):
    index: int
    member: str
    url: str
    ready: bool


class Endpoints(WireModel):
    """A service's replicas. `urls` are the ready ones; `endpoints` also has those that are starting."""

    job: int
    state: JobState
    reason: str | None = None
    replicas: int
    urls: list[str]
    endpoints: list[Endpoint]
    user: str | None = None
    name: str | None = None
    # Whether the job is the caller's, and whether every person may call it.
    own: bool = False
    shared: bool = False
    idle: bool = False
    # Of a model: its path, the name that its engine answers to, and the key that the engine asks for.
    path: str | None = None
    model: str | None = None
    key: str | None = Field(None, repr=False)
    # Opens a tunnel to a replica.
    ticket: str | None = Field(None, repr=False)


class ServicePage(WireModel):
    services: list[Endpoints]
    more: bool


class Explanation(WireModel):
    job: int
    state: JobState
    reason: str | None
    picks: list[Pick]
    # For a model: where it could go, best first.
    candidates: list[Candidate] = []


class JobPage(WireModel):
    jobs: list[JobStatus]
    more: bool
    # The number of jobs in the whole fleet.
    open: int
    finished: int
    # How many pass the request's filters.
    matching: int | None = None


class MemberPage(WireModel):
    members: list[MemberView]
    more: bool


class People(WireModel):
    users: list[PersonView]


class Login(WireModel):
    """A person's login to the bus. The members in `one_account` run everyone's items as their own user."""

    user: str
    password: str = Field(repr=False)
    one_account: list[str] = []


class Removed(WireModel):
    """The answer to `user_remove`, with the number of open jobs that it cancelled."""

    user: str
    cancelled: int


class BusServers(WireModel):
    """The URLs of a bus of several servers that meshd runs. Any other bus gives none."""

    servers: list[str]


class Welcome(BusServers):
    """The answer to `join`, with the settings that came with the invitation."""

    settings: str


class LoginEnded(WireModel):
    member: str | None


class DeletionsHeld(WireModel):
    """`renewed` says that nothing has been deleted since the backup's last request."""

    renewed: bool


class StreamUse(WireModel):
    stream: str
    used: int
    # None while it has no limit.
    size: int | None

    @property
    def nearly_full(self) -> bool:
        return self.size is not None and self.used >= self.size * _NEARLY_FULL


class StoreUse(WireModel):
    streams: list[StreamUse]
    # The quota: the most that one job may store.
    job_bytes: int

    @property
    def nearly_full(self) -> bool:
        return any(each.nearly_full for each in self.streams)

    def __str__(self) -> str:
        listed = (each for each in self.streams if each.stream in ("results", "objects") or each.nearly_full)
        return ", ".join(
            f"{each.stream} {format_size(each.used)}" + (f" of {format_size(each.size)}" if each.size else "")
            for each in listed
        )


class SizedModel(WireModel):
    member: str
    model: ModelSpec


class JobEvent(JobStatus):
    """The job's status, when its state has changed or it has made progress."""

    event: Literal["state", "progress"]
    job: int


class FleetEvent(WireModel):
    """A line of the leader's log, `age` seconds ago."""

    age: float
    level: str
    event: str
    fields: dict[str, Any]


class FleetEvents(WireModel):
    """The latest events under this leader, oldest first."""

    events: list[FleetEvent]
