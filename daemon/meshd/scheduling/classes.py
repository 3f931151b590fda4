"""Groups the jobs that the filter cannot tell apart, so that a member's change costs one visit a class."""

from bisect import bisect_left, insort
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace

from meshd.scheduling.filter import Rejection, RejectionCause, loader_variable, rejections
from meshd.scheduling.picks import grouped, shortfall_of
from meshd_protocol.fleet import MemberView
from meshd_protocol.job import JobDocument
from meshd_protocol.messages import Refusal
from meshd_protocol.people import SHARED
from meshd_protocol.units import format_size

_PLACING = ("members", "avoid", "gang", "strategy", "model")
# Eight steps to each doubling, so a request grows by an eighth at most.
_KEPT_BITS = 4


def class_key(
    job: JobDocument, memory: int, refusals: Mapping[str, Refusal], *, marked: bool, limited: bool
) -> Hashable:
    """Returns a value that is equal for the jobs of one class.

    `job` is from a stored spec, which has no defaults. If `marked`, its program has failed somewhere.
    If `limited`, its owner may hold only so much.
    """
    given, needs = job.model_fields_set, job.needs
    placing = [getattr(job, name) for name in _PLACING if name in given]
    wanted = [getattr(needs, name) for name in sorted(needs.model_fields_set - {"paths", "memory"})]
    refused = frozenset((name, each.kind) for name, each in refusals.items()) if refusals else None
    program = job.program_key if marked or job.program else None
    fields = frozenset(given), frozenset(needs.model_fields_set)
    # A person's limits stop a whole class, and a refusal's words are private. Otherwise people share
    # classes, or a fleet would have as many more of them as it has people.
    owner = owner_of(job) if limited or refusals else None
    return owner, program, loader_variable(job), fields, repr([placing, wanted]), memory, refused


def owner_of(job: JobDocument) -> str | None:
    """The shared login's jobs have its name as their `user`."""
    return job.person or (SHARED if job.user == SHARED else None)


@dataclass(eq=False)
class SchedulingClass:
    """Jobs with the same needs, and the members that can run them."""

    key: Hashable
    # Any one of its jobs, with its memory as the leader counts it. Unless `marked`, what has failed under
    # that job's name does not concern the class.
    document: JobDocument
    marked: bool
    refusals: dict[str, Refusal] = field(default_factory=dict)
    jobs: dict[int, None] = field(default_factory=dict)
    rejected: dict[str, Rejection] = field(default_factory=dict)
    able: set[str] = field(default_factory=set)
    idle: set[str] = field(default_factory=set)
    # Eligible members that have not been found too full since they last changed.
    may_fit: set[str] = field(default_factory=set)
    _groups: list[tuple[Rejection, str, int]] | None = None
    # When a model of this class may next be placed, and when members may next be reserved for it.
    search_at: float = 0
    reserve_at: float = 0

    def __post_init__(self) -> None:
        job = self.document
        self._size, self._uncountable = job.gang_size, bool(job.model or job.slice_type)

    @property
    def eligible(self) -> set[str]:
        """The members that get its leases: the idle ones, or all that are able when those are too few."""
        # No count tells whether they are enough for a model or a slice.
        return self.able if self._uncountable or len(self.idle) < self._size else self.idle

    @property
    def viable(self) -> bool:
        return len(self.able) >= self._size

    def consider(self, member: MemberView) -> bool:
        """Runs the filter on one member, and returns whether the verdict has changed."""
        name, served = member.name, self.eligible
        before = self.rejected.get(name), name in self.able, name in self.idle
        rejection = next(rejections(self.document, member, self.refusals.get(name)), None)
        failed = rejection and rejection.cause is RejectionCause.FAILED
        if failed and not (self.marked or name in self.refusals):
            rejection = None
        if name in self.able:
            for names in (self.able, self.idle, self.may_fit):
                names.discard(name)
        if rejection:
            self.rejected[name] = rejection
        else:
            self.rejected.pop(name, None)
            self.able.add(name)
            if not member.busy:
                self.idle.add(name)
        self._groups = None
        if self.eligible is not served:
            self.may_fit = set(self.eligible)
        elif name in served:
            self.may_fit.add(name)
        return before != (rejection, name in self.able, name in self.idle)

    def forget(self, member: str) -> None:
        self.rejected.pop(member, None)
        self._groups = None

    def shortfall(self, job: JobDocument, refusals: Mapping[str, Refusal]) -> str:
        """Why no member is able. The groups are kept, since every job of the class may be asked about."""
        if self._groups is None or refusals:
            worded = {name: _worded(why, refusals.get(name)) for name, why in self.rejected.items()}
            self._groups = grouped(worded)
        own = {
            RejectionCause.NOT_OFFERED: job.label,
            RejectionCause.FAILED: job.label,
            RejectionCause.MEMORY: format_size(job.needs.memory),
        }
        return shortfall_of(
            (why._replace(wanted=own.get(why.cause, why.wanted)), name, count)
            for why, name, count in self._groups
        )

    def variant(
        self, key: Hashable, document: JobDocument, refusals: Mapping[str, Refusal], *, marked: bool
    ) -> "SchedulingClass":
        """Copies the class for other refusals or marks. The caller must `consider` the members concerned."""
        sets = {name: getattr(self, name).copy() for name in ("rejected", "able", "idle", "may_fit")}
        return replace(
            self, key=key, document=document, marked=marked, refusals=dict(refusals), jobs={}, **sets
        )


def _worded(rejection: Rejection, refusal: Refusal | None) -> Rejection:
    """Puts one job's refusal in the rejection. A class's jobs were refused alike, but in their own words."""
    if refusal and rejection.cause in (RejectionCause.PATH, RejectionCause.FAILED):
        return rejection._replace(actual=refusal.why)
    return rejection


class MemberSizes:
    """Rounds requests for memory up, so that jobs of thousands of sizes share a few classes."""

    def __init__(self) -> None:
        self._of_members: list[int] = []

    def add(self, memory: int) -> bool:
        """Notes a member's size. Returns whether it is new."""
        if new := self._at_least(memory) != memory:
            insort(self._of_members, memory)
        return new

    def rounded(self, memory: int) -> int:
        """Rounds up, but never past a member's size, so that the same members are eligible."""
        step = 1 << max(0, memory.bit_length() - _KEPT_BITS)
        above = -(-memory // step) * step
        return min(above, self._at_least(memory) or above)

    def _at_least(self, memory: int) -> int | None:
        at = bisect_left(self._of_members, memory)
        return self._of_members[at] if at < len(self._of_members) else None


def with_memory(job: JobDocument, memory: int) -> JobDocument:
    if memory == job.needs.memory:
        return job
    return job.changed(needs=job.needs.model_copy(update={"memory": memory}))
