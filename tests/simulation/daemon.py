"""One start of one daemon: the shell around the real `MemberMachine` and `Election`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from meshd.base.effects import Publish, Tick
from meshd.leader.election import Election
from meshd.leader.events import Resign
from meshd.leader.log.writer import StepDown
from meshd.leader.loop import Bid
from meshd.member.core import events
from meshd.member.core.machine import MemberMachine
from meshd.member.devices.survey import Survey
from meshd_protocol.fleet import Device
from meshd_protocol.messages import Availability, Beacon, Incarnation, Load, Offer
from tests.simulation.leadership import Leadership
from tests.simulation.slots import Slots

# A timer never fires early, whatever the rounding between the world's clock and a host's.
_TIMER_SLACK = 1e-6


@dataclass(eq=False)
class Host:
    """A machine and its state directory, which outlive a daemon."""

    name: str
    id: str
    offer: Offer
    devices: list[Device]
    # No two monotonic clocks agree on the time, or quite on its rate.
    clock_offset: float
    clock_rate: float
    # By program: "fails" its items, or "cannot start" it.
    defects: dict[str, str] = field(default_factory=dict)
    # By device key: "unhealthy" or "vanished".
    broken: dict[str, str] = field(default_factory=dict)
    # Other programs listen on these.
    taken_ports: range = range(0)
    starts: int = 0
    cuts: int = 0
    lag: float = 0
    daemon: "Daemon | None" = None
    # Until then it has been down, paused or cut off, so its silence was its own.
    troubled_until: float = 0


class Daemon:
    def __init__(self, world, host: Host) -> None:
        host.starts += 1
        self.world, self.host = world, host
        self.me = Incarnation(name=host.name, id=host.id, start=host.starts)
        self.member = MemberMachine(self.me, host.offer, world.subjects, world.timings)
        self.election = Election(self.me, world.timings, self.now)
        self.slots = Slots(self)
        self.leadership: Leadership | None = None
        self.sensed, self.sensed_at = events.Sensed(Availability(), Load(), [], grace=0.5), self.now
        self.probed: dict[str, Device] = {}
        self.probed_at = self.now
        self.alive = True
        self.paused = False
        self._waiting: list[tuple[Callable, tuple]] = []
        self._alarm = math.inf

    @property
    def now(self) -> float:
        return self.host.clock_offset + self.world.clock.now * self.host.clock_rate

    def step(self, action: Callable, *args: object) -> None:
        """Everything that the daemon does goes through here, so that a pause or a crash stops all of it."""
        if self.paused:
            self._waiting.append((action, args))
        elif self.alive:
            action(*args)
            self._set_alarm()

    def resume(self) -> None:
        waiting, self._waiting, self.paused = self._waiting, [], False
        if self.world.random.random() < 0.5:
            self.step(self.tick)
        for action, args in waiting:
            self.step(action, *args)

    def die(self) -> None:
        self.world.trace(self, "dies")
        self.alive, self.leadership, self.host.daemon = False, None, None
        self.slots.kill_all()

    def tick(self) -> None:
        if self.member.wake_at <= self.now:
            self.tell_member(Tick())
        if self.leadership:
            self.leadership.tick()
        elif self.election.tick(self.now):
            self.world.bus.send(self, self, self._hear_echo)

    def probe(self) -> None:
        broken = self.host.broken
        devices = [
            each.model_copy(update={"healthy": each.key not in broken})
            for each in self.host.devices
            if broken.get(each.key) != "vanished"
        ]
        self.probed, self.probed_at = {each.key: each for each in devices}, self.now
        self.tell_member(events.Probed(Survey(devices)))

    def sense(self, availability: dict, action: str | None = None) -> None:
        """The owner's use of the machine and of its devices change apart."""
        changed = self.sensed.availability.model_copy(update=availability)
        self.tell_member(replace(self.sensed, availability=changed, action=action or self.sensed.action))

    def tell_member(self, event: events.Event) -> None:
        if not self.alive:
            return
        if isinstance(event, events.Sensed):
            self.sensed, self.sensed_at = event, self.now
        effects = self.member.handle(event, self.now)
        self.world.trace(self, "member", event, effects)
        for effect in effects:
            match effect:
                case Publish():
                    self.world.publish(self, effect.message)
                case events.Run() | events.Extend() | events.Stop() | events.Freeze():
                    self.slots.obey(effect)
                case events.StoreBatch():
                    self._store(effect.batch)
                case events.Exit():
                    self._exit(effect)
        self.world.invariants.after_member_event(self, event)

    def tell_leader(self, event: object) -> None:
        if self.leadership:
            self.leadership.tell(event)

    def hear_beacon(self, beacon: Beacon) -> None:
        self.election.beacon(beacon, self.now)
        self.tell_leader(beacon)
        self.tell_member(beacon)

    def lose_connection(self) -> None:
        if self.leadership:
            self.leadership.loop.end(StepDown("the connection broke"))

    def campaign(self, silent_for: float, above: int = 0) -> None:
        self.leadership = Leadership(self)
        self.leadership.loop.campaign(Bid(above, silent_for))

    def _hear_echo(self) -> None:
        if not self.leadership and (silent_for := self.election.echo(self.now)) is not None:
            self.campaign(silent_for)

    def _store(self, batch) -> None:
        def answered(seq: int | None) -> None:
            self.tell_member(
                events.Stored(seq) if seq else events.NotStored(None if seq is None else "results")
            )

        self.world.bus.request(self, lambda: self.world.store_result(batch), answered, lingers=True)

    def _exit(self, effect: events.Exit) -> None:
        self.tell_leader(Resign(within=0))
        if effect.error:
            self.world.invariants.refused(self)
        self.world.crash(self.host)

    def _set_alarm(self) -> None:
        wake_at = min(self.member.wake_at, (self.leadership or self.election).wake_at)
        if wake_at < self._alarm:
            self._alarm = wake_at
            delay = (wake_at - self.now) / self.host.clock_rate
            self.world.clock.after(max(0, delay) + _TIMER_SLACK, self.step, self._ring, wake_at)

    def _ring(self, alarm: float) -> None:
        if alarm == self._alarm:
            self._alarm = math.inf
            self.tick()
