"""Keeps the store in order during a term: purges, surveys, and streams that somebody deleted."""

import asyncio
import contextlib
from collections.abc import Callable

from meshd.bus.driver import Scope
from meshd.bus.link import BusError
from meshd.bus.stream import Stream
from meshd.config.bus import BusSettings
from meshd.leader import events
from meshd.leader.shell.uploads import Uploads
from meshd.store.erasing import erase
from meshd.store.streams import Store
from meshd_protocol.answers import StreamUse

_RETRY_SECONDS, _TRIES = 0.5, 7
# A new leader has more pressing work at first, and a cluster may still be recovering.
_TAKEOVER_SECONDS, _CLUSTER_TAKEOVER_SECONDS = 2, 60
# nats-server 2.9 announces a deletion before it removes the files, and would remove a new stream's with them.
_REMOVAL_SECONDS = 3


class Tidier:
    def __init__(
        self,
        scope: Scope,
        store: Store,
        bus: BusSettings,
        uploads: Uploads,
        feed: Callable[[events.Event], None],
    ) -> None:
        self._scope = scope
        self._store = store
        self._bus = bus
        self._uploads = uploads
        self._feed = feed
        # Purges go one at a time, so that forgetting many jobs does not crowd out the journal.
        self._purging = asyncio.Lock()
        self._growing = asyncio.Lock()

    def watch_streams(self) -> None:
        """The other three streams are being read or fenced, and their loss ends the term."""
        for stream in (self._store.objects, self._store.snapshots):
            self._watch(stream)

    async def size_store(self) -> list[StreamUse]:
        """A stream with no limit gets one before the term begins. The others grow meanwhile."""
        streams = await self._store.use()
        chosen = {"results": self._bus.results_bytes, "objects": self._bus.objects_bytes}
        if all(each.size and each.size >= (chosen.get(each.stream) or 0) for each in streams):
            self._scope.start(self._grow_later())
            return streams
        await self._store.grow(self._bus)
        return await self._store.use()

    async def _grow_later(self) -> None:
        await asyncio.sleep(_CLUSTER_TAKEOVER_SECONDS if self._store.link.clustered else _TAKEOVER_SECONDS)
        with contextlib.suppress(BusError):
            await self._grow()

    async def _grow(self) -> None:
        async with self._growing:
            await self._store.grow(self._bus)
            self.tell_room(await self._store.use())

    def tell_room(self, streams: list[StreamUse]) -> None:
        sizes = [each.size for each in streams if each.size and each.stream in ("results", "objects")]
        if len(sizes) == 2:
            self._feed(events.StoreSized(max(sizes)))

    async def tidy(self, effect: events.Effect) -> None:
        for tries in range(_TRIES):
            try:
                async with self._purging:
                    await self._tidy(effect)
                return
            except BusError as error:
                why = error.message
            await asyncio.sleep(_RETRY_SECONDS * 2**tries)
        self._scope.log.warning("could not tidy the store; it is tried again later", why=why)

    def _watch(self, stream: Stream) -> None:
        def deleted(_: object) -> None:
            self._scope.start(self._remake(stream))

        self._scope.subscribe(f"$JS.EVENT.ADVISORY.STREAM.DELETED.{stream.name}", deleted)

    async def _remake(self, stream: Stream) -> None:
        self._scope.log.error(
            "a stream was deleted, with all that it held; making it anew", stream=stream.role
        )
        await asyncio.sleep(_REMOVAL_SECONDS)
        while True:
            try:
                await self._store.ensure(self._bus, only=stream)
                await self._grow()
                break
            except BusError:
                await asyncio.sleep(_RETRY_SECONDS)
        if stream is self._store.snapshots:
            self._feed(events.SnapshotsLost())

    async def _tidy(self, effect: events.Effect) -> None:
        store, subjects = self._store, self._store.subjects
        match effect:
            case events.Compact():
                # An entry from before an election must not outlast that election's.
                await erase(store.journal, below=effect.journal, in_order=True)
                await erase(store.submissions, below=effect.submissions)
                for name in effect.snapshots:
                    await erase(store.snapshots, f"{subjects.snapshot(name)}.*")
            case events.Purge():
                for token in effect.results:
                    await erase(store.results, subjects.results(token))
                await self._uploads.purge(effect.objects)
            case events.Trim():
                await erase(store.results, subjects.results(effect.token), below=effect.through_seq + 1)
                for name in effect.objects:
                    await erase(store.objects, subjects.object(effect.token, name, ">"))
            case events.Survey():
                results = await store.results.subjects(store.results.subject)
                objects = await store.objects.subjects(store.objects.subject)
                self._feed(events.Surveyed(owners(results), owners(objects)))


def owners(subjects: list[str]) -> frozenset[str]:
    """The token after `<fleet>.store.<kind>`. A stored wildcard would purge everyone's."""
    return frozenset(subject.split(".")[3] for subject in subjects) - {"*", ">"}
