"""One job's durable progress.

An item is settled once: by its first success in stream order, by the failure that uses its last
attempt, or by the crash limit. Nothing reopens it, so a record that a reader has seen stays true.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from pydantic import BaseModel, Field

from meshd.leader.segments import Segments
from meshd_protocol import codec
from meshd_protocol.job import JobDocument, JobState
from meshd_protocol.journal import Admitted, Judged
from meshd_protocol.models import Wire
from meshd_protocol.ranges import NOTHING, Ranges
from meshd_protocol.results import ResultBatch

CRASH_LIMIT = 3
# What a batch costs the stream beyond its body. It also bounds the number of batches a job can have.
_BATCH_OVERHEAD = 512


class Try(Wire):
    """Only a `failed` try is charged. A `forgiven` one failed on a member that was then marked."""

    member: str
    lease: str = ""
    ending: Literal["failed", "forgiven", "lost"]


class Setback(Wire):
    """Unsettled items that share one history."""

    items: Ranges
    tries: tuple[Try, ...] = ()
    # Only counted: they cost nothing and say nothing about a member, and there is no limit to them.
    evictions: int = 0

    def of(self, items: Ranges) -> "Setback":
        return Setback(items=items, tries=self.tries, evictions=self.evictions)

    @property
    def starts(self) -> int:
        return len(self.tries) + self.evictions

    @cached_property
    def charged(self) -> int:
        return sum(each.ending == "failed" for each in self.tries)

    @cached_property
    def crashes(self) -> int:
        return sum(each.ending == "lost" for each in self.tries)

    @cached_property
    def failed_on(self) -> frozenset[str]:
        return frozenset(each.member for each in self.tries if each.ending != "lost")

    def ran_under(self, lease: str) -> bool:
        return any(each.lease == lease for each in self.tries)


@dataclass(frozen=True)
class Folded:
    """What one batch changed. `redeemed` counts, by member, its failed items that now succeeded elsewhere."""

    settled: Ranges
    redeemed: Counter[str] = field(default_factory=Counter)


class GangRun(BaseModel):
    """One start of a gang's item, as far as its parts have reported. The numbers are results sequences."""

    items: Ranges
    succeeded: dict[int, int] = Field(default_factory=dict)
    # The first part to fail. It costs an attempt only once the leader has judged the gang.
    failure: tuple[int, str] | None = None
    leading_member: str = ""
    judged: bool = False


class JobRecord(BaseModel):
    admitted: Admitted
    admitted_clock: float
    aliases: list[int] = Field(default_factory=list)

    # Set from when the job starts to stop; `ended_clock` makes it final.
    outcome: JobState | None = None
    reason: str | None = None
    ended_clock: float | None = None

    settled: Ranges = NOTHING
    failed: Ranges = NOTHING
    segments: Segments = Field(default_factory=Segments)
    setbacks: list[Setback] = Field(default_factory=list)
    crashed: list[Setback] = Field(default_factory=list)
    gangs: dict[str, GangRun] = Field(default_factory=dict)
    # By replica, how often it has ended by itself, and under which lease or gang it last did.
    exits: dict[int, tuple[int, str]] = Field(default_factory=dict)
    by_member: dict[str, int] = Field(default_factory=dict)
    size: int = 0

    @cached_property
    def document(self) -> JobDocument:
        return codec.decode(JobDocument, self.admitted.spec)

    @property
    def final(self) -> bool:
        return self.ended_clock is not None

    @property
    def unsettled(self) -> Ranges:
        return Ranges.span(0, self.admitted.total) - self.settled

    def fold(self, seq: int, batch: ResultBatch) -> Folded:
        items = (batch.items & Ranges.span(0, self.admitted.total)) - self.settled
        self.size += batch.size + _BATCH_OVERHEAD
        if self.document.service:
            self._count_exits(items, batch.part.gang if batch.part else batch.lease)
            return Folded(NOTHING)
        if batch.part:
            return self._fold_part(seq, batch, items)
        won = items - batch.failed
        folded = Folded(won | self._charge(items & batch.failed, batch.member, batch.lease))
        for setback in self._withdraw(won):
            folded.redeemed.update(dict.fromkeys(setback.failed_on - {batch.member}, len(setback.items)))
        if won:
            self.by_member[batch.member] = self.by_member.get(batch.member, 0) + len(won)
        self._settle(folded.settled, seq)
        return folded

    def judge(self, judged: Judged) -> None:
        if judged.items - self.settled:
            run = self.gangs.setdefault(judged.gang, GangRun(items=judged.items))
            run.judged = True
            if judged.charged and run.failure:
                seq, member = run.failure
                self._settle(self._charge(run.items, member, judged.gang), seq)

    def strike(self, member: str, items: Ranges) -> None:
        """These items were running on a member when it was lost."""
        for setback in self._extended(items - self.settled, Try(member=member, ending="lost")):
            if setback.crashes < CRASH_LIMIT:
                self.setbacks.append(setback)
            else:
                self.crashed.append(setback)
                self.settled |= setback.items
                self.failed |= setback.items

    def evict(self, items: Ranges) -> None:
        for each in self._histories(items & self.unsettled):
            self.setbacks.append(Setback(items=each.items, tries=each.tries, evictions=each.evictions + 1))

    def forgive(self, member: str) -> None:
        def forgiven(each: Try) -> Try:
            refund = each.member == member and each.ending == "failed"
            return Try(member=member, lease=each.lease, ending="forgiven") if refund else each

        self.setbacks = [
            Setback(items=each.items, tries=tuple(map(forgiven, each.tries)), evictions=each.evictions)
            for each in self.setbacks
        ]

    def failed_under(self, lease: str) -> Ranges:
        return Ranges.union(setback.items for setback in self.setbacks if setback.ran_under(lease))

    def rewind(self, seq: int) -> None:
        """The results after `seq` are gone from the store, so their items have to run again."""
        gone = self.segments.drop_after(seq)
        self.settled -= gone
        self.failed -= gone
        self.gangs = {}

    def _count_exits(self, items: Ranges, run: str) -> None:
        for item in items:
            count, last = self.exits.get(item, (0, ""))
            self.exits[item] = count + (last != run), run

    def _fold_part(self, seq: int, batch: ResultBatch, items: Ranges) -> Folded:
        """A gang's item succeeds when every part of one start has. Its record is rank 0's."""
        if not items or not (part := batch.part):
            return Folded(NOTHING)
        run = self.gangs.setdefault(part.gang, GangRun(items=items))
        if batch.failed:
            run.failure = run.failure or (seq, batch.member)
            return Folded(NOTHING)
        run.succeeded.setdefault(part.rank, seq)
        if part.rank == 0:
            run.leading_member = batch.member
        if len(run.succeeded) < part.size or 0 not in run.succeeded:
            return Folded(NOTHING)
        self._withdraw(items)
        self.by_member[run.leading_member] = self.by_member.get(run.leading_member, 0) + len(items)
        self._settle(items, run.succeeded[0])
        return Folded(items)

    def _settle(self, items: Ranges, seq: int) -> None:
        self.settled |= items
        self.segments.add(items, seq)
        if self.gangs:
            self.gangs = {gang: run for gang, run in self.gangs.items() if not run.items & items}

    def _charge(self, items: Ranges, member: str, lease: str) -> Ranges:
        """Charges one attempt, and returns the items that have none left."""
        if not items:
            return NOTHING
        # A lease runs an item once, so a second failure under it is the same batch stored twice.
        items -= self.failed_under(lease)
        spent = NOTHING
        for setback in self._extended(items, Try(member=member, lease=lease, ending="failed")):
            if setback.charged < self.document.attempts:
                self.setbacks.append(setback)
            else:
                spent |= setback.items
        self.failed |= spent
        return spent

    def _extended(self, items: Ranges, latest: Try) -> Iterator[Setback]:
        for each in self._histories(items):
            yield Setback(items=each.items, tries=(*each.tries, latest), evictions=each.evictions)

    def _histories(self, items: Ranges) -> list[Setback]:
        """Like `_withdraw`, with an empty history for the items that have none."""
        taken = self._withdraw(items)
        fresh = items - Ranges.union(setback.items for setback in taken)
        return [*taken, Setback(items=fresh)] if fresh else taken

    def _withdraw(self, items: Ranges) -> list[Setback]:
        """Takes `items` out of the setbacks, and returns them with their histories."""
        kept, taken = [], []
        for setback in self.setbacks:
            if common := setback.items & items:
                taken.append(setback.of(common))
                if rest := setback.items - common:
                    kept.append(setback.of(rest))
            else:
                kept.append(setback)
        if taken:
            self.setbacks = kept
        return taken
