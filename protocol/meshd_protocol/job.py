"""The job document, which a user submits, and a job's states.

A new field of `JobDocument` or `Needs` needs a default that means what jobs did before. Jobs are stored and
leased without their defaults. Each member reports its `KNOWN_FIELDS`, and the scheduler gives it no job
whose `fields_used` has any other, so a fleet of mixed versions needs nothing more.
"""

import hashlib
import re
import shlex
from collections.abc import Sequence
from enum import StrEnum
from functools import cache, cached_property, lru_cache
from posixpath import basename
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StrictBool, StrictInt, model_validator

from meshd_protocol import codec, limits
from meshd_protocol.errors import invalid, over_limit
from meshd_protocol.files import CodeFolder, Collect, Send, SentFrom, Sha256
from meshd_protocol.models import Argv, Environment, FunctionName, InputModel, Name, OsText, Token, validate
from meshd_protocol.people import Priority
from meshd_protocol.placement import ModelSpec
from meshd_protocol.python import PythonEnvironment, Requirements
from meshd_protocol.ranges import Indexes
from meshd_protocol.resources import Needs
from meshd_protocol.terminal import TerminalSize
from meshd_protocol.tpu import SliceType
from meshd_protocol.units import Duration, Size, check_memory_size, format_size


class JobState(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    CANCELLING = "cancelling"
    DONE = "done"
    DONE_WITH_FAILURES = "done-with-failures"
    FAILED = "failed"
    CANCELLED = "cancelled"
    EXPIRED = "expired"
    REJECTED = "rejected"

    @property
    def final(self) -> bool:
        return self not in (JobState.WAITING, JobState.RUNNING, JobState.CANCELLING)


STATE_GROUPS: dict[str, list[JobState]] = {
    "open": [each for each in JobState if not each.final],
    "ended": [each for each in JobState if each.final],
    "unsuccessful": [each for each in JobState if each.final and each is not JobState.DONE],
}


def _parse_gang(value: object) -> int | str:
    if isinstance(value, str) and not value.strip().lstrip("-").isdecimal():
        return str(SliceType.parse(value))
    if isinstance(value, bool) or not isinstance(value, int | str) or not 1 <= int(value) <= limits.GANG:
        raise ValueError(f"should be a number of members from 1 to {limits.GANG:,}, or a TPU slice's type")
    return int(value)


def _parse_octal(value: object) -> object:
    if isinstance(value, str) and not re.fullmatch(r"0?[0-7]{1,3}", value):
        raise ValueError(f"{value[:40]!r} is not a mask in octal, such as 022")
    return int(value, 8) if isinstance(value, str) else value


DEFAULT_ATTEMPTS = 3
Umask = Annotated[StrictInt, Field(ge=0, le=0o777), BeforeValidator(_parse_octal)]
Positive = Annotated[StrictInt, Field(ge=1, le=limits.ITEMS)]
JobId = Annotated[StrictInt, Field(ge=1, lt=2**62)]
JobIds = Annotated[list[JobId], Field(max_length=limits.DEPENDENCIES)]
# The fields that give a job its items. A job has at most one.
ITEM_SOURCES = ("count", "array", "inputs", "upload")


class JobDocument(InputModel):
    """A job as a user submits it: what to run, on which inputs, where, and within what limits."""

    program: Name | None = None
    args: list[OsText] = Field(default_factory=list)
    command: Argv | None = None
    function: FunctionName | None = None
    model: ModelSpec | None = None
    # For a private or gated model of the hub. Its files are then kept for this person alone.
    hub_token: Annotated[str, Field(pattern=r"^[!-~]{1,4096}$")] | None = Field(None, repr=False)
    # The words of `command` are one line for bash.
    shell: StrictBool = False
    # The command runs in a pseudo-terminal of this size, which `terminal` requests read and write.
    terminal: TerminalSize | None = None

    count: Annotated[StrictInt, Field(ge=0)] | None = None
    array: str | None = None
    inputs: list[Any] | None = None
    upload: Token | None = None
    # More items may be appended, until the job is closed.
    open: StrictBool = False
    append_input: StrictBool = False

    setup: Any = None
    setup_timeout: Annotated[Duration, Field(gt=0)] = 3600
    batch: Annotated[StrictInt, Field(ge=1, le=limits.BATCH)] | None = None
    python: OsText | None = None
    # Packages to run among. Without them, `environment` is copied where the member lacks it.
    requirements: Requirements | None = None
    environment: PythonEnvironment | None = None
    # A function's inputs may stand for pickled objects, and a value that is not plain data is pickled too.
    pickled: StrictBool = False
    # The function itself, marked as a pickled input is. `function` is then only its name.
    callable: dict[str, Any] | None = None
    # An uploaded archive of the caller's own modules, and the other uploads that pickles name.
    modules: Sha256 | None = None
    objects: list[Sha256] = Field(default_factory=list)
    runner_key: Name | None = None
    env: Environment = Field(default_factory=dict)
    cwd: OsText | None = None
    # Where no member can enter `cwd`, the items run in their home.
    cwd_optional: StrictBool = False
    umask: Umask | None = None
    stdin: Sha256 | None = None
    code: list[CodeFolder] = Field(default_factory=list)
    send: Send = Field(default_factory=list)
    # An uploaded `OwnFiles`: what each item gets beside `send`.
    send_each: Sha256 | None = None
    sent_from: list[SentFrom] = Field(default_factory=list)
    scratch: StrictBool = False
    # None keeps every file that an item adds or changes among the sent ones.
    collect: Collect | None = None

    needs: Needs = Field(default_factory=Needs)
    max_memory: Size | None = None
    members: Annotated[list[Name], Field(min_length=1)] | None = None
    prefer: dict[str, str] = Field(default_factory=dict)
    avoid: dict[str, str] = Field(default_factory=dict)
    gang: Annotated[int | str, BeforeValidator(_parse_gang)] = 1
    replicas: Annotated[StrictInt, Field(ge=1, le=limits.REPLICAS)] | None = None
    strategy: Literal["binpack", "spread"] = "spread"
    # A service stops its replicas after this long with no request, and starts them for the next.
    idle_after: Annotated[Duration, Field(gt=0)] | None = None
    # Every person may call the service.
    shared: StrictBool = False

    # None is `DEFAULT_ATTEMPTS`, with no retry of an item that ran into a limit.
    attempts: Annotated[StrictInt, Field(ge=1, le=100)] | None = None
    timeout: Annotated[Duration, Field(gt=0)] | None = None
    deadline: Annotated[Duration, Field(gt=0)] | None = None
    grace: Duration = 10
    priority: Priority = 0
    max_parallel: Positive | None = None
    max_failures: Annotated[StrictInt, Field(ge=0, le=limits.ITEMS)] | None = None
    after: JobIds = Field(default_factory=list)
    after_any: JobIds = Field(default_factory=list)
    # The leader copies that job's items into this document.
    after_each: JobId | None = None
    gather: JobId | None = None
    no_overlap: StrictBool = False
    attached: StrictBool = False
    checkpoint: StrictBool = False
    checkpoint_every: Annotated[Duration, Field(gt=0)] = 300
    # None follows `checkpoint`.
    preemptible: StrictBool | None = None
    results: Literal["all", "failures", "none"] = "all"

    name: Name | None = None
    user: Name | None = None
    # Whose account its items run under. The leader sets it to the verified submitter, whatever was given.
    person: Name | None = None
    idempotency_key: Name | None = None

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        if len(self._given("program", "command", "function", "model")) != 1:
            raise ValueError("a job needs exactly one of program, command, function and model")
        if len(sources := self._given(*ITEM_SOURCES)) > 1:
            raise ValueError(f"{' and '.join(sources)} cannot be combined; give one of them")
        if self.args and self.program is None and self.model is None:
            raise ValueError("args goes with program or model; a command holds its own arguments")
        if self.python and self.function is None:
            raise ValueError("python goes with function")
        if self.stdin and (self.function or self.model):
            raise ValueError("stdin goes with a command; give a function its data as inputs, or send a file")
        if self.cwd is not None and not self.cwd.startswith("/"):
            raise ValueError(f"cwd: {self.cwd[:80]!r} is not an absolute path")
        try:
            _ = self.array is None or self.indexes
        except ValueError as error:
            raise ValueError(f"array: {error}") from None
        return self

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.service and (sources := self._given(*ITEM_SOURCES)):
            raise ValueError(f"{sources[0]} cannot be combined with a service; replicas says how many run")
        if self.model and self.gang != 1:
            raise ValueError(
                "gang cannot be combined with model; set model.distributed to use several members"
            )
        if self.model:
            self.model.check_arguments(self.args)
        if self.batch and self.command:
            raise ValueError("batch goes with a function")
        if self.batch and self.needs_port:
            raise ValueError("batch cannot be combined with a gang or a service, which run an item at a time")
        if "checkpoint_every" in self.model_fields_set and not self.checkpoint:
            raise ValueError("checkpoint_every goes with checkpoint")
        if self.batch and self.checkpoint:
            raise ValueError("checkpoint cannot be combined with batch; a checkpoint belongs to one item")
        if self.service and self.collect:
            raise ValueError("collect cannot be combined with a service, whose replicas never finish")
        return self

    @model_validator(mode="after")
    def _check_service(self) -> Self:
        if not self.service and (self.shared or self.idle_after):
            raise ValueError(f"{'shared' if self.shared else 'idle_after'} goes with replicas or model")
        if self.hub_token and not (self.model and self.model.hub):
            raise ValueError("hub_token goes with a model whose path begins with hf:")
        return self

    @model_validator(mode="after")
    def _check_python(self) -> Self:
        if self.open and (others := self._given("count", "array", "replicas", "model")):
            raise ValueError(f"open cannot be combined with {others[0]}; its items are inputs")
        if (self.pickled or self.callable or self.objects) and not (self.function and self.pickled):
            raise ValueError("pickled goes with function, and callable and objects go with pickled")
        if (named := self._given("requirements", "environment", "modules")) and (self.program or self.model):
            raise ValueError(f"{named[0]} goes with a function or a command; a member's program has its own")
        if self.python and (named := self._given("requirements", "environment")):
            raise ValueError(f"{named[0]} cannot be combined with python, which names an environment too")
        return self

    @model_validator(mode="after")
    def _check_items(self) -> Self:
        if (self.shell or self.terminal) and not self.command:
            raise ValueError(f"{'shell' if self.shell else 'terminal'} goes with command")
        several = ["open"] * self.open + ["gang"] * (self.gang != 1) + self._given("replicas", "model")
        barred = {
            "terminal": several + self._given(*ITEM_SOURCES, "after_each", "stdin"),
            "after_each": several + self._given("gather"),
            "gather": self._given("model"),
            "send_each": [each for each in several if each != "gang"],
            "max_memory": [each for each in several if each != "open"],
        }
        for name in self._given(*barred):
            if barred[name]:
                raise ValueError(f"{name} cannot be combined with {barred[name][0]}")
        if self.max_memory is not None and not 0 < self.needs.memory <= self.max_memory:
            raise ValueError("max_memory goes with a needs.memory to start from, which is no larger")
        return self

    def _given(self, *names: str) -> list[str]:
        return [name for name in names if getattr(self, name) is not None]

    @cached_property
    def indexes(self) -> Indexes:
        return Indexes.of_job(self.array)

    @property
    def total(self) -> int:
        """The number of items. For an upload, only the store knows."""
        if self.service:
            return self.replicas or 1
        if self.array is not None:
            return self.indexes.total
        if self.inputs is not None or self.open:
            return len(self.inputs or ())
        return 1 if self.count is None else self.count

    @property
    def has_items(self) -> bool:
        """Whether it names its items. Otherwise it has one, and its arguments are taken as typed."""
        return self.open or bool(self._given(*ITEM_SOURCES, "replicas"))

    @property
    def max_attempts(self) -> int:
        return self.attempts or DEFAULT_ATTEMPTS

    @property
    def may_be_preempted(self) -> bool:
        return self.checkpoint if self.preemptible is None else self.preemptible

    @property
    def runs_in_cwd(self) -> bool:
        """Whether its items run in `cwd` on every member, and not in a scratch folder or a program's own."""
        return bool(self.cwd and (self.command or self.function)) and not self.in_scratch

    @property
    def starts_among_files(self) -> bool:
        return bool(self.send or self.send_each or self.scratch or self.gather)

    @property
    def in_scratch(self) -> bool:
        return self.starts_among_files or bool(self.collect)

    @property
    def has_own_files(self) -> bool:
        """Whether each item starts among files of its own."""
        return bool(self.send_each or (self.after_each and self.in_scratch))

    @property
    def keeps_new_files(self) -> bool:
        return self.collect is None and self.starts_among_files and not self.service

    @property
    def keeps_files(self) -> bool:
        return self.keeps_new_files or bool(self.collect)

    @property
    def earlier_stage(self) -> int | None:
        """The job whose files it takes."""
        return self.after_each or self.gather

    @property
    def contents(self) -> dict[str, str]:
        """The SHA-256 of each upload that it names, mapped to the naming field, for error messages."""
        sent = {entry.sha256: f"send: the content of {entry.path[:200]!r}" for entry in self.send}
        others: dict[str, Sequence[str | None]] = {
            "stdin": [self.stdin],
            "send_each": [self.send_each],
            "modules": [self.modules],
            "objects": self.objects,
        }
        return sent | {
            each: f"{field}: its content" for field, named in others.items() for each in named if each
        }

    @cached_property
    def environment_key(self) -> str | None:
        """Equal for jobs that name the same Python environment. None if it names none."""
        if self.requirements is None and self.environment is None:
            return None
        named = [self.requirements, self.environment and self.environment.model_dump()]
        return hashlib.sha256(codec.pack(named)).hexdigest()

    @property
    def service(self) -> bool:
        """Whether its items are replicas, each of which is started again whenever it ends."""
        return self.replicas is not None or self.model is not None

    @property
    def cached_as(self) -> str | None:
        """What a member that has fetched its model lists in `models`."""
        if not (self.model and self.model.hub):
            return None
        if self.hub_token:
            return hashlib.sha256(codec.pack([self.model.path, self.person])).hexdigest()[:16]
        return self.model.path

    @property
    def needs_port(self) -> bool:
        """Whether it is a service or a gang, each of whose leases has one item and a port."""
        return self.service or self.gang != 1

    @cached_property
    def slice_type(self) -> SliceType | None:
        return SliceType.parse(self.gang) if isinstance(self.gang, str) else None

    @property
    def gang_size(self) -> int:
        return self.slice_type.hosts if self.slice_type else int(self.gang)

    @cached_property
    def slot_needs(self) -> Needs:
        """`needs`, with what a TPU slice implies: all the chips of each host."""
        if self.slice_type is None:
            return self.needs
        chips = self.needs.gpus or self.slice_type.chips_a_host
        return self.needs.model_copy(update={"backends": ["tpu"], "gpus": chips})

    @cached_property
    def label(self) -> str:
        """What runs, short enough for a table."""
        engine = self.model and " ".join(filter(None, (self.model.engine, basename(self.model.path or ""))))
        command = (" ".join if self.shell else shlex.join)(self.command or ())
        text = self.program or self.function or engine or command
        return text if self.program or len(text) <= 60 else text[:57] + "..."

    @cached_property
    def program_key(self) -> str:
        """The key for its program's item times and failures. Two users' `./run.sh` are two programs."""
        if self.program:
            return self.program
        extra = [
            self.model and self.model.path,
            self.args,
            [each.model_dump(exclude={"mtime"}) for each in self.send],
            self.person,
            self.callable,
            self.modules,
            self.environment_key,
        ]
        parts = [self.command, self.function, self.python, self.cwd, self.env, *filter(None, extra)]
        identity = codec.pack(parts)
        return f"{self.label} #{hashlib.sha256(identity).hexdigest()[:8]}"

    @cached_property
    def fields_used(self) -> frozenset[str]:
        needs = [f"needs.{name}" for name in _non_default_fields(self.needs)]
        return frozenset((*_non_default_fields(self), *needs, *([_ENGINE_KEY] if self.model else [])))

    def changed(self, **fields: Any) -> "JobDocument":
        """Copy it with other values, unchecked. `model_copy` alone would keep what it has cached."""
        copy = self.model_copy(update=fields)
        for name in vars(copy).keys() - _defaults(JobDocument).keys():
            del vars(copy)[name]
        return copy

    def packed(self) -> bytes:
        """Encode it without defaults, so that an older member can read a job that uses nothing new."""
        return codec.pack(self.model_dump(include={*_non_default_fields(self)}, exclude_defaults=True))


def _non_default_fields(model: InputModel) -> list[str]:
    """List the fields that differ from their defaults. It is far quicker than a dump."""
    defaults = _defaults(type(model))
    return [name for name in model.model_fields_set if getattr(model, name) != defaults[name]]


@cache
def _defaults(model: type[InputModel]) -> dict[str, Any]:
    return {name: field.get_default(call_default_factory=True) for name, field in model.model_fields.items()}


# No field, but a member that does not know of it would start an engine that answers anyone.
_ENGINE_KEY = "model.key"
KNOWN_FIELDS = (*JobDocument.model_fields, _ENGINE_KEY, *(f"needs.{name}" for name in Needs.model_fields))


def parse_job(data: object) -> JobDocument:
    """Check a submitted document against the model and the stated limits."""
    document = validate(JobDocument, data)
    if document.total > limits.ITEMS:
        raise over_limit(f"the job has more items than the limit of {limits.ITEMS:,}")
    if "\0" in (document.idempotency_key or ""):
        raise invalid("idempotency_key: cannot hold a NUL character")
    # Not in the model, which also has to read the jobs that are stored already.
    for name in ("memory", "vram"):
        try:
            check_memory_size(getattr(document.needs, name))
        except ValueError as error:
            raise invalid(f"needs.{name}: {error}") from None
    assert isinstance(data, dict)
    size = len(codec.pack({name: value for name, value in data.items() if name != "inputs"}))
    if size > limits.SPEC_BYTES:
        limit = format_size(limits.SPEC_BYTES)
        raise over_limit(f"the job without its inputs is {format_size(size)}, over the limit of {limit}")
    return document


@lru_cache(maxsize=32)
def unpacked_job(spec: bytes) -> JobDocument:
    """Decode a stored job document. It is cached, since it comes again with each of the job's leases."""
    return codec.decode(JobDocument, spec)
