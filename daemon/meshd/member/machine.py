"""The member's state machine: an event and the time go in, effects come out.

The member has the last word on its own machine. It refuses a lease by not listing it, and the
heartbeat that follows at once gives the items back.
"""

import math

from meshd.effects import Log, Publish
from meshd.member import events
from meshd.member.events import Effect, Event, Exit, Extend, Progress
from meshd.member.holdings import Holdings
from meshd.member.outbox import Outbox
from meshd.member.speeds import Speeds
from meshd.scheduling.filter import rejections
from meshd.timings import Timings
from meshd_protocol import codec
from meshd_protocol.errors import MeshdError
from meshd_protocol.fleet import MemberView
from meshd_protocol.job import JobDocument
from meshd_protocol.messages import (
    Availability,
    Beacon,
    Busy,
    Epoch,
    Eviction,
    FromMember,
    Grant,
    Heartbeat,
    Incarnation,
    Inventory,
    Load,
    Offer,
    Orders,
    Perf,
    Refusal,
)
from meshd_protocol.subjects import Subjects

# A stopping daemon gives its items this long at most, whatever their job's grace.
LEAVING_GRACE = 10.0


class Member:
    def __init__(self, me: Incarnation, offer: Offer, subjects: Subjects, timings: Timings) -> None:
        self.me = me
        self.epoch: Epoch | None = None
        self.holdings = Holdings(offer)
        self._offer = offer
        self._view = MemberView(
            name=me.name, **offer.model_dump(exclude={"job_fields", "electable", "ports"})
        )
        self._subjects = subjects
        self._timings = timings
        self._outbox = Outbox()
        self._speeds = Speeds()
        self._sensed = events.Sensed(Availability(), Load(), [])
        self._announced: Availability | None = None
        self._introduce = True
        self._serial = 0
        self._beat = 0
        self._beat_at = -math.inf
        self._beats_sent: dict[int, float] = {}
        self._refusals: list[Refusal] = []
        self._evictions: list[Eviction] = []
        self._leaving = False

    @property
    def wake_at(self) -> float:
        return min(
            self._beat_at, self._outbox.wake_at, *(held.stop_at for held in self.holdings.leases.values())
        )

    @property
    def availability(self) -> Availability:
        owner = self._sensed.availability
        full = (
            self._outbox.full
            and f"holding its results: the {self._outbox.full} stream is full; forget some jobs"
        )
        why = "stopping" if self._leaving else owner.unavailable or full
        return owner if why == owner.unavailable else Availability(busy=owner.busy, unavailable=why)

    def handle(self, event: Event, now: float) -> list[Effect]:
        # Expiry comes first: after a sleep, an answer that was waiting must not revive a lease.
        effects = [*self.holdings.expire(now), *self._react(event, now), *self._outbox.next(now)]
        effects += self._reports(now)
        if self._leaving and not self.holdings.leases:
            effects.append(Exit())
        return effects

    def _react(self, event: Event, now: float) -> list[Effect]:
        match event:
            case Progress():
                return self._progress(event)
            case events.Stored():
                self.holdings.release(self._outbox.stored(event.seq))
            case Orders() if event.to == self.me:
                return self._obey(event, now)
            case Beacon():
                self._follow(event.epoch)
            case events.NotStored():
                self._not_stored(event, now)
            case events.Sensed():
                self._sensed = event
                return self._yield_to_owner(now)
            case events.Leave():
                self._leaving = self.holdings.changed = True
                return self.holdings.evict(LEAVING_GRACE, now)
        return []

    def _yield_to_owner(self, now: float) -> list[Effect]:
        match self._sensed.action:
            case "evict":
                return self.holdings.evict(self._sensed.grace, now)
            case "freeze":
                return self.holdings.freeze(self._sensed.grace, now)
            case "run":
                return self.holdings.thaw()

    def _follow(self, epoch: Epoch) -> None:
        if self.epoch is None or epoch.number > self.epoch.number:
            self.epoch, self._serial, self._introduce = epoch, 0, True

    def _obey(self, orders: Orders, now: float) -> list[Effect]:
        self._follow(orders.epoch)
        if orders.epoch != self.epoch:
            return []
        if orders.name_taken:
            return [Exit(f"another daemon in this fleet is named {self.me.name!r}; set another name")]
        if orders.serial <= self._serial:
            return []
        # A gap means lost orders, whose grants the leader should have back soon.
        self.holdings.changed |= orders.serial > self._serial + 1
        self._serial = orders.serial
        self._introduce |= orders.resend_inventory
        answered = self._beats_sent.get(orders.answers or 0, -math.inf)
        expires = answered + self._timings.lease
        effects = self._revoke(orders.revoke, now) + self._renew(orders.renew, expires)
        jobs = {token: _readable(spec) for token, spec in orders.specs.items()}
        for grant in orders.grants:
            job = jobs.get(grant.lease.token)
            if job and grant.lease.id not in orders.revoke and self._accepts(grant, job, expires - now):
                effects += self.holdings.take(grant, job, expires if job.no_overlap else None)
            else:
                self.holdings.changed = True
                effects.append(Log("debug", "lease refused", {"job": grant.lease.job}))
        return effects

    def _accepts(self, grant: Grant, job: JobDocument, lifetime: float) -> bool:
        return (
            not self.availability.unavailable
            and bool(grant.lease.items)
            and not any(rejections(job, self._view))
            and not (job.no_overlap and lifetime < self._timings.lease / 2)
            and self.holdings.has_room(grant, job)
        )

    def _revoke(self, leases: list[str], now: float) -> list[Effect]:
        effects: list[Effect] = []
        for lease in leases:
            if held := self.holdings.leases.get(lease):
                held.revoked = True
                effects += self.holdings.stop(held, held.job.grace, now)
            else:
                self.holdings.changed = True
        return effects

    def _renew(self, leases: list[str], expires: float) -> list[Effect]:
        effects: list[Effect] = []
        for held in filter(None, map(self.holdings.leases.get, leases)):
            if held.expires is not None and held.expires < expires and not held.stopping:
                held.expires = expires
                effects.append(Extend(held.id, expires))
        return effects

    def _progress(self, progress: Progress) -> list[Effect]:
        held = self.holdings.leases[progress.lease]
        for batch in progress.batches:
            held.pending -= batch.items
            held.unstored |= batch.items
            self._outbox.add(batch)
            if batch.failed != batch.items:
                self._speeds.add(held.job.program_key, batch.seconds / len(batch.items))
        self.holdings.give_back(held, progress.unstarted)
        if progress.overran or progress.refusal:
            held.overran = True
            self.holdings.give_back_queued(held.grant.lease.slot)
        if progress.refusal:
            self._refusals.append(progress.refusal)
        if progress.evicted:
            lease = held.grant.lease
            self._evictions.append(Eviction(job=lease.job, token=lease.token, items=progress.evicted))
        return self.holdings.end(held) if progress.ended else []

    def _not_stored(self, event: events.NotStored, now: float) -> None:
        self._outbox.not_stored(event, now)
        if event.full:
            # Otherwise a job that filled the stream could be neither cancelled nor forgotten.
            revoked = {held.id for held in self.holdings.leases.values() if held.revoked}
            for batch in self._outbox.drop(revoked):
                self.holdings.release(batch)
                self.holdings.changed = True

    def _reports(self, now: float) -> list[Effect]:
        messages: list[FromMember] = []
        effects: list[Effect] = []
        availability = self.availability
        if self._announced not in (None, availability):
            effects.append(Log("info", "availability changed", availability.model_dump()))
            if availability.busy or availability.unavailable:
                self.holdings.give_back_queued()
        if self._introduce or availability != self._announced:
            self._announced = availability
            messages.append(Busy(member=self.me, availability=availability))
        if self._introduce:
            messages.append(Inventory(member=self.me, digest=self._offer.digest, offer=self._offer))
        due = now >= self._beat_at
        if self._introduce or (due and self._speeds.changed):
            messages.append(Perf(member=self.me, item_seconds=self._speeds.publish()))
        if due or self._introduce or self.holdings.changed or (self._leaving and not self.holdings.leases):
            messages.append(self._heartbeat(now))
        self._introduce = self.holdings.changed = False
        return effects + [Publish(self._subjects.member(each.topic, self.me.name), each) for each in messages]

    def _heartbeat(self, now: float) -> Heartbeat:
        self._beat += 1
        self._beat_at = now + self._timings.heartbeat
        self._beats_sent[self._beat] = now
        while self._beats_sent[oldest := next(iter(self._beats_sent))] < now - self._timings.lease:
            del self._beats_sent[oldest]
        refusals, self._refusals = self._refusals, []
        evictions, self._evictions = self._evictions, []
        return Heartbeat(
            member=self.me,
            beat=self._beat,
            epoch=self.epoch,
            serial=self._serial,
            results_seq=self._outbox.acknowledged,
            leases=self.holdings.listed(),
            refusals=refusals,
            evictions=evictions,
            availability=self.availability,
            load=self._sensed.load,
            inventory=self._offer.digest,
            warm=self._sensed.warm,
            leaving=self._leaving,
        )


def _readable(spec: bytes) -> JobDocument | None:
    try:
        return codec.decode(JobDocument, spec)
    except MeshdError:
        return None
