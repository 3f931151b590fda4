"""Runs the leader's state machine for one term."""

import asyncio
import contextlib
import itertools

from meshd.bus.link import BusError
from meshd.bus.reader import Reader
from meshd.bus.store import Store, write_chunks
from meshd.bus.stream import StoredMessage
from meshd.driver import Driver, Scope
from meshd.leader import events
from meshd.leader.machine import Leader
from meshd.leader.shell.api import Api
from meshd.leader.shell.campaign import append, batch_in, inspect
from meshd.leader.shell.intake import admission
from meshd.leader.shell.paging import Pager
from meshd_protocol.api import MembersRequest, Request
from meshd_protocol.messages import Beacon, Busy, Heartbeat, Inventory, Perf

_RETRY_SECONDS = 0.1
_RESIGN_SECONDS = 1.0


class Office:
    def __init__(self, scope: Scope, store: Store, leader: Leader) -> None:
        self._scope = scope
        self._store = store
        self._leader = leader
        self._driver = Driver[events.Event](leader, events.Tick(), scope, self._perform)
        self._pager = Pager(store)
        ledger = leader.term.ledger
        self._results = Reader(store.results, ledger.results_seq, self._result)
        self._submissions = Reader(store.submissions, ledger.submissions_seq, self._submission)
        self._api = Api(scope, store, leader.term, self._submissions, self._pager, self._ask)
        self._tickets = itertools.count()
        self._asked: dict[int, asyncio.Future[events.Answer]] = {}
        # Purges go one at a time, so that forgetting many jobs does not crowd out the journal.
        self._purging = asyncio.Lock()
        self._ending: events.StepDown | None = None

    async def run(self) -> events.StepDown | None:
        """Returns why the term ended, or None if the leader resigned."""
        scope, subjects, feed = self._scope, self._store.subjects, self._driver.feed
        # The store behind a new connection may have been rolled back. Only a replay can tell.
        scope.watch_link(lambda _: self._perform(events.StepDown("the connection to the bus was lost")))
        scope.listen(subjects.leader, Beacon, feed)
        scope.listen(subjects.every_member(Heartbeat.topic), Heartbeat, feed)
        scope.listen(subjects.every_member(Busy.topic), Busy, feed)
        scope.listen(subjects.every_member(Inventory.topic), Inventory, feed)
        scope.listen(subjects.every_member(Perf.topic), Perf, feed)
        scope.subscribe(subjects.api("*"), self._api.receive)
        scope.start(self._read(self._results))
        scope.start(self._read(self._submissions))
        feed(events.Tick())
        await scope.over
        return self._ending

    async def resign(self) -> None:
        """Waits for the journal to hold this daemon's own leaving, then invites a successor."""
        me = self._leader.term.setting.me.name
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_RESIGN_SECONDS):
                await self._ask(MembersRequest())
                while me in self._leader.term.listening or not self._leader.term.writer.settled:
                    await self._ask(MembersRequest())
        self._driver.carry_out(self._leader.beacon(resigned=True))
        self._scope.end()

    async def _read(self, reader: Reader) -> None:
        try:
            await reader.run()
        except BusError as error:
            # The next campaign makes the stream anew, and treats it as rolled back.
            self._perform(events.StepDown(error.message))

    async def _ask(self, request: Request) -> events.Answer:
        ticket = next(self._tickets)
        answer = self._asked[ticket] = asyncio.Future[events.Answer]()
        try:
            self._driver.feed(events.Asked(ticket, request))
            return await answer
        finally:
            del self._asked[ticket]

    async def _result(self, message: StoredMessage) -> None:
        batch = batch_in(message)
        if batch:
            self._pager.remember(message.seq, batch)
        self._driver.feed(events.ResultRead(message.seq, batch))

    async def _submission(self, message: StoredMessage) -> None:
        self._driver.feed(events.Submitted(await admission(self._store, message), len(message.data)))

    def _perform(self, effect: events.Effect) -> None:
        if isinstance(effect, events.Reply):
            if (answer := self._asked.get(effect.ticket)) and not answer.done():
                answer.set_result(effect.answer)
        elif isinstance(effect, events.StepDown):
            self._ending = effect
            self._scope.end()
        else:
            self._scope.start(self._carry_out(effect))

    async def _carry_out(self, effect: events.Effect) -> None:
        feed = self._driver.feed
        match effect:
            case events.Append():
                feed(events.Appended(await append(self._store, effect)))
            case events.Inspect():
                feed(events.Inspected(await inspect(self._store)))
            case events.CatchUp():
                await self._catch_up()
                feed(events.CaughtUp())
            case events.SaveSnapshot():
                feed(await self._save(effect))
            case _:
                try:
                    async with self._purging:
                        await self._tidy(effect)
                except BusError as error:
                    self._scope.log.warning(
                        "could not tidy the store; it is tried again later", why=error.message
                    )

    async def _catch_up(self) -> None:
        while True:
            with contextlib.suppress(BusError):
                await self._results.catch_up()
                return
            await asyncio.sleep(_RETRY_SECONDS)

    async def _save(self, snapshot: events.SaveSnapshot) -> events.SnapshotSaved:
        store = self._store
        try:
            seqs = await write_chunks(store.snapshots, store.subjects.snapshot(snapshot.name), snapshot.data)
        except BusError as error:
            self._scope.log.warning("could not save a snapshot", why=error.message)
            return events.SnapshotSaved(None)
        return events.SnapshotSaved(len(seqs), seqs[0])

    async def _tidy(self, effect: events.Effect) -> None:
        store, subjects = self._store, self._store.subjects
        match effect:
            case events.Compact():
                await store.journal.purge_below(effect.journal)
                await store.submissions.purge_below(effect.submissions)
                await store.snapshots.purge_below(effect.snapshots)
            case events.Purge():
                for token in effect.results:
                    await store.results.purge_subject(subjects.results(token))
                for token in effect.objects:
                    await store.objects.purge_subject(subjects.object(token, ">"))
            case events.Survey():
                results = await store.results.subjects(store.results.subject)
                objects = await store.objects.subjects(store.objects.subject)
                self._driver.feed(events.Surveyed(_owners(results), _owners(objects)))


def _owners(subjects: list[str]) -> frozenset[str]:
    """The token after `<fleet>.store.<kind>`. A stored wildcard would purge everyone's."""
    return frozenset(subject.split(".")[3] for subject in subjects) - {"*", ">"}
