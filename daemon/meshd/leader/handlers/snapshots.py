"""Takes snapshots of the ledger, so that the journal and the submissions behind them can be purged."""

from meshd.leader.events import Compact, SaveSnapshot, SnapshotOutcome, Trim
from meshd.leader.handlers.backups import BackupHolds
from meshd.leader.handlers.objects import ObjectLifetime
from meshd.leader.handlers.procedures import Procedure, Procedures, Until, wait_for_journal, with_retries
from meshd.leader.log.replay import replay_cost
from meshd.leader.log.writer import entry_id
from meshd.leader.state.leader_state import LeaderState
from meshd_protocol.journal import Pulse, Snapshotted
from meshd_protocol.results import CHUNK_BYTES

# Many open jobs are snapshotted less often, so that snapshots stay a fixed share of the leader's work.
_COST_A_JOB = replay_cost(0) // 8
_RETRY_SECONDS = 2.0


class Snapshots:
    def __init__(
        self, state: LeaderState, procedures: Procedures, objects: ObjectLifetime, backups: BackupHolds
    ) -> None:
        self._backups = backups
        self._state = state
        self._procedures = procedures
        self._objects = objects
        self._saving = False
        self._tries = 0
        # Set when a snapshot is due whatever a replay would cost: to replace a failed one, or to free room.
        self._owed_at: float | None = None

    def on_lost(self) -> None:
        """Has a snapshot taken at once. Nobody else can lead until then, since the journal was purged."""
        self._owed_at = self._state.now
        self._keep_parts(frozenset())

    def save_soon(self) -> None:
        if self._owed_at is None and not self._saving:
            self._owed_at = self._state.now

    def save_if_due(self) -> None:
        state = self._state
        if self._owed_at is None:
            least = state.settings.snapshot_every * replay_cost(0)
            due = state.journal.cost >= least + _COST_A_JOB * len(state.ledger.open)
            due = due or state.now >= self._objects.snapshot_due
        else:
            due = state.now >= self._owed_at
        if due and not self._saving and (seq := state.journal.writer.written_through) is not None:
            self._procedures.start(self._save(seq))

    def _save(self, journal_seq: int) -> Procedure[None]:
        state, ledger = self._state, self._state.ledger
        state.journal.reset_cost()
        self._saving, self._owed_at, self._tries = True, None, self._tries + 1
        snapshot, blobs = self._pack(f"{entry_id(state.epoch, journal_seq)}-{self._tries}", journal_seq)
        outcome: SnapshotOutcome = yield SaveSnapshot(blobs)
        self._saving, present = False, outcome.present
        self._objects.snapshots_refused += outcome.refused
        # Each deletion waits for a record, which shows that no successor has saved a snapshot of its own.
        if outcome.whole and present >= {snapshot.name, *(each.name for each in snapshot.parts)}:
            going = (
                (job, job.to_trim(snapshot.results_seq))
                for job in ledger.open.values()
                if job.exit_log or job.discarded
            )
            trims = [
                Trim(job.admitted.token, each.batches[-1].seq if each.batches else 0, each.objects)
                for job, each in going
                if each
            ]
            contents = [token for job in ledger.open.values() for token in job.contents]
            state.journal.record(snapshot)
            if contents:
                self._objects.collect((), contents)
            replaced = present - ledger.snapshot_names
            self._delete(Compact(journal_seq + 1, snapshot.submissions_seq + 1, replaced))
            for trim in trims:
                self._delete(trim)
        else:
            self._owed_at = state.now + _RETRY_SECONDS
            self._keep_parts(ledger.snapshot_names & present)
            if debris := present - ledger.snapshot_names:
                state.journal.record(Pulse())
                self._delete(Compact(0, 0, debris))

    def _pack(self, name: str, journal_seq: int) -> tuple[Snapshotted, dict[str, bytes]]:
        """Returns the record that will name the snapshot, and the blobs that are not stored yet."""
        ledger = self._state.ledger
        blobs, parts = {name: ledger.snapshot()}, []
        for letter, archive in (("f", ledger.finished), ("r", ledger.rejected)):
            every, new = archive.pack_parts(f"{name}-{letter}")
            parts += every
            blobs |= new
        snapshot = Snapshotted(
            name=name,
            chunks=-(-len(blobs[name]) // CHUNK_BYTES),
            journal_seq=journal_seq,
            results_seq=ledger.results_seq,
            submissions_seq=ledger.submissions_seq,
            parts=parts,
        )
        return snapshot, blobs

    def _delete(self, deletion: Compact | Trim) -> None:
        def chore() -> Procedure[None]:
            yield from wait_for_journal(self._state)
            backups = self._backups
            yield Until(backups.allow_compacting if isinstance(deletion, Compact) else backups.allow_deleting)
            yield deletion

        self._procedures.start(with_retries(self._state, chore))

    def _keep_parts(self, names: frozenset[str]) -> None:
        for archive in (self._state.ledger.finished, self._state.ledger.rejected):
            archive.keep_parts(names)
