"""Jobs that are `open`: items are appended while they run, and results that a reader has taken are dropped.

An append stores its inputs first, under a name of their own. The journal record then gives them their
indexes. So an append that a crash cuts short adds nothing, and a deposed leader overwrites nothing.
A few small inputs go into the record itself, and into the leases, which saves a write and a read in turn.
"""

import itertools
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from meshd.leader.events import StoreChunks
from meshd.leader.handlers.objects import ObjectLifetime
from meshd.leader.handlers.procedures import Procedure
from meshd.leader.handlers.snapshots import Snapshots
from meshd.leader.state.entities import OpenJob
from meshd.leader.state.leader_state import LeaderState
from meshd_protocol import api, chunks, limits
from meshd_protocol.answers import Added
from meshd_protocol.errors import ErrorCode, MeshdError, invalid, over_limit
from meshd_protocol.journal import Appended, Closed, Discarded
from meshd_protocol.people import content_token
from meshd_protocol.ranges import Ranges
from meshd_protocol.units import format_size

# Room is freed at a snapshot. One is taken once it would free this much, or an eighth of the job's quota.
_WORTH_FREEING = 16 * limits.MIB
# Of one append, and of a job's in the ledger, which every snapshot holds.
_MAX_INLINE_BYTES, _MAX_INLINE_TOTAL, _MAX_INLINE_CHUNKS = 4 * limits.KIB, 256 * limits.KIB, 1000


@dataclass(eq=False)
class AppendHandler:
    _state: LeaderState
    _objects: ObjectLifetime
    _snapshots: Snapshots

    def __post_init__(self) -> None:
        self._numbers = itertools.count()

    def append(self, request: api.AppendRequest, message_id: str | None) -> Procedure[dict[str, Any]]:
        key, count = request.key or message_id, len(request.inputs)
        if (first := self._repeated(request, key)) is None:
            job, pieces = self._taking_items(request), list(chunks.fitted(request.inputs, 0))
            if _fits_inline(job, pieces):
                named = {"": pieces[0]}
            else:
                named = {f"in-{self._state.epoch.token}-{next(self._numbers)}": piece for piece in pieces}
                yield StoreChunks(job.token, {name: piece.data for name, piece in named.items()})
            found = yield from self._sizes_of_contents(job, [*request.objects, *request.keep])
            if (first := self._repeated(request, key)) is None:
                first = self._record(job, request, key, named, found)
        return Added(job=request.job, first=first, count=count).model_dump()

    def close(self, request: api.CloseRequest) -> None:
        record = self._state.ledger.known_job(request.job)
        if not (record.admitted.spec and record.document.open):
            raise invalid(f"job {request.job} was not submitted as open")
        if (job := self._state.jobs.find(record.admitted.job)) and not record.closed:
            self._state.journal.record(Closed(job=job.id))
            self._state.agenda.ask_for_review(job)

    def discard(self, job_id: int, items: Ranges) -> None:
        """Gives up the records of these items of an open job, which their reader has taken."""
        state = self._state
        job = state.jobs.find(state.ledger.known_job(job_id).admitted.job)
        if job and job.document.open and (new := (items & job.record.settled) - job.record.discarded):
            state.journal.record(Discarded(job=job.id, items=new))
            quota = min(state.job_quota, state.people.limits(job.owner).max_bytes or state.job_quota)
            worth = min(_WORTH_FREEING, quota // 8)
            if job.record.size + sum(job.record.contents.values()) > worth and job.record.freeable() > worth:
                self._snapshots.save_soon()

    def _sizes_of_contents(self, job: OpenJob, contents: list[str]) -> Procedure[dict[str, int]]:
        """Raises unless the store has them. It has those that the job holds already."""
        person, held = job.document.person, job.record.contents
        if held.keys() >= (tokens := {content_token(person, each) for each in contents}):
            return {token: held[token] for token in sorted(tokens)}
        places = dict.fromkeys(contents, "objects: one of them")
        return (yield from self._objects.check_contents(places, [person]))

    def _repeated(self, request: api.AppendRequest, key: str | None) -> int | None:
        """The first index that an earlier copy of the request was given."""
        record = self._state.ledger.known_job(request.job)
        if request.offset is None:
            return record.append_keys.get(key or "")
        if request.offset + len(request.inputs) <= record.total:
            return request.offset
        if request.offset != record.total:
            raise invalid(
                f"offset: job {request.job} has {record.total:,} items, and the next come after them"
            )
        return None

    def _taking_items(self, request: api.AppendRequest) -> OpenJob:
        state, record = self._state, self._state.ledger.known_job(request.job)
        job = state.jobs.find(record.admitted.job)
        if job is None or record.outcome or not record.takes_items:
            early = record.outcome and not record.closed
            why = f"it is {record.outcome}" if early else "it was closed, or not submitted as open"
            raise MeshdError(ErrorCode.CLOSED, f"job {request.job} takes no more items: {why}")
        if len(record.chunks) >= limits.INPUT_CHUNKS:
            fix = "append more inputs at a time, or read its results with discard"
            raise over_limit(f"job {job.id} holds the limit of {limits.INPUT_CHUNKS:,} appends; {fix}")
        if record.size > state.job_quota:
            raise over_limit(f"job {job.id} is over the quota of {format_size(state.job_quota)} a job")
        if excess := state.people.store_excess(job.owner):
            raise over_limit(excess)
        return job

    def _record(
        self,
        job: OpenJob,
        request: api.AppendRequest,
        key: str | None,
        named: dict[str, chunks.Chunk],
        sizes: dict[str, int],
    ) -> int:
        if self._taking_items(request) is not job:
            raise MeshdError(ErrorCode.CLOSED, f"job {request.job} is gone, and its id is another job's")
        first, person = job.record.total, job.document.person
        used, kept = (
            [content_token(person, each) for each in some] for some in (request.objects, request.keep)
        )
        added = [
            chunks.AppendedChunk(
                first + piece.start,
                first + piece.stop,
                name,
                len(piece.data),
                tuple(used),
                b"" if name else piece.data,
            )
            for name, piece in named.items()
        ]
        own_key = key if request.offset is None else None
        self._state.journal.record(Appended(job=job.id, chunks=added, key=own_key, contents=sizes, kept=kept))
        self._objects.on_job_arrived(sizes)
        self._objects.on_claimed(job.owner, sizes)
        self._state.leases.add_items(job, Ranges.span(first, job.record.total))
        return first


def _fits_inline(job: OpenJob, pieces: list[chunks.Chunk]) -> bool:
    held = job.record.chunks
    if len(pieces) > 1 or len(pieces[0].data) > _MAX_INLINE_BYTES or len(held) >= _MAX_INLINE_CHUNKS:
        return False
    return sum(map(len, map(attrgetter("data"), held))) < _MAX_INLINE_TOTAL
