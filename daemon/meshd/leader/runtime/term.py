"""Hosts one `LeaderLoop` on the real bus: for its campaign, and for the term if it wins."""

import asyncio
import contextlib
import itertools
import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from meshd.base import clock
from meshd.base.effects import Tick
from meshd.base.tuning import building
from meshd.bus.driver import Driver, Scope
from meshd.bus.link import BusError
from meshd.bus.stream import MESSAGE_ID, REQUEST_ID, Reader, StoredMessage, Stream
from meshd.config.bus import BusSettings
from meshd.leader import events
from meshd.leader.log.writer import StepDown
from meshd.leader.loop import LeaderLoop
from meshd.leader.runtime import operations
from meshd.leader.runtime.api import ApiServer
from meshd.leader.runtime.inbox import Inbox, TimeSlice
from meshd.leader.runtime.results import ResultCache, batch_in
from meshd.leader.runtime.uploads import Uploads
from meshd.leader.state.leader_state import LeaderSettings
from meshd.store.streams import Store, erase
from meshd_protocol.answers import StreamUse
from meshd_protocol.api import Request
from meshd_protocol.errors import MeshdError
from meshd_protocol.messages import (
    Beacon,
    Busy,
    Epoch,
    FolderAnswer,
    Heartbeat,
    Inventory,
    LoginsHeld,
    Perf,
    Sized,
)
from meshd_protocol.subjects import Subjects

_RETRY_SECONDS = 0.1
# A short job has ended by then, and has not had to wait for its own events.
_ANNOUNCE_SECONDS = 0.025
_REMAKE_SECONDS = 0.5
# A new leader has more pressing work at first, and a cluster may still be recovering.
_TAKEOVER_SECONDS, _CLUSTER_TAKEOVER_SECONDS = 2, 60
# nats-server 2.9 announces a deletion before it removes the files, and would remove a new stream's with them.
_REMOVAL_SECONDS = 3


class LeaderRuntime:
    """The `LeaderHost` of a daemon."""

    def __init__(self, scope: Scope, store: Store, bus: BusSettings, settings: LeaderSettings) -> None:
        self.loop = LeaderLoop(self, settings)
        self.driver = Driver(scope, lambda: self.loop.wake_at, lambda: self.feed(Tick()))
        # Set once the campaign is won, and once the loop has ended.
        self.epoch: Epoch | None = None
        self.ending = StepDown(None)
        self._scope = scope
        self._store = store
        self._cache = ResultCache(store)
        self._uploads = Uploads(store, self._ask, self.feed)
        self._streams = StreamKeeper(scope, store, bus, self.feed)
        self._publisher = EventPublisher(scope, store.subjects)
        self._results = Reader(store.results, 0, self._on_result)
        self._submissions = Reader(store.submissions, 0, self._on_submission)
        self._time_slice = TimeSlice()
        self._tickets = itertools.count()
        self._asked: dict[int, asyncio.Future[events.Answer]] = {}
        self._ready_for_submission = asyncio.Event()
        self._adopting = scope.enter(contextlib.ExitStack())
        # One at a time, so as not to crowd out the journal. A purge does not wait for them: on a cluster
        # they are slow, and an upload of the same content waits for the purge.
        self._compacting = asyncio.Lock()
        # The store behind a new connection may have been rolled back. Only a replay can tell.
        scope.watch_link(lambda _: self.loop.end(StepDown("the connection to the bus was lost")))

    def feed(self, event: events.Event) -> None:
        self.driver.step(self.loop.feed, event)

    def now(self) -> float:
        return clock.now()

    def new_token(self) -> str:
        return secrets.token_hex(6)

    def perform(self, operation: events.Operation, done: Callable[[object], None]) -> None:
        self._scope.start(self._complete(operation, done))

    def send(self, output: events.Output) -> None:
        match output:
            case events.Reply():
                if (answer := self._asked.get(output.ticket)) and not answer.done():
                    answer.set_result(output.answer)
            case events.Announce():
                self._publisher.announce(output)
            case events.ReadyForSubmission():
                self._ready_for_submission.set()
            case events.AdoptionOver():
                self._adopting.close()
            case _:
                self.driver.send(output)

    def on_elected(self, epoch: Epoch, results_seq: int, submissions_seq: int) -> None:
        scope, subjects, feed = self._scope, self._store.subjects, self.feed
        self.epoch = epoch
        scope.log.info("elected leader", epoch=epoch.number)
        # No inherited job is leased until every member has reported, so that must not wait for a collection.
        self._adopting.enter_context(building())
        inbox = Inbox(scope)
        inbox.listen(subjects.leader, Beacon, feed, replaceable=False)
        inbox.listen(subjects.every_member(Heartbeat.topic), Heartbeat, feed, repetitive=True)
        inbox.listen(subjects.every_member(Busy.topic), Busy, feed)
        inbox.listen(subjects.every_member(Inventory.topic), Inventory, feed)
        inbox.listen(subjects.every_member(Perf.topic), Perf, feed)
        inbox.listen(subjects.every_member(Sized.topic), Sized, feed, replaceable=False)
        inbox.listen(subjects.every_member(FolderAnswer.topic), FolderAnswer, feed, replaceable=False)
        scope.listen(subjects.logins_held, LoginsHeld, feed)
        self._streams.watch()
        closed = f"$JS.EVENT.ADVISORY.STREAM.CREATED.{self._store.notice.name}"
        scope.subscribe(closed, lambda _: self.loop.end(StepDown("the store was closed")))
        server = ApiServer(scope, self._store, self._cache, self._uploads, self._ask, feed)
        scope.subscribe(subjects.api("*"), server.receive)
        scope.subscribe(subjects.sent_by(None).api("*"), server.receive)
        self._results.position, self._submissions.position = results_seq, submissions_seq
        scope.start(self._follow(self._results))
        scope.start(self._follow(self._submissions))

    def on_ended(self, ending: StepDown) -> None:
        self.ending = ending
        self._scope.end()

    async def _complete(self, operation: events.Operation, done: Callable[[object], None]) -> None:
        try:
            result = await self._perform(operation)
        except MeshdError as error:
            result = error
        self.driver.step(done, result)

    async def _perform(self, operation: events.Operation) -> object:
        store = self._store
        match operation:
            case events.CatchUpResults():
                await self._catch_up_with_results()
            case events.CatchUpSubmissions():
                await self._submissions.catch_up()
                return self._submissions.position
            case events.SizeStore():
                return await self._streams.size_store()
            case events.Compact() | events.Trim():
                async with self._compacting:
                    await operations.compact(store, operation)
            case events.Purge():
                self._cache.drop(operation.results)
                for token in operation.results:
                    await erase(store.results, store.subjects.results(token))
                for token in operation.objects:
                    await self._uploads.delete(token)
            case _:
                return await operations.perform(store, self._scope.log, operation)
        return None

    async def _catch_up_with_results(self) -> None:
        while True:
            with contextlib.suppress(BusError):
                await self._results.catch_up()
                return
            await asyncio.sleep(_RETRY_SECONDS)

    async def _follow(self, reader: Reader) -> None:
        try:
            await reader.run()
        except BusError as error:
            # The next campaign makes the stream anew, and treats it as rolled back.
            self.loop.end(StepDown(error.message))

    async def _on_result(self, message: StoredMessage) -> None:
        await self._time_slice.share()
        if batch := batch_in(message.data):
            self._cache.remember(message.seq, batch)
        self.feed(events.ResultRead(message.seq, batch))

    async def _on_submission(self, message: StoredMessage) -> None:
        await self._time_slice.share()
        self._ready_for_submission.clear()
        headers, caller = message.headers, self._store.subjects.caller(message.subject)
        submission = events.SubmissionRead(
            message.seq,
            message.data,
            message.time,
            token=secrets.token_hex(8),
            retry_of=headers.get(operations.RETRIES),
            message_id=headers.get(REQUEST_ID) or headers.get(MESSAGE_ID),
            may_repeat=REQUEST_ID in headers or caller is not None,
            caller=caller,
            secret=secrets.token_hex(16),
        )
        self.feed(submission)
        await self._ready_for_submission.wait()

    async def _ask(
        self,
        request: Request | events.Submit | events.BeginUpload,
        message_id: str | None,
        caller: str | None,
    ) -> Any:
        """Returns the state machine's answer to a request, or raises its error."""
        ticket = next(self._tickets)
        future = self._asked[ticket] = asyncio.Future[events.Answer]()
        try:
            self.feed(events.Asked(ticket, request, message_id, caller))
            answer = await future
        finally:
            del self._asked[ticket]
        if isinstance(answer, MeshdError):
            raise answer
        return answer


class EventPublisher:
    """Publishes jobs' events, after the leases and replies that came with them."""

    def __init__(self, scope: Scope, subjects: Subjects) -> None:
        self._link = scope.link
        self._subjects = subjects
        self._events: list[events.Announce] = []
        scope.at_end(self._publish)

    def announce(self, announcement: events.Announce) -> None:
        if announcement.event["state"].final:
            asyncio.get_running_loop().call_soon(self._publish)
        elif not self._events:
            asyncio.get_running_loop().call_later(_ANNOUNCE_SECONDS, self._publish)
        self._events.append(announcement)

    def _publish(self) -> None:
        pending, self._events = self._events, []
        with self._link.one_write():
            for each in pending:
                data = json.dumps(each.event).encode()
                for subjects in (self._subjects, *map(self._subjects.sent_to, each.listeners)):
                    self._link.publish(subjects.events(each.event["job"]), data)


@dataclass(eq=False)
class StreamKeeper:
    _scope: Scope
    _store: Store
    _bus: BusSettings
    _feed: Callable[[events.Event], None]

    def __post_init__(self) -> None:
        self._growing = asyncio.Lock()

    def watch(self) -> None:
        """Follows the bus's advisories. The deletion of any other stream ends the term by itself."""
        for stream in (self._store.objects, self._store.snapshots):
            self._watch_for_deletion(stream)
        for stream in (self._store.objects, self._store.results):
            subject = f"$JS.EVENT.ADVISORY.STREAM.LEADER_ELECTED.{stream.name}"
            self._scope.subscribe(subject, lambda _: self._feed(events.ReplicaElected()))

    async def size_store(self) -> int | None:
        """Gives a limit at once to a stream that lacks its own. The others grow a little later."""
        streams = await self._store.use()
        chosen = {"results": self._bus.results_bytes, "objects": self._bus.objects_bytes}
        if all(each.size and each.size >= (chosen.get(each.stream) or 0) for each in streams):
            self._scope.start(self._grow_later())
            return _room_for_a_job(streams)
        return await self._grow()

    async def _grow_later(self) -> None:
        await asyncio.sleep(_CLUSTER_TAKEOVER_SECONDS if self._store.link.clustered else _TAKEOVER_SECONDS)
        with contextlib.suppress(BusError):
            await self._grow()

    async def _grow(self) -> int | None:
        async with self._growing:
            await self._store.grow(self._bus)
            if room := _room_for_a_job(await self._store.use()):
                self._feed(events.StoreSized(room))
            return room

    def _watch_for_deletion(self, stream: Stream) -> None:
        def deleted(_: object) -> None:
            self._scope.start(self._remake(stream))

        self._scope.subscribe(f"$JS.EVENT.ADVISORY.STREAM.DELETED.{stream.name}", deleted)

    async def _remake(self, stream: Stream) -> None:
        event = "a stream was deleted, with all that it held; making it anew"
        self._scope.log.error(event, stream=stream.role)
        await asyncio.sleep(_REMOVAL_SECONDS)
        while True:
            try:
                await self._store.ensure(self._bus, only=stream)
                await self._grow()
                break
            except BusError:
                await asyncio.sleep(_REMAKE_SECONDS)
        if stream is self._store.snapshots:
            self._feed(events.SnapshotsLost())


def _room_for_a_job(streams: list[StreamUse]) -> int | None:
    sizes = [each.size for each in streams if each.size and each.stream in ("results", "objects")]
    return max(sizes) if len(sizes) == 2 else None
