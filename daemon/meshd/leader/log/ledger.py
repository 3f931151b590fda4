"""The durable state. A live leader and a replay both build it with `apply` and `fold`, in one order."""

import zlib
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import filterfalse

from pydantic import BaseModel, Field

from meshd.config.fleet import Quotas
from meshd.leader.log.archive import Archive, ArchivedJob
from meshd.leader.log.job_record import Folded, JobRecord
from meshd.leader.log.member_logins import changed_logins
from meshd.leader.log.metering import meter_batch, meter_loss
from meshd.leader.log.retry_state import PastRun
from meshd.leader.log.stored_bytes import StoredBytes
from meshd.leader.log.usage import UsageBook
from meshd_protocol import codec, journal
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.job import JobState
from meshd_protocol.journal import STORE_VERSION, Record, SnapshotPart
from meshd_protocol.membership import MemberLogins
from meshd_protocol.messages import Holding, Incarnation
from meshd_protocol.people import Person
from meshd_protocol.ranges import NOTHING
from meshd_protocol.results import ResultBatch

_MAX_ALIASES = 1000
_REMEMBERED_BATCHES = 4


class MemberRecord(BaseModel):
    incarnation: Incarnation
    up: bool = True
    cordoned: bool = False
    evict_at: float | None = None
    marks: dict[str, journal.Marked] = Field(default_factory=dict)
    # Set while its leases are known only from here: it led, and no later leader has heard from it.
    hosting: list[Holding] | None = None
    # Checksums of its latest batches. One whose acknowledgement was lost is stored again soon after.
    metered: list[int] = Field(default_factory=list)


class Snapshot(BaseModel):
    """The stored ledger. Fields at their defaults are left out, so the defaults are part of the format."""

    v: int
    clock: float
    results_seq: int
    submissions_seq: int
    # Each open job is packed by itself, so that one which has not changed is not packed again.
    jobs: list[bytes]
    members: list[MemberRecord]
    # Format 1 has the ended jobs here, and no parts.
    ended: list[ArchivedJob] = []
    last_freed: list[str] = []
    people: list[Person] = []
    usage: dict[str, float] = {}
    member_logins: MemberLogins = MemberLogins()
    usage_book: list[tuple[int, int, str, bytes]] = []


class Ledger:
    def __init__(self) -> None:
        self.clock = 0.0
        self.results_seq = 0
        self.submissions_seq = 0
        # Of the last snapshot and its parts.
        self.snapshot_names: frozenset[str] = frozenset()
        # A replay reads the results after this one.
        self.snapshot_results_seq = 0
        self.members: dict[str, MemberRecord] = {}
        self.open: dict[int, JobRecord] = {}
        self.finished = Archive()
        # Apart from those, so that a flood of junk cannot push out results that nobody has fetched.
        self.rejected = Archive()
        # Of all three, sorted.
        self.ids: list[int] = []
        self.aliases: dict[int, int] = {}
        self.keys: dict[str, int] = {}
        # How many jobs need what is stored under each token.
        self._owners: dict[str, int] = {}
        # The tokens that were last left without a job. Their purge may have been cut short, early or undone.
        self.last_freed: deque[str] = deque(maxlen=1000)
        self.people: dict[str, Person] = {}
        self.admins: list[str] = []
        self.member_logins = MemberLogins()
        self.usage: dict[str, float] = {}
        self.usage_book = UsageBook()
        self.stored = StoredBytes()
        # By open job, the job whose files it takes.
        self._following: dict[int, int] = {}
        # Open jobs as the last snapshot had them. Whatever changes one gets it from `_changing`.
        self._packed: dict[int, bytes] = {}

    def restore(self, snapshot: Snapshot, parts: Iterable[tuple[SnapshotPart, list[ArchivedJob]]]) -> None:
        """Fills an empty ledger from a snapshot."""
        self.clock = snapshot.clock
        self.results_seq, self.submissions_seq = snapshot.results_seq, snapshot.submissions_seq
        self.members = {member.incarnation.name: member for member in snapshot.members}
        self.last_freed.extend(snapshot.last_freed)
        self.usage, self.member_logins = snapshot.usage, snapshot.member_logins
        self.usage_book = UsageBook(snapshot.usage_book)
        self._put_people(snapshot.people)
        for packed in snapshot.jobs:
            job = codec.decode(JobRecord, packed)
            self.open[job.admitted.job], self._packed[job.admitted.job] = job, packed
            self._index(job.admitted.job, job.admitted.key, job.aliases, job.owns)
            if job.earlier_stage:
                self._following[job.admitted.job] = job.earlier_stage[0]
            self.stored.add(job.owner, job.sizes)
        for each in snapshot.ended:
            self._archive_for(each).restore([each], None)
        for stored, entries in parts:
            self._archive_for(entries[0]).restore(entries, stored)
        for each in self.ended():
            self._index(each.job, each.key, each.aliases, each.owns)
            self.stored.add(each.owner, each.sizes or {})
        self.ids = sorted([*self.open, *self.finished, *self.rejected])

    def snapshot(self) -> bytes:
        """Packs all but the ended jobs, which each archive packs in parts."""
        for job_id in self.open.keys() - self._packed.keys():
            record = self.open[job_id]
            self._packed[job_id] = codec.pack(record.model_dump(exclude_defaults=True, by_alias=True))
        self._packed = {job_id: self._packed[job_id] for job_id in self.open}
        snapshot = Snapshot(
            v=STORE_VERSION,
            clock=self.clock,
            results_seq=self.results_seq,
            submissions_seq=self.submissions_seq,
            jobs=list(self._packed.values()),
            members=list(self.members.values()),
            last_freed=list(self.last_freed),
            people=list(self.people.values()),
            usage=self.usage,
            member_logins=self.member_logins,
            usage_book=self.usage_book.stored(),
        )
        return codec.pack(snapshot.model_dump(exclude_defaults=True))

    def job(self, job_id: int) -> JobRecord | None:
        job_id = self.aliases.get(job_id, job_id)
        return self.open.get(job_id) or self.finished.get(job_id) or self.rejected.get(job_id)

    def known_job(self, job_id: int) -> JobRecord:
        """Like `job`, but raises the error that a client should get."""
        if record := self.job(job_id):
            return record
        why = ": it was forgotten" if 0 < job_id <= self.submissions_seq else ""
        raise MeshdError(ErrorCode.UNKNOWN_JOB, f"there is no job {job_id}{why}")

    def is_another_job(self, job_id: int, checksum: int) -> bool:
        """Whether the job with this id is known to have come from some other submission."""
        record = None if job_id in self.aliases else self.job(job_id)
        return record is not None and record.admitted.checksum not in (None, checksum)

    def named(self, name: str) -> Iterator[JobRecord]:
        """The jobs of this name, the latest first."""
        for job_id in reversed(self.ids):
            ended = self.finished.entries.get(job_id)
            may_be = ended.name in (None, name) if ended else job_id in self.open
            if may_be and (record := self.known_job(job_id)).document.name == name:
                yield record

    def retry_of(self, record: JobRecord) -> JobRecord | None:
        """None when there is none, or it was forgotten."""
        retry = self.job(record.retried_as or 0)
        return retry if retry and record.admitted.token in retry.admitted.lineage else None

    def earlier_stage(self, record: JobRecord) -> JobRecord | None:
        """None when the job has none, or its files are gone."""
        job_id, token = record.earlier_stage or (0, "")
        earlier = self.job(job_id)
        return earlier if earlier and earlier.admitted.token == token and not earlier.emptied else None

    def followers(self, record: JobRecord) -> list[int]:
        """The open jobs that take this one's files."""
        return [each for each in record.later_stages if self._following.get(each) == record.admitted.job]

    def ended(self) -> list[ArchivedJob]:
        return [*self.rejected.entries.values(), *self.finished.entries.values()]

    def owned(self, token: str) -> bool:
        return token in self._owners

    def next_to_expire(self, quotas: Quotas) -> tuple[float, JobRecord] | None:
        """The job that is to be forgotten first, and when, on the fleet's clock."""
        needed = set(self._following.values())
        oldest = []
        for kept in (self.finished, self.rejected):
            too_many = len(kept.spare) > quotas.finished_jobs
            if too_many and (spare := next(filterfalse(needed.__contains__, kept.spare), None)):
                return 0, kept[spare]
            if first := next(filterfalse(needed.__contains__, kept.entries), None):
                oldest.append((kept.entries[first].ended_clock + quotas.retention, first, kept))
        if not oldest:
            return None
        due, job, kept = min(oldest)
        return due, kept[job]

    def fold(self, seq: int, batch: ResultBatch | None) -> Folded | None:
        self.results_seq = seq
        job = self.open.get(batch.job) if batch else None
        if batch is None or job is None or job.admitted.token != batch.token:
            return None
        folded = self._changing(batch.job).fold(seq, batch)
        self._resize(job)
        if batch.use and (batch.items or batch.stopped) and not self._is_repeat(batch, batch.use.ended_at):
            meter_batch(job, batch, batch.use, self.usage_book)
        return folded

    def _is_repeat(self, batch: ResultBatch, ended_at: float) -> bool:
        if not (member := self.members.get(batch.member)):
            return False
        checksum = zlib.crc32(f"{batch.lease} {(batch.items or batch.stopped).first} {ended_at}".encode())
        if checksum in member.metered:
            return True
        member.metered.append(checksum)
        del member.metered[:-_REMEMBERED_BATCHES]
        return False

    def apply(self, record: Record) -> None:
        self.clock = record.clock
        match change := record.change:
            case journal.Elected():
                self._elect(change, record.at)
            case journal.Admitted():
                self._admit(change)
            case journal.Aliased():
                self._alias(change)
            case journal.Stopped() | journal.Ended():
                self._stop(change)
            case (
                journal.Evicted()
                | journal.Judged()
                | journal.Attendance()
                | journal.Dropped()
                | journal.Held()
                | journal.Idled()
                | journal.Updated()
            ):
                self._change_job(self._changing(change.job), change, record.at)
            case journal.Appended() | journal.Closed() | journal.Discarded():
                self._change_open_job(self._changing(change.job), change)
            case journal.Forgotten():
                self._remove(change.job)
            case journal.Fetched() | journal.Emptied():
                self._give_up_results(change)
            case journal.Joined():
                self._join(change.member)
            case journal.Snapshotted():
                self._note_snapshot(change)
            case journal.PersonChanged() | journal.Usage():
                self._change_people(change)
            case journal.Pulse():
                pass
            case _:
                self._change_members(change, record.at)

    def _change_members(self, change: journal.Membership | journal.OfOneMember, results_seq: int) -> None:
        if not isinstance(change, journal.Membership):
            self._change_member(self.members[change.member], change, results_seq)
            return
        self.member_logins = changed_logins(self.member_logins, change)
        if isinstance(change, journal.MemberForgotten):
            self.members.pop(change.member, None)

    def _change_job(self, job: JobRecord, change: journal.Change, results_seq: int) -> None:
        match change:
            case journal.Evicted():
                job.evict(change.member, change.items, results_seq)
            case journal.Judged():
                job.judge(change)
            case journal.Attendance():
                job.unattended_since = None if change.present else self.clock
            case journal.Dropped() | journal.Held() | journal.Idled() | journal.Updated():
                job.steer(change)

    def _change_open_job(self, job: JobRecord, change: journal.OfOpenJobs) -> None:
        known = set(job.contents) if isinstance(change, journal.Appended) and change.contents else None
        job.change_open(change)
        if known is not None:
            new = {token: size for token, size in job.contents.items() if token not in known}
            self._index(change.job, None, (), new)
            self.stored.add(job.owner, new)
        self._resize(job)

    def _resize(self, job: JobRecord) -> None:
        self.stored.resize(job.owner, job.admitted.token, job.size + job.saved_bytes)

    def _elect(self, change: journal.Elected, results_seq: int) -> None:
        self.submissions_seq = change.submissions_seq
        if results_seq < self.results_seq:
            self.results_seq = results_seq
            self.snapshot_results_seq = min(self.snapshot_results_seq, results_seq)
            for job_id in self.open:
                self._changing(job_id).rewind(results_seq)

    def _note_snapshot(self, change: journal.Snapshotted) -> None:
        self.snapshot_names = frozenset((change.name, *(each.name for each in change.parts)))
        self.snapshot_results_seq = change.results_seq
        for job_id, job in self.open.items():
            if job.exit_log or job.discarded:
                self._disown(unneeded := self._changing(job_id).trim(change.results_seq))
                self.stored.remove(job.owner, unneeded)
                self._resize(job)

    def _admit(self, change: journal.Admitted) -> None:
        self._take_id(change.job)
        job = JobRecord(admitted=change, admitted_clock=self.clock, unfetched="nothing")
        if change.rejected:
            job.outcome, job.reason, job.ended_clock = JobState.REJECTED, change.rejected, self.clock
        elif change.retry_of is not None:
            earlier = self.finished[change.retry_of]
            job.inherit(earlier)
            earlier.retried_as = change.job
            self._save(earlier)
            if earlier.document.person == job.document.person:
                job.later_stages = earlier.later_stages.copy()
                for follower in self.followers(earlier):
                    self._follow(self._changing(follower), job)
        if change.earlier_stage is not None:
            self._add_stage(job, self.known_job(change.earlier_stage))
        self._save(job)
        self._index(change.job, change.key, (), job.owns)
        self.stored.add(job.owner, job.sizes)
        insort(self.ids, change.job)

    def _add_stage(self, job: JobRecord, earlier: JobRecord) -> None:
        self._follow(job, earlier)
        job.first_stage, job.depth = earlier.first_stage or earlier.admitted.job, earlier.depth + 1
        remembered = (each for each in earlier.later_stages if each in self.open or each in self.finished)
        earlier.later_stages = list(dict.fromkeys([*remembered, job.admitted.job]))
        self._save(earlier)

    def _follow(self, job: JobRecord, earlier: JobRecord) -> None:
        job.earlier_stage = earlier.admitted.job, earlier.admitted.token
        self._following[job.admitted.job] = earlier.admitted.job

    def _alias(self, change: journal.Aliased) -> None:
        self._take_id(change.alias)
        if job := self.job(change.job):
            self.aliases[change.alias] = change.job
            job.aliases.append(change.alias)
            if len(job.aliases) > _MAX_ALIASES:
                del self.aliases[job.aliases.pop(0)]
            self._save(job)

    def _take_id(self, job_id: int) -> None:
        self.submissions_seq = job_id
        # Only a rolled-back submissions stream gives out an id twice. The newer job takes it.
        if job_id not in self.aliases:
            self._remove(job_id)
        elif job := self.job(self.aliases.pop(job_id)):
            job.aliases.remove(job_id)
            self._save(job)

    def _stop(self, change: journal.Stopped | journal.Ended) -> None:
        job = self._changing(change.job)
        job.outcome, job.reason = change.state, change.reason
        if isinstance(change, journal.Ended):
            job.ended_clock, job.retries, job.gangs = self.clock, [], {}
            self._following.pop(change.job, None)
            self._save(self.open.pop(change.job))
        else:
            job.held_up |= change.held_up

    def _give_up_results(self, change: journal.Fetched | journal.Emptied) -> None:
        for job_id in change.jobs if isinstance(change, journal.Fetched) else [change.job]:
            job = self.finished[job_id]
            if isinstance(change, journal.Emptied):
                self._disown(job.owns)
                self.stored.remove(job.owner, job.sizes)
                job.emptied = True
            job.unfetched = "nothing"
            self._save(job)

    def _archive_for(self, entry: ArchivedJob) -> Archive:
        return self.rejected if entry.state is JobState.REJECTED else self.finished

    def _changing(self, job_id: int) -> JobRecord:
        self._packed.pop(job_id, None)
        return self.open[job_id]

    def _save(self, job: JobRecord) -> None:
        """Files a changed record. An ended job is kept packed, so it has to be saved after each change."""
        self._packed.pop(job.admitted.job, None)
        if not job.final:
            self.open[job.admitted.job] = job
        else:
            (self.rejected if job.admitted.rejected else self.finished).put(job)

    def _index(self, job_id: int, key: str | None, aliases: Iterable[int], owns: Iterable[str]) -> None:
        for alias in aliases:
            self.aliases[alias] = job_id
        if key:
            self.keys[key] = max(job_id, self.keys.get(key, 0))
        for token in owns:
            self._owners[token] = self._owners.get(token, 0) + 1

    def _remove(self, job_id: int) -> None:
        if job := self.job(job_id):
            self.open.pop(job_id, None)
            self._following.pop(job_id, None)
            self.finished.discard(job_id)
            self.rejected.discard(job_id)
            del self.ids[bisect_left(self.ids, job_id)]
            for alias in job.aliases:
                del self.aliases[alias]
            if self.keys.get(key := job.admitted.key or "") == job_id:
                del self.keys[key]
            self._disown(job.owns)
            self.stored.remove(job.owner, job.sizes)

    def _disown(self, tokens: Iterable[str]) -> None:
        for token in tokens:
            self._owners[token] -= 1
            if not self._owners[token]:
                del self._owners[token]
                self.last_freed.append(token)

    def _change_people(self, change: journal.PersonChanged | journal.Usage) -> None:
        if isinstance(change, journal.Usage):
            self.usage = change.averages
        else:
            self._put_people([change.person])

    def _put_people(self, people: Iterable[Person]) -> None:
        self.people.update((each.name, each) for each in people)
        self.admins = [name for name, each in self.people.items() if each.admin]

    def _join(self, incarnation: Incarnation) -> None:
        member = self.members.setdefault(incarnation.name, MemberRecord(incarnation=incarnation))
        if member.incarnation != incarnation:
            # Whoever repairs a machine restarts its daemon.
            member.marks = {}
        lost = member.incarnation.label
        for job_id, job in self.open.items() if not member.up else ():
            if any(each.ran_under(lost) for each in job.retries):
                self._changing(job_id).rejoined(lost, died=member.incarnation != incarnation)
        member.incarnation, member.up = incarnation, True

    def _change_member(self, member: MemberRecord, change: journal.Change, results_seq: int) -> None:
        match change:
            case journal.Lost():
                member.up, member.hosting = False, None
                loss = partial(PastRun, member=change.member, lease=change.start, ending="lost")
                for job_id, items in change.running.items():
                    job, long = self._changing(job_id), change.long_running.get(job_id, NOTHING)
                    job.note_loss(loss(doubtful=False), items - long, results_seq)
                    job.note_loss(loss(doubtful=True), items & long, results_seq)
                for run in change.unreported:
                    meter_loss(self._changing(run.job), change.member, run, self.clock, self.usage_book)
            case journal.Hosting(leases=list(changed)):
                leases = {each.id: each for each in (*(member.hosting or ()), *changed)}
                for ended in change.ended:
                    del leases[ended]
                member.hosting = list(leases.values())
            case journal.Hosting():
                member.hosting = None
            case journal.Cordoned():
                member.cordoned, member.evict_at = change.cordoned, change.evict_at
            case journal.Marked():
                member.marks[change.program] = change
                for job_id, job in self.open.items():
                    if job.retries and job.document.program_key == change.program:
                        self._changing(job_id).forgive(change.member)
            case journal.Unmarked():
                del member.marks[change.program]
