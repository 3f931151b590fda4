"""Keeps the streams fit for use during a term: it sizes them, and remakes any that somebody deletes."""

import asyncio
import contextlib
from collections.abc import Callable

from meshd.bus.driver import Scope
from meshd.bus.link import BusError
from meshd.bus.stream import Stream
from meshd.config.bus import BusSettings
from meshd.leader import events
from meshd.store.streams import Store
from meshd_protocol.answers import StreamUse

_RETRY_SECONDS = 0.5
# A new leader has more pressing work at first, and a cluster may still be recovering.
_TAKEOVER_SECONDS, _CLUSTER_TAKEOVER_SECONDS = 2, 60
# nats-server 2.9 announces a deletion before it removes the files, and would remove a new stream's with them.
_REMOVAL_SECONDS = 3


class StreamKeeper:
    def __init__(
        self, scope: Scope, store: Store, bus: BusSettings, feed: Callable[[events.Event], None]
    ) -> None:
        self._scope = scope
        self._store = store
        self._bus = bus
        self._feed = feed
        self._growing = asyncio.Lock()

    def watch_for_deletion(self) -> None:
        """Watches the objects and the snapshots.

        The others are being read or fenced, and their loss ends the term.
        """
        for stream in (self._store.objects, self._store.snapshots):
            self._watch(stream)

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


def _room_for_a_job(streams: list[StreamUse]) -> int | None:
    sizes = [each.size for each in streams if each.size and each.stream in ("results", "objects")]
    return max(sizes) if len(sizes) == 2 else None
