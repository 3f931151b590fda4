"""One job's durable progress.

An item is settled once: by its first success in stream order, by the failure that uses its last
attempt, or by the crash limit. Nothing reopens it, so a record that a reader has seen stays true.
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import Literal

from pydantic import BaseModel, Field

from meshd.leader.log.indexes import LoggedBatch, ResultIndex, RunHistory, Trace, TraceKind, exits_to_trim
from meshd.leader.log.retry_state import CRASH_LIMIT, PastRun, RetryState, split_by_items
from meshd.leader.log.timeline import RunTimeline
from meshd_protocol.chunks import AppendedChunk
from meshd_protocol.job import JobDocument, JobState, unpacked_job
from meshd_protocol.journal import (
    Admitted,
    Appended,
    Closed,
    Discarded,
    Dropped,
    Held,
    Idled,
    Judged,
    OfOpenJobs,
    Steering,
    Updated,
)
from meshd_protocol.people import SHARED
from meshd_protocol.ranges import NOTHING, Ranges
from meshd_protocol.results import ResultBatch

# What a batch costs the stream beyond its body. It also bounds the number of batches a job can have.
_BATCH_OVERHEAD = 512
_MAX_APPEND_KEYS = 1000
# Beyond these, it is not noted where more items' files are.
_MAX_HELD_SPANS = 2000


@dataclass(frozen=True)
class Folded:
    """What one batch changed. `redeemed` counts, by member, its failed items that now succeeded elsewhere."""

    settled: Ranges
    redeemed: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Trimmed:
    """What a snapshot lets go of a job that runs on: its oldest batches, and inputs that are done with."""

    batches: list[LoggedBatch]
    chunks: list[AppendedChunk]

    def __bool__(self) -> bool:
        return bool(self.batches or self.chunks)

    @property
    def size(self) -> int:
        return sum(each.size for each in self.batches) + sum(each.size for each in self.chunks)

    @property
    def objects(self) -> tuple[str, ...]:
        named = (name for each in self.batches for name in (each.spilled, *each.objects) if name)
        return *named, *(each.name for each in self.chunks if each.name)


class GangRun(BaseModel):
    """One start of a gang's item, as far as its parts have reported. The numbers are results sequences."""

    items: Ranges
    succeeded: dict[int, int] = Field(default_factory=dict)
    # The first part to fail, or to run into a limit. It costs an attempt only once the gang is judged.
    failure: tuple[int, str] | None = None
    leading_member: str = ""
    # A part ran into a limit, so the item is not tried again.
    spent: bool = False
    judged: bool = False


class JobRecord(BaseModel):
    """Snapshots store it, so its fields' names and defaults are part of the format."""

    admitted: Admitted
    admitted_clock: float
    aliases: list[int] = Field(default_factory=list)

    # Set from when the job starts to stop; `ended_clock` makes it final.
    outcome: JobState | None = None
    reason: str | None = None
    ended_clock: float | None = None

    # On the fleet's clock, since when its client has been away.
    unattended_since: float | None = None

    settled: Ranges = NOTHING
    failed: Ranges = NOTHING
    segments: ResultIndex = Field(default_factory=ResultIndex)
    # The alias is the name in snapshots.
    retries: list[RetryState] = Field(default_factory=list, alias="setbacks")
    crashed: list[RetryState] = Field(default_factory=list)
    gangs: dict[str, GangRun] = Field(default_factory=dict)
    # By replica, how often it has ended by itself, and under which lease or gang it last did.
    exits: dict[int, tuple[int, str]] = Field(default_factory=dict)
    by_member: dict[str, int] = Field(default_factory=dict)
    size: int = 0

    history: RunHistory = Field(default_factory=RunHistory)
    timeline: RunTimeline = Field(default_factory=RunTimeline)
    # Of the runs that ended by themselves: their number, seconds, CPU seconds and peak memory.
    used: tuple[int, float, float, int] = (0, 0.0, 0.0, 0)
    # By lease, the item and the seconds of each run that was lost with its member.
    lost_runs: dict[str, tuple[int, float]] = Field(default_factory=dict)
    exit_log: list[LoggedBatch] = Field(default_factory=list)
    # The results sequences between which its own batches lie.
    first_seq: int = 0
    last_seq: int = 0
    # By member, the successes that it took over from the job that it retries.
    inherited: dict[str, int] = Field(default_factory=dict)
    retried_as: int | None = None
    # What nobody has read yet. Reading its records says nothing about its `files` and long outputs.
    unfetched: Literal["nothing", "records", "files"] = "records"
    emptied: bool = False
    # The last item whose checkpoint could not be saved, and why.
    unsaved: tuple[int, str] | None = None
    # For a job with an owner: by item and rank, the size of each checkpoint in the store; and their sum.
    saves: dict[int, dict[int, int]] = Field(default_factory=dict)
    saved_bytes: int = 0

    # Of a job that is `open`. `chunks` are the appended inputs that are still stored, in order.
    appended: int = 0
    closed: bool = False
    chunks: list[AppendedChunk] = Field(default_factory=list)
    discarded: Ranges = NOTHING
    # By key, the first index of each of the latest appends.
    append_keys: dict[str, int] = Field(default_factory=dict)
    # By token, the size of each upload that appends have named; and those that stay to the end.
    contents: dict[str, int] = Field(default_factory=dict)
    kept: list[str] = Field(default_factory=list)

    hold: Held | None = None
    # Of a service with `idle_after`: it runs no replica until it is called.
    idle: bool = False
    dropped: list[Dropped] = Field(default_factory=list)

    # Of a stage of a pipeline. The id and the token of the job whose files it takes, or of its latest retry.
    earlier_stage: tuple[int, str] | None = None
    later_stages: list[int] = Field(default_factory=list)
    # The id of the first stage, and how many stages come before this one.
    first_stage: int | None = None
    depth: int = 0
    # It ended with work undone because its earlier stage did.
    held_up: bool = False
    # By member, the items whose collected files it made, and so has in its cache.
    holders: dict[str, Ranges] = Field(default_factory=dict)

    @cached_property
    def document(self) -> JobDocument:
        return unpacked_job(self.admitted.spec)

    @property
    def final(self) -> bool:
        return self.ended_clock is not None

    @property
    def total(self) -> int:
        return self.admitted.total + self.appended

    @property
    def takes_items(self) -> bool:
        return bool(self.admitted.spec) and self.document.open and not (self.closed or self.outcome)

    @property
    def owner(self) -> str | None:
        """The person whose limits it counts toward."""
        return self.admitted.owner or None

    @property
    def user(self) -> str | None:
        """Its owner, or else the name that it was submitted under."""
        return self.owner or (self.document.user if self.admitted.spec else None)

    @property
    def readers(self) -> tuple[str, ...]:
        """The people that it belongs to. A job of format 1 is the shared login's, and its `user`'s."""
        if self.admitted.owner is None:
            return tuple(filter(None, (SHARED, self.user)))
        return (self.owner,) if self.owner else ()

    @property
    def sizes(self) -> dict[str, int]:
        """By token, the bytes that its owner is charged for."""
        if not self.owner or self.emptied:
            return {}
        own = {self.admitted.token: self.size + self.saved_bytes}
        return self.admitted.sizes | self.admitted.own_files | self.contents | own

    @property
    def succeeded(self) -> Ranges:
        return self.settled - self.failed

    @property
    def unsettled(self) -> Ranges:
        return Ranges.span(0, self.total) - self.settled

    @property
    def tokens(self) -> tuple[str, ...]:
        """The tokens that its results and files are stored under."""
        return self.admitted.token, *self.admitted.lineage

    @property
    def owns(self) -> tuple[str, ...]:
        """The tokens of all that it needs in the store. Other jobs may need the same."""
        if self.emptied:
            return ()
        uploads = [*self.admitted.sent, *filter(None, [self.admitted.upload]), *self.contents]
        return tuple(dict.fromkeys([*self.tokens, *uploads, *self.admitted.own_files]))

    @property
    def credits(self) -> dict[str, int]:
        """By member, every success, whether it was this job's or inherited."""
        return dict(Counter(self.by_member) + Counter(self.inherited) if self.inherited else self.by_member)

    def wall_time(self, clock: float) -> float:
        """The Unix time of a moment on the fleet's clock. It is early by any time that nobody led."""
        return self.admitted.submitted_at + clock - self.admitted_clock

    def next_attempt(self, item: int) -> int:
        if self.document.service:
            return self.exits.get(item, (0, ""))[0] + 1
        return next((each.charged for each in self.retries if item in each.items), 0) + 1

    def on_last_attempt(self, retry: RetryState) -> bool:
        return 0 < retry.charged >= self.document.max_attempts - 1

    def inherit(self, earlier: "JobRecord") -> None:
        self.settled, self.holders = earlier.succeeded, earlier.holders.copy()
        self.segments = earlier.segments.within(self.settled)
        self.history = earlier.history.within(self.settled)
        self.inherited = earlier.credits
        self.unfetched = "files" if earlier.unfetched == "files" else "records"

    def fold(self, seq: int, batch: ResultBatch) -> Folded:
        """Counts a stored batch. This is the one place that says what a result means for each kind of job."""
        every = Ranges.span(0, self.total)
        items = batch.items & every
        self.first_seq, self.last_seq = self.first_seq or seq, seq
        self.size += (size := batch.size + batch.files_size + _BATCH_OVERHEAD)
        if self.document.open:
            spilled = batch.spilled.name if batch.spilled else None
            self.exit_log.append(LoggedBatch(seq, size, spilled, tuple(batch.objects)))
        if batch.saving:
            self._fold_save(batch.saving & every, batch.error)
            self._count_save(batch)
            return Folded(NOTHING)
        if not batch.blank and self.unfetched != "files":
            self.unfetched = "files" if batch.files_size else "records"
        if self.document.service:
            folded = self._fold_exit(seq, batch, items)
        elif batch.part:
            folded = self._fold_part(seq, batch, items - self.settled)
        else:
            folded = self._fold_items(seq, batch, items - self.settled)
        for item in folded.settled - self.failed if self.saves else ():
            self.saved_bytes -= sum(self.saves.pop(item, {}).values())
        unrecorded = items if batch.part else items - folded.settled
        self.history.add(unrecorded | (batch.stopped & every), Trace(seq))
        return folded

    def judge(self, judged: Judged) -> None:
        """Closes a broken gang's run, and charges its item an attempt if the leader said so."""
        if judged.items - self.settled:
            run = self.gangs.setdefault(judged.gang, GangRun(items=judged.items))
            run.judged = True
            if judged.charged and run.failure:
                seq, member = run.failure
                self._settle(self._charge(run.items, member, judged.gang, last=run.spent), seq)

    def note_loss(self, loss: PastRun, items: Ranges, seq: int) -> None:
        """Counts a member's loss against the items that it ran, and fails those at the crash limit."""
        for retry in self._note_interruption(items, Trace(seq, TraceKind.LOST, member=loss.member)):
            # A replica is never given up.
            struck = retry.evicted() if self.document.service else retry.after(loss)
            if struck.crashes < CRASH_LIMIT:
                self.retries.append(struck)
            else:
                self.crashed.append(struck)
                self.settled |= struck.items
                self.failed |= struck.items

    def evict(self, member: str, items: Ranges, seq: int) -> None:
        for retry in self._note_interruption(items, Trace(seq, TraceKind.EVICTED, member=member)):
            self.retries.append(retry.evicted())

    def rejoined(self, start: str, *, died: bool) -> None:
        """Revises the losses of a daemon that is back. Unless it `died`, no item took it down."""
        revised = RetryState.with_death_of if died else RetryState.without_losses
        self.retries = [revised(each, start) for each in self.retries]

    def forgive(self, member: str) -> None:
        self.retries = [each.forgiven_on(member) for each in self.retries]

    def failed_under(self, lease: str) -> Ranges:
        if not self.retries:
            return NOTHING
        return Ranges.union(retry.items for retry in self.retries if retry.ran_under(lease))

    def rewind(self, seq: int) -> None:
        """Reopens the items whose results came after `seq`, which a rollback has taken from the store."""
        gone = self.segments.drop_after(seq)
        self.settled -= gone
        self.failed -= gone
        self.gangs = {}
        self.history = self.history.between(0, seq)
        self.exit_log = [each for each in self.exit_log if each.seq <= seq]
        self.first_seq, self.last_seq = min(self.first_seq, seq), min(self.last_seq, seq)

    def change_open(self, change: OfOpenJobs) -> None:
        match change:
            case Appended():
                if change.key:
                    self.append_keys[change.key] = self.total
                    if len(self.append_keys) > _MAX_APPEND_KEYS:
                        del self.append_keys[next(iter(self.append_keys))]
                self.chunks += change.chunks
                self.appended = change.chunks[-1].stop - self.admitted.total
                self.size += sum(each.size for each in change.chunks)
                self.contents |= {
                    token: size for token, size in change.contents.items() if token not in self.admitted.sent
                }
                self.kept += [token for token in change.kept if token not in self.kept]
            case Closed():
                self.closed = True
            case Discarded():
                self.discarded |= change.items
                self.segments.drop(change.items)

    @property
    def secret(self) -> str:
        """Format 1 has none, and there the token is the only random part of a job."""
        return self.admitted.secret or self.admitted.token

    def steer(self, change: Steering) -> None:
        match change:
            case Held():
                self.hold = change if change.held else None
            case Idled():
                self.idle = change.idle
            case Updated():
                self.admitted = self.admitted.model_copy(update={"spec": change.spec})
                vars(self).pop("document", None)
            case Dropped():
                self._take_known_retries(change.items)
                self._settle(change.items, None)
                self.failed |= change.items
                self.dropped.append(change)
                self.held_up |= change.held_up

    def to_trim(self, through_seq: int) -> Trimmed:
        """What can go at a snapshot that has folded the results up to this sequence."""
        if not self.discarded:
            service = self.exit_log and self.document.service
            return Trimmed(exits_to_trim(self.exit_log, self.total, through_seq) if service else [], [])
        # Results are deleted from the oldest, so up to the first that still holds a record, or a gang's part.
        parts = (
            seq for run in self.gangs.values() for seq in (*run.succeeded.values(), *(run.failure or ())[:1])
        )
        before = min(through_seq + 1, self.segments.oldest_seq() or 2**62, *parts)
        taken = [each for each in self.chunks if not Ranges.span(each.start, each.stop) - self.discarded]
        return Trimmed(list(takewhile(lambda each: each.seq < before, self.exit_log)), taken)

    def freeable(self) -> int:
        """About how many bytes a snapshot would free now."""
        going = self.to_trim(self.last_seq)
        return going.size + sum(map(self.contents.__getitem__, self._unneeded_without(going.chunks)))

    def trim(self, through_seq: int) -> list[str]:
        """Lets go of what `to_trim` names. Returns the tokens of the uploads that it no longer needs."""
        going = self.to_trim(through_seq)
        if going.batches:
            del self.exit_log[: len(going.batches)]
            self.first_seq = going.batches[-1].seq + 1
            self.history = self.history.between(self.first_seq, 2**62)
        if not self.discarded:
            return []
        unneeded, gone = self._unneeded_without(going.chunks), set(going.chunks)
        self.size -= going.size
        self.chunks = [each for each in self.chunks if each not in gone]
        for token in unneeded:
            del self.contents[token]
        return unneeded

    def _unneeded_without(self, chunks: list[AppendedChunk]) -> list[str]:
        gone = set(chunks)
        needed = {token for each in self.chunks if each not in gone for token in each.contents}
        return [token for token in self.contents if token not in needed and token not in self.kept]

    def _note_interruption(self, items: Ranges, trace: Trace) -> list[RetryState]:
        """Notes a run that ended with no batch, and takes its items' retry states."""
        retries = self._take_retries(items & self.unsettled)
        for each in retries:
            if self.document.service:
                for item in each.items:
                    self.history.add(Ranges.of([item]), trace._replace(attempt=self.next_attempt(item)))
            else:
                self.history.add(each.items, trace._replace(attempt=each.charged + 1))
        return retries

    def _fold_items(self, seq: int, batch: ResultBatch, items: Ranges) -> Folded:
        won = items - batch.failed
        failed = items & batch.failed
        if batch.outgrew:
            run = PastRun(member=batch.member, lease=batch.lease, ending="outgrew", memory=batch.outgrew)
            earlier = self._take_retries(failed - self.failed_under(batch.lease))
            self.retries += [each.after(run) for each in earlier]
            return Folded(NOTHING)
        spent = self._charge(failed - batch.spent, batch.member, batch.lease)
        spent |= self._charge(failed & batch.spent, batch.member, batch.lease, last=True)
        folded = Folded(won | spent)
        for retry in self._take_known_retries(won):
            folded.redeemed.update(dict.fromkeys(retry.failed_on - {batch.member}, len(retry.items)))
        if won:
            self.by_member[batch.member] = self.by_member.get(batch.member, 0) + len(won)
        if won and batch.files_size and self.document.keeps_files and not self.document.open:
            held = self.holders.get(batch.member, NOTHING)
            self.holders[batch.member] = held | won if held.span_count < _MAX_HELD_SPANS else held
        self._settle(folded.settled, seq)
        return folded

    def _fold_save(self, items: Ranges, error: str | None) -> None:
        """Clears an item's losses when it saves a checkpoint: one that gets further each time will finish."""
        if error:
            self.unsaved = (items.first, error) if items else self.unsaved
            return
        earlier = self._take_known_retries(items)
        self.retries += [each.without_losses() for each in earlier]
        if self.unsaved and self.unsaved[0] in items:
            self.unsaved = None

    def _count_save(self, batch: ResultBatch) -> None:
        if self.owner and not batch.error and batch.saving - self.settled:
            by_rank = self.saves.setdefault(batch.saving.first, {})
            self.saved_bytes += batch.saved_bytes - by_rank.get(batch.saved_rank, 0)
            by_rank[batch.saved_rank] = batch.saved_bytes

    def _fold_exit(self, seq: int, batch: ResultBatch, items: Ranges) -> Folded:
        # Its output is trimmed, and so does not count toward the quota.
        self.size = _BATCH_OVERHEAD
        self.exit_log.append(LoggedBatch(seq, batch.size, batch.spilled.name if batch.spilled else None))
        run = batch.part.gang if batch.part else batch.lease
        for item in items:
            count, last = self.exits.get(item, (0, ""))
            self.exits[item] = count + (last != run), run
        return Folded(NOTHING)

    def _fold_part(self, seq: int, batch: ResultBatch, items: Ranges) -> Folded:
        """A gang's item succeeds when every part of one start has. Its record is rank 0's."""
        if not items or not (part := batch.part):
            return Folded(NOTHING)
        run = self.gangs.setdefault(part.gang, GangRun(items=items))
        if batch.failed:
            if not run.failure or (batch.spent and not run.spent):
                run.failure, run.spent = (seq, batch.member), bool(batch.spent)
            return Folded(NOTHING)
        run.succeeded.setdefault(part.rank, seq)
        if part.rank == 0:
            run.leading_member = batch.member
        if len(run.succeeded) < part.size or 0 not in run.succeeded:
            return Folded(NOTHING)
        self._take_known_retries(items)
        self.by_member[run.leading_member] = self.by_member.get(run.leading_member, 0) + len(items)
        self._settle(items, run.succeeded[0])
        return Folded(items)

    def _settle(self, items: Ranges, seq: int | None) -> None:
        self.settled |= items
        if seq is not None:
            self.segments.add(items, seq)
        if self.gangs:
            self.gangs = {gang: run for gang, run in self.gangs.items() if not run.items & items}

    def _charge(self, items: Ranges, member: str, lease: str, *, last: bool = False) -> Ranges:
        """Charges one attempt, and returns the items that have none left."""
        if not items:
            return NOTHING
        # A lease runs an item once, so a second failure under it is the same batch stored twice.
        items -= self.failed_under(lease)
        spent = NOTHING
        for earlier in self._take_retries(items):
            retry = earlier.after(PastRun(member=member, lease=lease, ending="failed"))
            if retry.charged < self.document.max_attempts and not last:
                self.retries.append(retry)
            else:
                spent |= retry.items
        self.failed |= spent
        return spent

    def _take_retries(self, items: Ranges) -> list[RetryState]:
        """Like `_take_known_retries`, with an empty state for the items that have none."""
        taken = self._take_known_retries(items)
        fresh = items - Ranges.union(retry.items for retry in taken)
        return [*taken, RetryState(items=fresh)] if fresh else taken

    def _take_known_retries(self, items: Ranges) -> list[RetryState]:
        """Removes the retry states of `items`, and returns them."""
        kept, taken = split_by_items(self.retries, items)
        if taken:
            self.retries = kept
        return taken
