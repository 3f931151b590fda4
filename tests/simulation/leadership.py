"""One campaign and the term that follows it: the shell around the real `Replay` and `Leader`."""

import math
from collections.abc import Callable, Generator

from meshd.base.effects import Publish
from meshd.leader import events
from meshd.leader.durable.replay import Replay, won
from meshd.leader.machine import Leader
from meshd.leader.term import Setting
from meshd_protocol.journal import Admitted


class Leadership:
    def __init__(self, daemon) -> None:
        self.leader: Leader | None = None
        self.daemon = daemon
        self._world = daemon.world
        self._store = daemon.world.store
        # How many times the store had been replaced when this began.
        self.era = daemon.world.era
        self._read = (0, 0)
        self._reading = self._catching_up = False

    @property
    def wake_at(self) -> float:
        return self.leader.wake_at if self.leader else math.inf

    def start(self, silent_for: float, above: int) -> None:
        steps = self._campaign(silent_for, above)

        def advance(answer: object) -> None:
            if answer is None:
                self.end("the campaign failed")
            elif operation := steps.send(answer):
                self._request(operation, advance)

        self._request(next(steps), advance)

    def end(self, why: str) -> None:
        self._world.trace(self.daemon, why)
        self.daemon.leadership = None
        self.daemon.election.lost(self.daemon.now)

    def tick(self) -> None:
        if self.wake_at <= self.daemon.now:
            self.tell(events.Tick())

    def tell(self, event: events.Event) -> None:
        if self.leader and self.daemon.leadership is self:
            effects = self.leader.handle(event, self.daemon.now)
            self._world.trace(self.daemon, "leader", event, effects)
            self._world.invariants.after_leader_event(self, event, effects)
            for effect in effects:
                if self.daemon.leadership is self:
                    self._perform(effect)

    def read_streams(self) -> None:
        """A pull consumer on each stream: nothing is skipped, and a failed pull is made again."""
        if self._reading or not self.leader:
            return
        self._reading, catching_up = True, self._catching_up
        store, (results_seq, submissions_seq) = self._store, self._read

        def pull() -> tuple:
            ends = store.results.last, store.submissions.last
            return store.results.after(results_seq), store.submissions.after(submissions_seq), ends

        def deliver(pulled: tuple | None) -> None:
            if pulled:
                results, submissions, self._read = pulled
                for seq, batch in results:
                    self.tell(events.ResultRead(seq, batch))
                for seq, document in submissions:
                    self.tell(events.Submitted(self._admitted(seq, document), 100))
                if catching_up:
                    self._catching_up = False
                    self.tell(events.CaughtUp())
            self._reading = False
            if self._catching_up or self._read != (store.results.last, store.submissions.last):
                self.read_streams()

        self._request(pull, deliver)

    def _campaign(self, silent_for: float, above: int) -> Generator:
        """Yields each operation on the store. Other daemons run in between, and None ends the campaign."""
        world, store, daemon = self._world, self._store, self.daemon
        messages, journal_seq = yield lambda: (list(store.journal.messages.values()), store.journal.last)
        replay = Replay(messages)
        if replay.snapshot:
            replay.restore(*(yield lambda: store.snapshot(replay.snapshot)))
        start = replay.start_of_results()
        batches, results, submissions = yield lambda: (
            store.results.after(start),
            store.results.last,
            store.submissions.last,
        )
        for seq, batch in batches:
            replay.fold(seq, batch)
        ends = {"journal_seq": journal_seq, "results": results, "submissions": submissions}
        epoch, bid = replay.bid(daemon.me, world.token(), above=above, **ends)
        yield lambda: True if world.append(bid) or won(bid, store.tail()) else None
        ledger = replay.ledger
        for seq, batch in (yield lambda: store.results.after(ledger.results_seq)):
            replay.fold(seq, batch)
        self.leader = Leader(
            Setting(daemon.me, world.subjects, world.timings, world.quotas),
            epoch,
            ledger,
            events.Tail(bid.after + 1, bid.id),
            daemon.now,
            silent_for=silent_for,
            debt=replay.debt,
            least_debt=world.least_debt,
        )
        self._read = ledger.results_seq, ledger.submissions_seq
        world.invariants.elected(self)
        world.faults.ambush(0.4)
        self.read_streams()
        yield None

    def _perform(self, effect: events.Effect) -> None:
        world, store = self._world, self._store
        match effect:
            case Publish():
                world.publish(self.daemon, effect.message)
            case events.Append():
                self._request(lambda: world.append(effect), self._appended, lingers=True)
            case events.Inspect():
                self._request(store.tail, lambda tail: self.tell(events.Inspected(tail)))
            case events.CatchUp():
                self._catching_up = True
                self.read_streams()
            case events.SaveSnapshot():
                room = world.random.randrange(len(effect.blobs)) if store.full else len(effect.blobs)
                self._request(lambda: store.save_snapshot(effect.blobs, room), self._saved)
            case events.Compact():
                self._request(lambda: world.compact(effect))
            case events.Survey():
                self._request(store.survey, lambda survey: survey and self.tell(survey))
            case events.Purge():
                self._request(lambda: world.purge(effect))
            case events.Reply():
                world.bus.send(self.daemon, None, world.client.hear, effect)
            case events.StepDown():
                self.end(effect.why)
                if effect.outranked_by is not None:
                    self.daemon.campaign(0, effect.outranked_by)

    def _appended(self, stored: bool | None) -> None:
        self.tell(events.Appended(bool(stored)))

    def _saved(self, saved: events.SnapshotSaved | None) -> None:
        self._world.seen["snapshots failed"] += bool(saved and not saved.whole)
        self.tell(saved or events.SnapshotSaved(False, frozenset()))

    def _request(self, operation: Callable, answer: Callable | None = None, *, lingers: bool = False) -> None:
        def answered(result: object) -> None:
            if answer and self.daemon.leadership is self:
                answer(result)

        self._world.bus.request(self.daemon, operation, answered, lingers=lingers)

    def _admitted(self, seq: int, document) -> Admitted:
        return Admitted(
            job=seq,
            token=self._world.token(),
            submitted_at=0,
            spec=document.packed(),
            total=document.total,
            key=document.idempotency_key,
        )
