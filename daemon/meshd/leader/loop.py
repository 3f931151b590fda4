"""One try at leading: the campaign, and then the loop between the state machine and its host.

It is pure. The daemon, the unit tests and the simulation all run this same code, each as a `LeaderHost`.
"""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

from meshd.base.effects import Log, Tick
from meshd.base.tuning import building
from meshd.leader import events
from meshd.leader.events import Completed, Event, Operation, Output
from meshd.leader.handlers.procedures import advance
from meshd.leader.handlers.status import FleetFigures
from meshd.leader.log.replay import Replay, UnreadableStoreError
from meshd.leader.log.writer import Inspect, JournalTail, JournalWriter, StepDown
from meshd.leader.machine import Leader
from meshd.leader.state.journal import Journal
from meshd.leader.state.leader_state import LeaderSettings, LeaderState
from meshd_protocol.errors import MeshdError
from meshd_protocol.messages import Epoch

T = TypeVar("T")
Steps = Generator[Operation, Any, T]


class LeaderHost(Protocol):
    """The world around a leader. No method may call the loop before it returns."""

    def now(self) -> float: ...

    def new_token(self) -> str: ...

    def perform(self, operation: Operation, done: Callable[[object], None]) -> None:
        """Starts an operation, and later calls `done` with its result or a `MeshdError`."""

    def send(self, output: Output) -> None: ...

    def on_elected(self, epoch: Epoch, results_seq: int, submissions_seq: int) -> None:
        """Starts to feed the loop: reports, requests, ticks, and the two streams after these sequences."""

    def on_ended(self, ending: StepDown) -> None:
        """Called once, when the campaign is lost or the term is over."""


@dataclass(frozen=True)
class Replayed:
    """The store as far as it has been replayed. It holds for as long as the journal ends in `tail`."""

    replay: Replay
    tail: JournalTail
    results_seq: int


@dataclass(frozen=True)
class Bid:
    """What a daemon knows as it campaigns."""

    # The epoch's number has to be higher than this.
    above: int = 0
    # How long the last leader has been silent.
    silent_for: float = 0
    earlier: Replayed | None = None
    rival_heard: Callable[[], bool] = lambda: False


def replay_store(earlier: Replayed | None = None) -> Steps[Replayed]:
    """Rebuilds the ledger, carrying on from an `earlier` replay if that still holds. It writes nothing."""
    if earlier and (yield Inspect()) == earlier.tail:
        replay, tail = earlier.replay, earlier.tail
    else:
        messages, journal_seq = yield events.ReadJournal()
        replay, tail = Replay(messages), JournalTail(journal_seq, messages[-1].id if messages else "")
        if replay.snapshot:
            data, *parts = yield events.ReadSnapshot(replay.snapshot, journal_seq)
            with building():
                replay.restore(data, parts)
    return Replayed(replay, tail, (yield events.ReadResults(replay.start_of_results(), replay.fold)))


class LeaderLoop:
    def __init__(self, host: LeaderHost, settings: LeaderSettings) -> None:
        self.leader: Leader | None = None
        self._host = host
        self._settings = settings
        self._ended = False

    @property
    def wake_at(self) -> float:
        return self.leader.wake_at if self.leader else math.inf

    def figures(self) -> FleetFigures | None:
        return self.leader.reader.figures() if self.leader else None

    def campaign(self, bid: Bid) -> None:
        self._resume(self._campaign(bid), None)

    def feed(self, event: Event) -> None:
        if self.leader is None or self._ended:
            return
        for effect in self.leader.handle(event, self._host.now()):
            if isinstance(effect, Output):
                self._host.send(effect)
            elif isinstance(effect, StepDown):
                self.end(effect)
                return
            else:
                self._host.perform(effect, partial(self._complete, effect))

    def end(self, ending: StepDown) -> None:
        if not self._ended:
            self._ended = True
            self._host.on_ended(ending)

    def _complete(self, operation: Operation, result: object) -> None:
        self.feed(Completed(operation, result))

    def _resume(self, campaign: Steps[None], result: object) -> None:
        if self._ended:
            return
        try:
            operation = advance(campaign, result)
        except (MeshdError, UnreadableStoreError) as error:
            self.end(StepDown(str(error)))
            return
        if operation:
            self._host.perform(operation, partial(self._resume, campaign))
        elif self.leader:
            self.feed(Tick())
        else:
            self.end(StepDown(None))

    def _campaign(self, bid: Bid) -> Steps[None]:
        """Replays the store, and appends an epoch behind the fence. If that lands, it sets `leader`."""
        host, settings = self._host, self._settings
        replayed = yield from replay_store(bid.earlier)
        replay, ledger = replayed.replay, replayed.replay.ledger
        if replay.skipped:
            count = len(replay.skipped)
            host.send(Log("warning", "skipped journal messages that no leader wrote", {"count": count}))
        submissions = yield events.CountSubmissions()
        if bid.rival_heard():
            return
        ends = {"journal_seq": replayed.tail.seq, "results": replayed.results_seq, "submissions": submissions}
        epoch, entry = replay.bid(settings.me, host.new_token(), above=bid.above, **ends)
        # An append that gets no clean acknowledgement may be in the journal all the same.
        if not (yield entry) and (yield Inspect()) != entry.tail:
            return
        # The last leader may have shown clients any result that was stored before it was deposed.
        yield events.ReadResults(ledger.results_seq, replay.fold)
        room = yield events.SizeStore()
        with building():
            writer = JournalWriter[events.Effect](epoch, entry.tail, settings.timings, host.now())
            journal = Journal(ledger, writer, host.now(), replay.cost)
            state = LeaderState(settings, epoch, journal, bid.silent_for)
            if room:
                state.set_store_room(room)
            self.leader = Leader(state)
        host.on_elected(epoch, ledger.results_seq, ledger.submissions_seq)
