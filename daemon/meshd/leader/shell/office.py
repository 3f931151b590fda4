"""Runs the leader's state machine for one term."""

import asyncio
import contextlib
import itertools

from meshd.base.garbage import building
from meshd.bus.driver import Driver, Scope
from meshd.bus.link import BusError
from meshd.bus.reader import Reader
from meshd.bus.stream import StoredMessage
from meshd.config.bus import BusSettings
from meshd.leader import events
from meshd.leader.jobs import retrying
from meshd.leader.machine import Leader
from meshd.leader.shell.api import Api
from meshd.leader.shell.campaign import append, batch_in, inspect
from meshd.leader.shell.herald import Herald
from meshd.leader.shell.inbox import Inbox, Turns
from meshd.leader.shell.intake import admission
from meshd.leader.shell.submitting import RETRIES
from meshd.leader.shell.tidying import Tidier, owners
from meshd.leader.term import Term
from meshd.store.streams import Store
from meshd_protocol.api import MembersRequest, Request
from meshd_protocol.limits import MIB
from meshd_protocol.messages import Beacon, Busy, Heartbeat, Inventory, Perf, Sized

_RETRY_SECONDS = 0.1
_RESIGN_SECONDS = 1.0


class Office:
    def __init__(self, scope: Scope, store: Store, bus: BusSettings, leader: Leader) -> None:
        self._scope = scope
        self._store = store
        self._leader = leader
        self._driver = Driver[events.Event](leader, events.Tick(), scope, self._perform)
        ledger = leader.term.ledger
        self._results = Reader(store.results, ledger.results_seq, self._result)
        self._submissions = Reader(store.submissions, ledger.submissions_seq, self._submission)
        self._api = Api(scope, store, leader.term, self._submissions, self._ask, self._driver.feed)
        self._tidier = Tidier(scope, store, bus, self._api.uploads, self._driver.feed)
        self._herald = Herald(scope, store.subjects)
        self._turns = Turns()
        self._tickets = itertools.count()
        self._asked: dict[int, asyncio.Future[events.Answer]] = {}
        self._ending: events.StepDown | None = None

    @property
    def term(self) -> Term:
        return self._leader.term

    async def run(self) -> events.StepDown | None:
        """Returns why the term ended, or None if the leader resigned."""
        scope, subjects, feed = self._scope, self._store.subjects, self._driver.feed
        # The store behind a new connection may have been rolled back. Only a replay can tell.
        scope.watch_link(lambda _: self._perform(events.StepDown("the connection to the bus was lost")))
        streams = await self._tidier.size_store()
        inbox = Inbox(scope)
        inbox.listen(subjects.leader, Beacon, feed, state=False)
        inbox.listen(subjects.every_member(Heartbeat.topic), Heartbeat, feed, repetitive=True)
        inbox.listen(subjects.every_member(Busy.topic), Busy, feed)
        inbox.listen(subjects.every_member(Inventory.topic), Inventory, feed)
        inbox.listen(subjects.every_member(Perf.topic), Perf, feed)
        scope.listen(subjects.every_member(Sized.topic), Sized, self._sized)
        self._tidier.watch_streams()
        scope.subscribe(subjects.api("*"), self._api.receive)
        scope.start(self._read(self._results))
        scope.start(self._read(self._submissions))
        scope.start(self._adopt_uncollected())
        self._tidier.tell_room(streams)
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

    async def _adopt_uncollected(self) -> None:
        """No inherited job is leased until every member has reported, so that must not wait for a scan."""
        with building(), contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.term.setting.timings.lost_after):
                while self.term.awaited:  # noqa: ASYNC110
                    await asyncio.sleep(_RETRY_SECONDS)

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
        await self._turns.share()
        batch = batch_in(message.data)
        if batch:
            self._api.shelf.remember(message.seq, batch)
        self._driver.feed(events.ResultRead(message.seq, batch))

    async def _submission(self, message: StoredMessage) -> None:
        await self._turns.share()
        admitted = await admission(self._store, self._api.uploads, message)
        if earlier := message.headers.get(RETRIES):
            admitted = retrying.linked(self._leader.term.ledger, admitted, earlier)
        self._driver.feed(events.Submitted(admitted, len(message.data)))

    def _sized(self, sized: Sized) -> None:
        if sized.job:
            self._driver.feed(sized)
        else:
            self._api.sizer.take(sized)

    def _perform(self, effect: events.Effect) -> None:
        if isinstance(effect, events.Reply):
            if (answer := self._asked.get(effect.ticket)) and not answer.done():
                answer.set_result(effect.answer)
        elif isinstance(effect, events.Announce):
            self._herald.announce(effect.event)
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
                await self._tidier.tidy(effect)

    async def _catch_up(self) -> None:
        while True:
            with contextlib.suppress(BusError):
                await self._results.catch_up()
                return
            await asyncio.sleep(_RETRY_SECONDS)

    async def _save(self, snapshot: events.SaveSnapshot) -> events.SnapshotSaved:
        store, whole, present = self._store, False, frozenset[str]()
        try:
            await store.widen(store.snapshots, sum(map(len, snapshot.blobs.values())) + MIB)
            for name, data in snapshot.blobs.items():
                await store.snapshot_blobs.put_whole(store.subjects.snapshot(name), data)
            whole = True
        except BusError as error:
            self._scope.log.warning("could not save a snapshot", why=error.message)
        with contextlib.suppress(BusError):
            present = owners(await store.snapshots.subjects(store.snapshots.subject))
        return events.SnapshotSaved(whole, present)
