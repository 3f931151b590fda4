"""Keeps the store bounded: snapshots that let the journal be purged, and sweeps for what nobody owns."""

from itertools import filterfalse

from meshd.leader.durable.writer import entry_id
from meshd.leader.events import Compact, Purge, SaveSnapshot, SnapshotSaved, Surveyed, Trim
from meshd.leader.term import Term, weight
from meshd_protocol.journal import Pulse, Snapshotted

SURVEY_SECONDS = 3600.0
LEAST_DEBT = 500 * weight(0)
# A large ledger is snapshotted less often, so that snapshots stay a fixed share of the leader's work.
_DEBT_A_JOB = weight(0) // 8
_ENDED_FOR_ONE_OPEN = 10


class Compaction:
    def __init__(self, term: Term, least_debt: int) -> None:
        self._term = term
        self._least_debt = least_debt
        self._saving: Snapshotted | None = None
        self._unowned: frozenset[str] = frozenset()
        self._lost = False

    def snapshots_lost(self) -> None:
        """The journal was purged below a snapshot that is gone, so nobody else could lead until the next."""
        self._lost = True

    def snapshot_if_due(self) -> list[SaveSnapshot]:
        term, ledger = self._term, self._term.ledger
        due = self._least_debt + _DEBT_A_JOB * (len(ledger.open) + len(ledger.ids) // _ENDED_FOR_ONE_OPEN)
        if (
            self._saving
            or (term.debt < due and not self._lost)
            or (seq := term.writer.written_through) is None
        ):
            return []
        term.debt, self._lost = 0, False
        name = f"{entry_id(term.epoch, seq)}-{ledger.results_seq}"
        self._saving = Snapshotted(
            name=name,
            chunks=0,
            journal_seq=seq,
            results_seq=ledger.results_seq,
            submissions_seq=ledger.submissions_seq,
        )
        return [SaveSnapshot(name, ledger.snapshot())]

    def saved(self, event: SnapshotSaved) -> None:
        snapshot, self._saving = self._saving, None
        if snapshot and event.chunks is not None:
            trims = [
                Trim(job.admitted.token, going[-1].seq, tuple(each.spilled for each in going if each.spilled))
                for job in self._term.ledger.open.values()
                if (going := job.surplus(snapshot.results_seq))
            ]
            self._term.record(snapshot.model_copy(update={"chunks": event.chunks}))
            # A purge ignores the fence, so it has to wait for the record that names the snapshot.
            self._term.emit(Compact(snapshot.journal_seq + 1, snapshot.submissions_seq + 1, event.first_seq))
            for trim in trims:
                self._term.emit(trim)

    def surveyed(self, survey: Surveyed) -> None:
        """Finds late results of forgotten jobs, purges that a crash cut short, and unused uploads."""
        term, ledger = self._term, self._term.ledger
        results, unowned = (
            frozenset(filterfalse(ledger.owned, each)) for each in (survey.results, survey.objects)
        )
        # An upload has no owner until its job is submitted, so it gets the time between two surveys.
        purge = Purge(results=results, objects=unowned & self._unowned)
        self._unowned = unowned - purge.objects
        if purge.results or purge.objects:
            # To a deposed leader, its successor's jobs look unowned too.
            term.record(Pulse())
            term.emit(purge)
