"""Keeps the store bounded: snapshots that let the journal be purged, and sweeps for what nobody owns."""

import math
from itertools import filterfalse

from meshd.leader.durable.writer import entry_id
from meshd.leader.events import Compact, Purge, SaveSnapshot, SnapshotSaved, Surveyed, Trim
from meshd.leader.term import Term, weight
from meshd_protocol.journal import Pulse, Snapshotted
from meshd_protocol.results import CHUNK_BYTES

SURVEY_SECONDS = 3600.0
LEAST_DEBT = 500 * weight(0)
# Many open jobs are snapshotted less often, so that snapshots stay a fixed share of the leader's work.
_DEBT_A_JOB = weight(0) // 8
_RETRY_SECONDS = 2.0


class Compaction:
    def __init__(self, term: Term, least_debt: int) -> None:
        self._term = term
        self._least_debt = least_debt
        self._saving: Snapshotted | None = None
        self._unowned: frozenset[str] = frozenset()
        self._unowned_at = -math.inf
        self._tries = 0
        # Set when a snapshot is due whatever the debt: the last one has failed, or is gone.
        self._owed_at: float | None = None

    def snapshots_lost(self) -> None:
        """The journal was purged below a snapshot that is gone, so nobody else could lead until the next."""
        self._owed_at = self._term.now
        self._keep_parts(frozenset())

    def snapshot_if_due(self) -> list[SaveSnapshot]:
        term, ledger = self._term, self._term.ledger
        if self._owed_at is None:
            due = term.debt >= self._least_debt + _DEBT_A_JOB * len(ledger.open)
        else:
            due = term.now >= self._owed_at
        if self._saving or not due or (seq := term.writer.written_through) is None:
            return []
        term.debt, self._owed_at, self._tries = 0, None, self._tries + 1
        name = f"{entry_id(term.epoch, seq)}-{self._tries}"
        blobs, parts = {name: ledger.snapshot()}, []
        for letter, archive in (("f", ledger.finished), ("r", ledger.rejected)):
            every, new = archive.pack_parts(f"{name}-{letter}")
            parts += every
            blobs |= new
        self._saving = Snapshotted(
            name=name,
            chunks=-(-len(blobs[name]) // CHUNK_BYTES),
            journal_seq=seq,
            results_seq=ledger.results_seq,
            submissions_seq=ledger.submissions_seq,
            parts=parts,
        )
        return [SaveSnapshot(blobs)]

    def saved(self, event: SnapshotSaved) -> None:
        """A purge ignores the fence, so each waits for a record. That shows that no successor has saved."""
        term, snapshot, self._saving = self._term, self._saving, None
        assert snapshot is not None
        if not event.whole or not event.present >= {snapshot.name, *(each.name for each in snapshot.parts)}:
            self._owed_at = term.now + _RETRY_SECONDS
            self._keep_parts(term.ledger.snapshot_names & event.present)
            if debris := event.present - term.ledger.snapshot_names:
                term.record(Pulse())
                term.emit(Compact(0, 0, debris))
            return
        trims = [
            Trim(job.admitted.token, going[-1].seq, tuple(each.spilled for each in going if each.spilled))
            for job in term.ledger.open.values()
            if (going := job.surplus(snapshot.results_seq))
        ]
        term.record(snapshot)
        replaced = event.present - term.ledger.snapshot_names
        term.emit(Compact(snapshot.journal_seq + 1, snapshot.submissions_seq + 1, replaced))
        for trim in trims:
            term.emit(trim)

    def surveyed(self, survey: Surveyed) -> None:
        """Finds late results of forgotten jobs, purges that a crash cut short, and unused uploads."""
        term, ledger = self._term, self._term.ledger
        results, unowned = (
            frozenset(filterfalse(ledger.owned, each)) for each in (survey.results, survey.objects)
        )
        objects = unowned.intersection(ledger.last_freed)
        # An upload has no owner until its job is submitted, so it gets the usual time between two surveys.
        if term.now - self._unowned_at >= SURVEY_SECONDS * 0.99:
            objects |= unowned & self._unowned
            self._unowned, self._unowned_at = unowned - objects, term.now
        purge = Purge(results=results, objects=objects)
        if purge.results or purge.objects:
            # To a deposed leader, its successor's jobs look unowned too.
            term.record(Pulse())
            term.emit(purge)

    def _keep_parts(self, names: frozenset[str]) -> None:
        for archive in (self._term.ledger.finished, self._term.ledger.rejected):
            archive.keep_parts(names)
