"""Decides how long ended jobs are kept, and when stored results and objects are deleted.

Several jobs can use one object. It is spared while a job in the ledger owns it; while it is pinned, by an
upload or an admission that is under way; and while it is promised, from when a client is told that the store
has it until that client's job comes. A new leader does not know what clients were told: a job that then
comes too late is refused with `unknown_upload`, and is never admitted without its files.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, filterfalse, islice, repeat
from typing import Any

from cachetools import TTLCache

from meshd.leader.events import BeginUpload, FindUploads, ListStore, Purge, ReadOwnFiles, UploadEnded
from meshd.leader.handlers.backups import BackupHolds
from meshd.leader.handlers.procedures import (
    Procedure,
    Procedures,
    Until,
    catch_up_with_submissions,
    wait_for_journal,
    with_retries,
)
from meshd.leader.log.job_record import JobRecord
from meshd.leader.state.agenda import Timer
from meshd.leader.state.leader_state import LeaderState
from meshd_protocol import chunks, limits
from meshd_protocol.errors import ErrorCode, MeshdError, invalid, over_limit
from meshd_protocol.job import JobDocument
from meshd_protocol.journal import Emptied, Fetched, Forgotten, Pulse
from meshd_protocol.people import content_token
from meshd_protocol.units import format_size

SWEEP_SECONDS = 3600.0
_PROMISE_SECONDS = 3600.0
_MAX_PROMISES = 50_000
_MAX_ANSWERED = 1000
_MAX_TOKENS_A_PURGE = 64
_SHA256_LENGTH = 64
# A larger snapshot is taken later, and so serves more deletions.
_SNAPSHOT_DELAY_A_JOB = 0.002
# Longer than an outage that a leader survives. A store whose saves all time out must still get room back.
_SNAPSHOT_PATIENCE = 300.0


@dataclass(frozen=True)
class FoundUploads:
    """What the store holds of the uploads that a document names."""

    # By token.
    sizes: dict[str, int]
    # Where the chunks of its inputs begin and end.
    bounds: list[int]
    # By token, the size of each that only its `send_each` names.
    own_files: dict[str, int] = field(default_factory=dict)


class ObjectLifetime:
    def __init__(self, state: LeaderState, procedures: Procedures, backups: BackupHolds) -> None:
        self._state = state
        self._procedures = procedures
        self._backups = backups
        self._pins: Counter[str] = Counter()
        # By token, how many jobs are expected to name it.
        self._promises = TTLCache[str, int](_MAX_PROMISES, _PROMISE_SECONDS, lambda: state.now)
        # By person and token, the size of each upload that no job has taken yet.
        self._unclaimed = defaultdict[str, TTLCache[str, int]](
            lambda: TTLCache(_MAX_PROMISES, 2 * SWEEP_SECONDS, lambda: state.now)
        )
        self._answered: deque[str] = deque(maxlen=_MAX_ANSWERED)
        # Tokens to delete, in order. One purge runs at a time, so that they do not crowd out the journal.
        self._dead_results: dict[str, None] = {}
        self._dead_objects: dict[str, None] = {}
        # The sequence of the last of those results, at most; and when a snapshot has to be taken for them.
        self._dead_through = 0
        self.snapshot_due = math.inf
        self.snapshots_refused = 0
        self._collecting = False
        self._deleting: frozenset[str] = frozenset()
        # The objects that had no owner at the last hourly sweep.
        self._unowned: frozenset[str] = frozenset()
        self._unowned_at = -math.inf
        self.sweep_soon()

    def begin_upload(self, upload: BeginUpload, caller: str | None) -> Procedure[dict[str, Any]]:
        if upload.size is not None:
            self._check_size("it is", upload.size)
        elif self._state.ledger.owned(upload.token):
            raise invalid("upload: a job uses these inputs already, so they cannot change")
        if caller and not self._state.ledger.owned(upload.token):
            self._charge(caller, upload)
        yield from self._pin([upload.token])
        return {}

    def on_upload_ended(self, upload: UploadEnded) -> None:
        self._pins -= Counter([upload.token])
        # A request that is repeated because its answer was lost stands for no second job.
        new_job = upload.whole and upload.message_id not in self._answered
        if new_job and upload.message_id:
            self._answered.append(upload.message_id)
        self._promises[upload.token] = self._promises.get(upload.token, 0) + new_job

    def check_uploads(
        self, document: JobDocument, uploaders: Sequence[str], *, own_files: bool = False
    ) -> Procedure[FoundUploads]:
        """Raises unless the store has all that the document names, as its own person's or an uploader's.

        With `own_files`, that includes what its `send_each` lists. The check holds until the next `yield`.
        """
        people, places = [document.person, *uploaders], document.contents
        found = yield from self._find(places, people, document.upload)
        if not (own_files and document.send_each):
            return found
        token = next(filter(found.sizes.__contains__, map(content_token, people, repeat(document.send_each))))
        if found.sizes[token] > limits.OWN_FILES_BYTES:
            raise over_limit(f"send_each: it is over the limit of {format_size(limits.OWN_FILES_BYTES)}")
        listed: dict[str, str] = yield ReadOwnFiles(token, found.sizes[token])
        if len(listed) > limits.OWN_FILES:
            raise over_limit(f"send_each: it names more than the limit of {limits.OWN_FILES:,} contents")
        every = yield from self._find(listed | places, people, document.upload)
        return replace(
            found, own_files={each: size for each, size in every.sizes.items() if each not in found.sizes}
        )

    def check_contents(
        self, places: dict[str, str], people: Sequence[str | None]
    ) -> Procedure[dict[str, int]]:
        """The same for some files. `places` says where each is named. Returns their sizes, by token."""
        return (yield from self._find(places, people, None)).sizes

    def _find(
        self, places: dict[str, str], people: Sequence[str | None], upload: str | None
    ) -> Procedure[FoundUploads]:
        tokens = {sha256: [content_token(each, sha256) for each in people] for sha256 in places}
        contents = tuple(chain.from_iterable(tokens.values()))
        if not (named := {*contents, *filter(None, [upload])}):
            return FoundUploads({}, [])
        yield from self._pin(named)
        try:
            stored, chunk_names = yield FindUploads(contents, upload)
        finally:
            self._pins -= Counter(named)
        sizes = {}
        for sha256, place in places.items():
            if not (token := next(filter(stored.__contains__, tokens[sha256]), None)):
                fix = "upload it with api.upload"
                why = f"{place} ({sha256[:12]}) was not uploaded, or it has expired; {fix}"
                raise MeshdError(ErrorCode.UNKNOWN_UPLOAD, why)
            sizes[token] = stored[token]
        self._check_size("send: the files are", sum(sizes.values()))
        return FoundUploads(sizes, chunks.bounds_of(chunk_names) if upload else [])

    def on_job_arrived(self, tokens: Iterable[str]) -> None:
        """Redeems one promise for each upload that a job names."""
        for token in tokens:
            if (jobs := self._promises.pop(token, 0)) > 1:
                self._promises[token] = jobs - 1

    def size_of_inputs(self, owner: str, upload: str) -> int:
        """As far as this leader has received them."""
        return self._unclaimed[owner].get(upload, 0)

    def on_claimed(self, owner: str | None, tokens: Iterable[str]) -> None:
        """From now on the ledger counts these uploads, as a job's."""
        for token in tokens if owner else ():
            self._unclaimed[owner or ""].pop(token, None)

    def collect(self, results: Iterable[str], objects: Iterable[str], through_seq: int = 0) -> None:
        """Deletes what is under these tokens, unless it is needed by then. Results end at `through_seq`."""
        owned = self._state.ledger.owned
        if dead := sorted(filterfalse(owned, results)):
            self._dead_results |= dict.fromkeys(dead)
            self._dead_through = max(self._dead_through, through_seq)
        self._dead_objects |= dict.fromkeys(sorted(filterfalse(owned, objects)))
        if not self._collecting:
            self._procedures.start(self._collect())

    def sweep_soon(self) -> None:
        """Schedules a sweep for when a member that has just come will have stored its held results."""
        self._state.timers.set(self._state.now + self._state.settings.timings.lease, self._sweep, Timer.SWEEP)

    def _sweep(self) -> None:
        self._state.timers.set(self._state.now + SWEEP_SECONDS, self._sweep, Timer.SWEEP)
        self._procedures.start(with_retries(self._state, self._find_unowned))

    def _find_unowned(self) -> Procedure[None]:
        """Finds late results of forgotten jobs, purges that a crash cut short, and unused uploads."""
        state, listed = self._state, (yield ListStore())
        results, unowned = (frozenset(filterfalse(state.ledger.owned, each)) for each in listed)
        objects = unowned.intersection(state.ledger.last_freed)
        # An upload has no owner until its job is submitted, so it gets the usual time between two sweeps.
        if state.now - self._unowned_at >= SWEEP_SECONDS * 0.99:
            objects |= unowned & self._unowned
            self._unowned, self._unowned_at = unowned - objects, state.now
        if results or objects:
            # To a deposed leader, its successor's jobs look unowned too.
            state.journal.record(Pulse())
            self.collect(results, objects, state.ledger.results_seq)

    def _collect(self) -> Procedure[None]:
        self._collecting = True
        while self._dead_results or self._dead_objects:
            results, objects = _take_some(self._dead_results), _take_some(self._dead_objects)
            yield from self._wait_for_snapshot(self._dead_through)
            # Content goes apart, since whoever uploads it again has to wait until its purge is over.
            contents, own = (
                [each for each in objects if _is_content(each) is kind] for kind in (True, False)
            )
            for some in filter(any, (([], contents), (results, own))):
                yield from with_retries(self._state, partial(self._purge, *some))
        self._collecting = False

    def _wait_for_snapshot(self, seq: int) -> Procedure[None]:
        """Usage, and an emptied job's counts, are replayed from results until a snapshot holds them."""
        ledger, delay = self._state.ledger, len(self._state.ledger.open) * _SNAPSHOT_DELAY_A_JOB
        self.snapshot_due, refused = self._state.now + delay, self.snapshots_refused

        def may_delete() -> bool:
            # On a full disk there may be no snapshot until something is deleted.
            saved = ledger.snapshot_results_seq >= min(seq, ledger.results_seq)
            return saved or self.snapshots_refused > refused

        yield Until(may_delete, delay + _SNAPSHOT_PATIENCE)
        self.snapshot_due = math.inf

    def _purge(self, results: list[str], objects: list[str]) -> Procedure[None]:
        state, began = self._state, self._state.now
        if shared := any(map(_is_content, objects)):
            # A job that the stream has acknowledged may name this content, and so may a newer leader's.
            yield from catch_up_with_submissions(state)
            began = state.now
            state.journal.writer.confirm()
        yield from wait_for_journal(state)
        yield Until(self._backups.allow_deleting)
        if shared and state.now - began > state.settings.timings.takeover:
            why = "the journal answered so late that another may lead by now"
            raise MeshdError(ErrorCode.UNAVAILABLE, why)
        self._deleting = frozenset(filterfalse(self._is_needed, objects))
        try:
            if results or self._deleting:
                yield Purge(frozenset(results), self._deleting)
        finally:
            self._deleting = frozenset()

    def _is_needed(self, token: str) -> bool:
        return token in self._pins or token in self._promises or self._state.ledger.owned(token)

    def _pin(self, tokens: Collection[str]) -> Procedure[None]:
        yield Until(lambda: self._deleting.isdisjoint(tokens))
        self._pins.update(tokens)

    def _charge(self, person: str, upload: BeginUpload) -> None:
        unclaimed = self._unclaimed[person]
        before = unclaimed.get(upload.token, 0)
        if more := max(before + upload.added, upload.size or 0) - before:
            if why := self._state.people.store_excess(person, sum(unclaimed.values()) + more):
                raise over_limit(why)
            unclaimed[upload.token] = before + more

    def _check_size(self, what: str, size: int) -> None:
        if size > (quota := self._state.job_quota):
            limit = f"the quota of {format_size(quota)} a job ([limits] job_bytes)"
            raise over_limit(f"{what} {format_size(size)}, over {limit}")


def _is_content(token: str) -> bool:
    return len(token) == _SHA256_LENGTH


def _take_some(tokens: dict[str, None]) -> list[str]:
    some = list(islice(tokens, _MAX_TOKENS_A_PURGE))
    for token in some:
        del tokens[token]
    return some


class Retention:
    def __init__(self, state: LeaderState, objects: ObjectLifetime) -> None:
        self._state = state
        self._objects = objects
        # Jobs whose results have been read since the last record of that.
        self._delivered: dict[int, None] = {}

    def check_unneeded(self, record: JobRecord) -> None:
        job = record.admitted.job
        if not record.final:
            raise MeshdError(ErrorCode.NOT_FINAL, f"job {job} has not ended; cancel it first")
        if followers := self._state.ledger.followers(record):
            why = f"job {followers[0]} takes the files of job {job}, and has not ended"
            raise MeshdError(ErrorCode.NOT_FINAL, f"{why}; wait for it, or cancel it")

    def forget(self, record: JobRecord) -> None:
        self._state.journal.record(Forgotten(job=record.admitted.job))
        self._objects.collect(() if record.emptied else record.tokens, record.owns, self._last_seq(record))

    def empty(self, record: JobRecord) -> None:
        """Deletes what an ended job has stored, and keeps its status."""
        if not record.emptied and not record.admitted.rejected:
            owned = record.owns
            self._state.journal.record(Emptied(job=record.admitted.job))
            self._objects.collect(record.tokens, owned, self._last_seq(record))
            self.expire()

    def expire(self) -> None:
        """Forgets the jobs whose time has come, and sets a timer for the next."""
        state = self._state
        while oldest := state.ledger.next_to_expire(state.settings.quotas):
            clock, record = oldest
            if (due := state.journal.local_time(clock)) > state.now:
                state.timers.set(due, self.expire, Timer.RETENTION)
                return
            self.forget(record)

    def _last_seq(self, record: JobRecord) -> int:
        """A retry that has run nothing does not know where the results that it inherited end."""
        return record.last_seq or (self._state.ledger.results_seq if record.admitted.lineage else 0)

    def on_delivered(self, job_id: int) -> None:
        self._delivered[job_id] = None

    def record_deliveries(self) -> None:
        """Journals which jobs have been read to their end. Those need not last for the whole retention."""
        records, self._delivered = filter(None, map(self._state.ledger.finished.get, self._delivered)), {}
        if jobs := [each.admitted.job for each in records if each.unfetched == "records"]:
            self._state.journal.record(Fetched(jobs=jobs))
            self.expire()
