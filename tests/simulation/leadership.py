"""Hosts the real `LeaderLoop`, for one campaign and the term that follows it."""

from collections.abc import Callable

from meshd.base.effects import Publish, Tick
from meshd.leader import events
from meshd.leader.log.writer import Append, Inspect, StepDown
from meshd.leader.loop import LeaderLoop
from meshd.leader.state.leader_state import LeaderSettings
from meshd_protocol.errors import ErrorCode, MeshdError

_CATCH_UPS = events.CatchUpResults | events.CatchUpSubmissions


def _unknown_outcome(operation: events.Operation) -> object:
    """What the daemon's own host gives when the bus does not answer."""
    match operation:
        case Append() | Inspect():
            return None
        case events.SaveSnapshot():
            return events.SnapshotOutcome()
    return MeshdError(ErrorCode.UNAVAILABLE, "no answer")


class Leadership:
    def __init__(self, daemon) -> None:
        self.daemon = daemon
        self._world = world = daemon.world
        settings = LeaderSettings(
            daemon.me, world.subjects, world.timings, world.quotas, world.snapshot_every
        )
        self.loop = LeaderLoop(self, settings)
        # How many times the store had been replaced when this began.
        self.era = world.era
        # How far each stream has been pulled, and the last submission that was there.
        self._read, self._submission = (0, 0), 0
        self._reading = False
        self._catch_ups: list[tuple] = []
        self._effects: list = []

    @property
    def leader(self):
        return self.loop.leader

    @property
    def wake_at(self) -> float:
        return self.loop.wake_at

    def tick(self) -> None:
        if self.wake_at <= self.daemon.now:
            self.tell(Tick())

    def tell(self, event: events.Event) -> None:
        self._watch(event, self.loop.feed, event)

    def read_streams(self) -> None:
        """A pull consumer on each stream: nothing is skipped, and a failed pull is made again."""
        if self._reading or not self.leader:
            return
        self._reading, covered = True, len(self._catch_ups)
        store, (results_seq, submissions_seq) = self._world.store, self._read

        def pull() -> tuple:
            ends = store.results.last, store.submissions.last
            return store.results.after(results_seq), store.submissions.after(submissions_seq), ends

        def deliver(pulled: tuple | None) -> None:
            if pulled:
                results, submissions, self._read = pulled
                for seq, batch in results:
                    self.tell(events.ResultRead(seq, batch))
                for seq, stored in submissions:
                    self._submission = seq
                    self.tell(
                        events.SubmissionRead(
                            seq,
                            stored.data,
                            0,
                            self._world.token(),
                            stored.retry_of,
                            stored.message_id,
                            caller=stored.caller,
                        )
                    )
                done, self._catch_ups = self._catch_ups[:covered], self._catch_ups[covered:]
                for operation, complete in done:
                    self._watch(events.Completed(operation, self._submission), complete, self._submission)
            self._reading = False
            if self._catch_ups or self._read != (store.results.last, store.submissions.last):
                self.read_streams()

        self.request(pull, deliver)

    def request(self, operation: Callable, answer: Callable, *, lingers: bool = False) -> None:
        def answered(result: object) -> None:
            if self.daemon.leadership is self:
                answer(result)

        self._world.bus.request(self.daemon, operation, answered, lingers=lingers)

    # The `LeaderHost`.

    def now(self) -> float:
        return self.daemon.now

    def new_token(self) -> str:
        return self._world.token()

    def perform(self, operation: events.Operation, done: Callable) -> None:
        def answered(outcome: tuple | None) -> None:
            result = outcome[0] if outcome else _unknown_outcome(operation)
            self._watch(events.Completed(operation, result), done, result)

        def perform() -> tuple:
            result = self._world.perform(operation)
            if isinstance(operation, Append) and result and self.era != self._world.era:
                self._world.outlived_its_store(operation)
            return (result,)

        self._effects.append(operation)
        if isinstance(operation, _CATCH_UPS):
            self._catch_ups.append((operation, done))
            self.read_streams()
        else:
            lingers = isinstance(operation, Append) and self.leader is not None
            self.request(perform, answered, lingers=lingers)

    def send(self, output: events.Output) -> None:
        self._effects.append(output)
        if isinstance(output, Publish):
            self._world.publish(self.daemon, output.message)
        elif isinstance(output, events.Reply) and not self._world.uploads.hear(self, output):
            self._world.bus.send(self.daemon, None, self._world.client.hear, output)

    def on_elected(self, epoch, results_seq: int, submissions_seq: int) -> None:
        self._read, self._submission = (results_seq, submissions_seq), submissions_seq
        self._world.invariants.elected(self)
        self._world.faults.ambush(0.4)
        self.read_streams()

    def on_ended(self, ending: StepDown) -> None:
        self._effects.append(ending)
        self.daemon.leadership = None
        self.daemon.election.lost(self.daemon.now)
        if ending.outranked_by is not None:
            self.daemon.campaign(0, ending.outranked_by)

    def _watch(self, event: object, action: Callable, argument: object) -> None:
        """Runs one step of the loop, and checks the invariants after it."""
        if self.daemon.leadership is self:
            self._effects = []
            action(argument)
            self._world.trace(self.daemon, "leader", event, self._effects)
            if self.leader:
                self._world.invariants.after_leader_event(self, event, self._effects)
