"""Follows the leader's beacons, campaigns when they stop, and leads when it wins."""

import asyncio
import contextlib
from collections.abc import Callable

from meshd.base.clock import now
from meshd.bus.driver import Scope
from meshd.bus.link import BusError
from meshd.config.bus import BusSettings
from meshd.leader.durable.replay import UnreadableStoreError
from meshd.leader.election import Election
from meshd.leader.shell.campaign import Reading, campaign, read_ahead
from meshd.leader.shell.office import Office
from meshd.leader.term import Setting, Term
from meshd.store.streams import Store
from meshd_protocol.errors import MeshdError
from meshd_protocol.messages import Beacon


class Candidate:
    def __init__(
        self,
        scope: Scope,
        store: Store,
        bus: BusSettings,
        setting: Setting,
        followed: Callable[[], int],
        *,
        alone: bool,
    ) -> None:
        """`followed` gives the highest epoch number that this daemon's member has seen."""
        self._scope = scope
        self._store = store
        self._bus = bus
        self._setting = setting
        self._followed = followed
        self._election = Election(setting.me, setting.timings, now(), alone=alone)
        self._stirred = asyncio.Event()
        self._echoed = False
        self._office: Office | None = None
        self._ahead: asyncio.Task[None] | None = None
        self._reading: Reading | None = None
        self._outranked_by = 0
        self._complaint: str | None = None

    async def run(self) -> None:
        scope, subjects = self._scope, self._setting.subjects
        scope.listen(subjects.leader, Beacon, self._beacon)
        scope.subscribe(subjects.echo(self._setting.me.id), lambda _: self._echo())
        # The store behind a new connection may be another.
        scope.watch_link(lambda _: self._drop_reading())
        scope.start(self._hurry_if_leaderless())
        while True:
            silent_for = await self._await_silence()
            try:
                while await self._serve_a_term(silent_for):
                    silent_for = 0
            except (MeshdError, UnreadableStoreError) as error:
                if str(error) != self._complaint:
                    scope.log.warning("cannot lead", why=str(error))
                self._complaint = str(error)
            except Exception:
                # The ledger is rebuilt by the next campaign, and this machine's items are unharmed.
                scope.log.exception("the leader failed")
            self._election.lost(now())

    @property
    def leading(self) -> bool:
        return self._office is not None

    @property
    def term(self) -> Term | None:
        return self._office.term if self._office else None

    async def resign(self) -> None:
        if self._office:
            await self._office.resign()

    async def _serve_a_term(self, silent_for: float) -> bool:
        """Returns whether to campaign again at once."""
        log, election = self._scope.log, self._election
        beacons = election.beacons
        if self._ahead:
            await asyncio.wait([self._ahead])
        reading = self._reading
        self._drop_reading()
        await self._store.ensure(self._bus)
        leader = await campaign(
            self._store,
            self._setting,
            log,
            reading=reading,
            silent_for=silent_for,
            above=max(self._followed(), self._outranked_by),
            rival_heard=lambda: election.beacons != beacons,
        )
        if leader is None:
            return False
        self._complaint = None
        log.info("elected leader", epoch=leader.term.epoch.number)
        try:
            with Scope(self._scope.link, log) as scope:
                self._office = Office(scope, self._store, self._bus, leader)
                ending = await self._office.run()
        finally:
            self._office = None
        if ending is None:
            log.info("resigned", epoch=leader.term.epoch.number)
            return False
        log.warning("stepped down", epoch=leader.term.epoch.number, why=ending.why)
        self._outranked_by = ending.outranked_by or 0
        return ending.outranked_by is not None

    async def _await_silence(self) -> float:
        election = self._election
        self._echoed = False
        while True:
            if self._echoed:
                self._echoed = False
                for due in election.echo(now()):
                    return due.silent_for
                if election.next_in_line(now()) and not self._ahead:
                    self._ahead = self._scope.start(self._read_ahead())
            if election.tick(now()):
                self._scope.link.publish(self._setting.subjects.echo(self._setting.me.id), b"")
            self._stirred.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(max(0, election.wake_at - now())):
                    await self._stirred.wait()

    async def _read_ahead(self) -> None:
        self._reading = await read_ahead(self._store)

    def _drop_reading(self) -> None:
        if self._ahead:
            self._ahead.cancel()
        self._ahead = self._reading = None

    async def _hurry_if_leaderless(self) -> None:
        try:
            await self._scope.link.request(self._setting.subjects.api("members"), b"{}")
        except BusError as error:
            if error.no_responders and not self._election.beacons:
                self._election.hurry(now())
                self._stirred.set()

    def _beacon(self, beacon: Beacon) -> None:
        self._election.beacon(beacon, now())
        self._drop_reading()
        self._stirred.set()

    def _echo(self) -> None:
        self._echoed = True
        self._stirred.set()
