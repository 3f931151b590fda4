"""The member's state machine: an event and the time go in, effects come out.

The member has the last word on its own machine. It refuses a lease by not listing it, and the
heartbeat that follows at once gives the items back.
"""

from collections.abc import Callable

from meshd.base.effects import Log
from meshd.config.fleet import Timings
from meshd.member.core import events
from meshd.member.core.events import Effect, Event, Exit, Progress, Sensed, Vacate
from meshd.member.core.inventory import LocalInventory
from meshd.member.core.leases import LocalLease, LocalLeases
from meshd.member.core.reports import HeartbeatState, LeaderReporter, ResultOutbox
from meshd_protocol.errors import MeshdError
from meshd_protocol.fleet import Device
from meshd_protocol.job import JobDocument, unpacked_job
from meshd_protocol.messages import Availability, Beacon, Epoch, Grant, Incarnation, Load, Offer, Orders
from meshd_protocol.results import ResultBatch
from meshd_protocol.subjects import Subjects

# A stopping daemon gives its items this long at most, whatever their job's grace.
LEAVING_GRACE = 10.0
# Nothing can be saved from a broken device, and its items should be running elsewhere within seconds.
FAULT_GRACE = 1.0


class MemberMachine:
    def __init__(self, me: Incarnation, offer: Offer, subjects: Subjects, timings: Timings) -> None:
        self.me = me
        self.epoch: Epoch | None = None
        self.stock = LocalInventory(me.name, offer)
        self.holdings = LocalLeases(self.stock)
        self._timings = timings
        self._outbox = ResultOutbox()
        self._reporter = LeaderReporter(me, self.stock, self.holdings, subjects, timings)
        self._evictor = DeviceEvictor(self.stock, self.holdings, self._reporter)
        self._sensed = events.Sensed(Availability(), Load(), [])
        self._serial = 0
        self._leaving = False
        self._finishing_until: float | None = None

    @property
    def wake_at(self) -> float:
        stops = (min(held.stop_at, held.abandon_at) for held in self.holdings.timed())
        return min(self._reporter.wake_at, self._outbox.wake_at, *stops)

    @property
    def availability(self) -> Availability:
        owner = self._sensed.availability
        waiting = any(each.waits_for_room for each in self._reporter.transfers)
        stream = self._outbox.full or ("objects" if waiting else None)
        full = stream and f"holding its results: the {stream} stream is full; forget some jobs"
        finishing = None if self._finishing_until is None else "finishing its items before a restart"
        why = "stopping" if self._leaving else owner.unavailable or full or finishing
        return owner if why == owner.unavailable else owner.model_copy(update={"unavailable": why})

    def lost_by_stopping(self) -> list[LocalLease]:
        """The leases whose work would have to be done again. A checkpoint or a service carries on."""
        every = self.holdings.leases.values()
        return [held for held in every if held.unstored or not (held.job.checkpoint or held.rules.endless)]

    def handle(self, event: Event, now: float) -> list[Effect]:
        before = self.availability
        if isinstance(event, events.Finish):
            self._finishing_until = now + event.seconds
        elif self._finishing_until is not None and now > self._finishing_until:
            self._finishing_until = None
        # Expiry comes first: after a sleep, an answer that was waiting must not revive a lease.
        effects = [*self.holdings.expire(now), *self._dispatch(event, now), *self._outbox.next(now)]
        effects += self._evictor.abandon_stuck(now)
        if (availability := self.availability) != before:
            fields = availability.model_dump(exclude_defaults=True)
            effects.append(Log("info", "availability changed", fields))
            if availability.busy or availability.unavailable:
                self.holdings.hand_back_queued()
        stored = self._outbox.acknowledged
        state = HeartbeatState(self.epoch, self._serial, stored, availability, self._sensed, self._leaving)
        effects += self._reporter.report(state, now)
        if self._leaving and not self.holdings.leases:
            effects.append(Exit())
        return effects

    def _dispatch(self, event: Event, now: float) -> list[Effect]:
        match event:
            case Progress():
                return self._progress(event)
            case events.Stored():
                self.holdings.record_stored(self._outbox.stored(event.seq))
            case Orders() if event.to == self.me:
                return self._apply_orders(event, now)
            case Beacon():
                self._adopt_epoch(event.epoch)
            case events.NotStored():
                self._not_stored(event, now)
            case events.Sensed():
                self._sensed = event
                self.stock.reserve_for_owner(event.availability.devices)
                return self._evictor.evict_unusable(self._sensed, now) + self._yield_to_owner(now)
            case events.Probed():
                self.stock.update(event.survey)
                return self._evictor.evict_unusable(self._sensed, now)
            case events.Transferring():
                self._reporter.transfers = event.transfers
            case events.Shed():
                return self.holdings.evict(self.holdings.find([event.lease]), event.grace, now)
            case events.Addressed():
                self.stock.amend(address=event.address)
            case events.ModelsCached():
                self.stock.amend(models=event.models)
            case events.Leave():
                self._leaving = self.holdings.changed = True
                return self.holdings.evict(self.holdings.leases.values(), LEAVING_GRACE, now, for_owner=False)
        return []

    def _yield_to_owner(self, now: float) -> list[Effect]:
        match self._sensed.action:
            case "evict":
                return self.holdings.evict(self.holdings.leases.values(), self._sensed.grace, now)
            case "freeze":
                return self.holdings.freeze(self._sensed.grace, now)
            case "run":
                return self.holdings.thaw()

    def _adopt_epoch(self, epoch: Epoch) -> None:
        if self.epoch is None or epoch.number > self.epoch.number:
            self.epoch, self._serial = epoch, 0
            self._reporter.needs_introduction = True
            # Only the leader that granted a part knows whether the rest of its gang holds its claims.
            self.holdings.hand_back_waiting()

    def _apply_orders(self, orders: Orders, now: float) -> list[Effect]:
        self._adopt_epoch(orders.epoch)
        if orders.epoch != self.epoch:
            return []
        if orders.name_taken:
            return [Exit(f"another daemon in this fleet is named {self.me.name!r}; set another name")]
        if orders.serial <= self._serial:
            return []
        # A gap means lost orders, whose grants the leader should have back soon.
        self.holdings.changed |= orders.serial > self._serial + 1
        self._serial = orders.serial
        self._reporter.needs_introduction |= orders.resend_inventory
        expires = self._reporter.sent_at(orders.answers) + self._timings.lease
        self._reporter.acknowledge(orders.heard)
        effects = self.holdings.revoke(orders.revoke, now) + self.holdings.discard(orders.discard)
        effects += self.holdings.renew(orders.renew, expires)
        if orders.ended:
            effects.append(events.JobsEnded(frozenset(orders.ended)))
        effects += self.holdings.start(orders.start)
        # By then a silent peer has long been given up, so a start would be a stale one.
        start_by = now + 2 * self._timings.lost_after
        jobs = {token: _parse_job(spec) for token, spec in orders.specs.items()}
        for grant in orders.grants:
            job = jobs.get(grant.lease.token)
            if job and grant.lease.id not in orders.revoke and self._accepts(grant, job, expires - now):
                effects += self.holdings.accept(grant, job, expires if job.no_overlap else None, start_by)
            else:
                self.holdings.changed = True
                effects.append(Log("debug", "lease refused", {"job": grant.lease.job}))
        return effects

    def _accepts(self, grant: Grant, job: JobDocument, lifetime: float) -> bool:
        return (
            not self.availability.unavailable
            and bool(grant.lease.items)
            and self.stock.accepts(job)
            and not (job.no_overlap and lifetime < self._timings.lease / 2)
            and self.holdings.fits(grant, job)
        )

    def _progress(self, progress: Progress) -> list[Effect]:
        held = self.holdings.leases.get(progress.lease)
        if held is None or not held.active:
            # It was abandoned, and its items may be running elsewhere.
            return []
        for batch in progress.batches:
            self._outbox.add(_taken_back(batch) if batch.stopped and held.taken_back else batch)
            if batch.failed != batch.items and not held.rules.endless:
                self._reporter.item_times.add(held.job.program_key, batch.seconds / len(batch.items))
        if progress.refusal:
            self._reporter.add_refusal(progress.refusal)
        self._reporter.add_eviction(held, progress.evicted)
        return self.holdings.record_progress(held, progress)

    def _not_stored(self, event: events.NotStored, now: float) -> None:
        self._outbox.not_stored(event, now)
        if event.full:
            # Drop an ending job's results, or one that filled the stream could never be cancelled.
            ending = {held.id for held in self.holdings.leases.values() if held.discarded}
            # Drop a stopped run's output too: it is not worth keeping its item from running elsewhere.
            for batch in self._outbox.drop(lambda batch: batch.lease in ending or not batch.items):
                self.holdings.record_stored(batch)
                self.holdings.changed = True


def _taken_back(batch: ResultBatch) -> ResultBatch:
    return batch.model_copy(update={"use": batch.use and batch.use.model_copy(update={"taken_back": True})})


def _parse_job(spec: bytes) -> JobDocument | None:
    try:
        return unpacked_job(spec)
    except MeshdError:
        return None


class DeviceEvictor:
    """Evicts leases from the devices that are broken or that the owner wants, and from no others."""

    def __init__(self, inventory: LocalInventory, leases: LocalLeases, reporter: LeaderReporter) -> None:
        self._inventory = inventory
        self._leases = leases
        self._reporter = reporter
        self._vacated: frozenset[str] = frozenset()

    def evict_unusable(self, owner: Sensed, now: float) -> list[Effect]:
        inventory, effects = self._inventory, list[Effect]()
        for held in [held for held in self._leases.leases.values() if held.devices]:
            effects += self._evict(held, inventory.why_broken, FAULT_GRACE, now, for_owner=False)
            effects += self._evict(held, inventory.why_reserved, owner.grace, now, for_owner=True)
            if any(map(inventory.why_broken, held.devices)):
                self._leases.abandon_if_stuck(held)
        # A warm runner would keep its memory on a card that the owner has asked for.
        out = inventory.out_of_use(everything=owner.action == "evict")
        newly, self._vacated = out - self._vacated, out
        return [*effects, Vacate(newly)] if newly else effects

    def abandon_stuck(self, now: float) -> list[Effect]:
        """Gives up the leases whose processes have outlived a KILL on a broken device."""
        effects: list[Effect] = []
        for held in [held for held in self._leases.leases.values() if held.abandon_at <= now]:
            lease = held.grant.lease
            self._reporter.add_eviction(held, held.pending.slice(0, 1))
            self._leases.abandon(held)
            effects.append(Log("warning", "a process on a broken device does not die", {"job": lease.job}))
        return effects

    def _evict(
        self,
        held: LocalLease,
        why_not: Callable[[Device], str | None],
        grace: float,
        now: float,
        *,
        for_owner: bool,
    ) -> list[Effect]:
        reasons = {each.key: why for each in held.devices if (why := why_not(each))}
        if not reasons or not (stops := self._leases.evict([held], grace, now, for_owner=for_owner)):
            return []
        why = next(iter(reasons.values()))
        fields = {"job": held.grant.lease.job, "devices": ",".join(reasons), "why": why}
        return [Log("info", "evicting from a device", fields), *stops]
