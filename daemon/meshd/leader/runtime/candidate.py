"""Follows the leader's beacons, campaigns when they stop, and leads when it wins."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from meshd.base.clock import now
from meshd.base.tuning import building
from meshd.bus.driver import Scope, open_scope
from meshd.bus.link import BusError
from meshd.config.bus import BusSettings
from meshd.leader.election import Election
from meshd.leader.events import Resign
from meshd.leader.handlers.status import FleetFigures
from meshd.leader.log.replay import UnreadableStoreError
from meshd.leader.loop import Bid, Replayed
from meshd.leader.runtime import operations
from meshd.leader.runtime.term import LeaderRuntime
from meshd.leader.state.leader_state import LeaderSettings
from meshd.store.streams import Store
from meshd_protocol.errors import MeshdError
from meshd_protocol.messages import Beacon

_RESIGN_SECONDS = 1.0
_DECODED_AT_ONCE = 500


@dataclass(eq=False)
class LeaderCandidate:
    _scope: Scope
    _store: Store
    _bus: BusSettings
    _settings: LeaderSettings
    # Gives the highest epoch number that this daemon's member has seen.
    _followed: Callable[[], int]
    alone: bool

    def __post_init__(self) -> None:
        self._election = Election(self._settings.me, self._settings.timings, now(), alone=self.alone)
        self._wake = asyncio.Event()
        self._echoed = False
        self._runtime: LeaderRuntime | None = None
        self._term_over = asyncio.Event()
        self._reading_ahead: asyncio.Task[None] | None = None
        self._replayed: Replayed | None = None
        self._outranked_by = 0
        self._complaint: str | None = None

    async def run(self) -> None:
        scope, subjects = self._scope, self._settings.subjects
        scope.listen(subjects.leader, Beacon, self._on_beacon)
        scope.subscribe(subjects.echo(self._settings.me.id), self._on_echo)
        # The store behind a new connection may be another.
        scope.watch_link(lambda _: self._drop_replay())
        scope.start(self._hurry_if_leaderless())
        while True:
            silent_for = await self._await_silence()
            try:
                while await self._try_to_lead(silent_for):
                    silent_for = 0
            except MeshdError as error:
                self._complain(str(error))
            except Exception:
                # The ledger is rebuilt by the next campaign, and this machine's items are unharmed.
                scope.log.exception("the leader failed")
            self._election.lost(now())

    @property
    def leading(self) -> bool:
        return bool(self._runtime and self._runtime.epoch)

    def figures(self) -> FleetFigures | None:
        """The fleet's figures for `[metrics]`, while this daemon leads."""
        return self._runtime.loop.figures() if self._runtime else None

    async def resign(self) -> None:
        if self._runtime and self.leading:
            self._runtime.feed(Resign(_RESIGN_SECONDS))
            await self._term_over.wait()

    async def _try_to_lead(self, silent_for: float) -> bool:
        """Campaigns, and serves the term if it wins. Returns whether to campaign again at once."""
        log, election = self._scope.log, self._election
        beacons = election.beacons
        if self._reading_ahead:
            await asyncio.wait([self._reading_ahead])
        above = max(self._followed(), self._outranked_by)
        bid = Bid(above, silent_for, self._replayed, lambda: election.beacons != beacons)
        self._drop_replay()
        await self._store.ensure(self._bus)
        self._term_over.clear()
        try:
            async with open_scope(self._scope.link, log) as scope:
                runtime = self._runtime = LeaderRuntime(scope, self._store, self._bus, self._settings)
                runtime.driver.step(runtime.loop.campaign, bid)
                await scope.over
        finally:
            self._runtime = None
            self._term_over.set()
        ending = runtime.ending
        if runtime.epoch is None:
            self._complain(ending.why)
            return False
        self._complaint = None
        if ending.why is None:
            log.info("resigned", epoch=runtime.epoch.number)
        else:
            log.warning("stepped down", epoch=runtime.epoch.number, why=ending.why)
        self._outranked_by = ending.outranked_by or 0
        return ending.outranked_by is not None

    def _complain(self, why: str | None) -> None:
        if why and why != self._complaint:
            self._complaint = why
            self._scope.log.warning("cannot lead", why=why)

    async def _await_silence(self) -> float:
        """Returns when it is time to campaign, with how long the leader has been silent."""
        election = self._election
        self._echoed = False
        while True:
            if self._echoed:
                self._echoed = False
                if (silent_for := election.echo(now())) is not None:
                    return silent_for
                if election.next_in_line(now()) and not self._reading_ahead:
                    self._reading_ahead = self._scope.start(self._read_ahead())
            if election.tick(now()):
                self._scope.link.publish(self._settings.subjects.echo(self._settings.me.id), b"")
            self._wake.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(max(0, election.wake_at - now())):
                    await self._wake.wait()

    async def _read_ahead(self) -> None:
        """Does the slow part of a campaign while the leader may yet speak."""
        try:
            replayed = await operations.replayed(self._store, self._scope.log)
        except (MeshdError, UnreadableStoreError):
            # The campaign meets the same fault, and reports it.
            return
        records = iter(list(replayed.replay.ledger.open.values()))
        while some := list(islice(records, _DECODED_AT_ONCE)):
            with building():
                for record in some:
                    _ = record.document
            await asyncio.sleep(0)
        self._replayed = replayed

    def _drop_replay(self) -> None:
        if self._reading_ahead:
            self._reading_ahead.cancel()
        self._reading_ahead = self._replayed = None

    async def _hurry_if_leaderless(self) -> None:
        try:
            await self._scope.link.request(self._settings.subjects.api("members"), b"{}")
        except BusError as error:
            if error.no_responders and not self._election.beacons:
                self._election.hurry(now())
                self._wake.set()

    def _on_beacon(self, beacon: Beacon) -> None:
        self._election.beacon(beacon, now())
        self._drop_replay()
        self._wake.set()

    def _on_echo(self, _: object) -> None:
        self._echoed = True
        self._wake.set()
