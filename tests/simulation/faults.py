"""What goes wrong. Each seed draws a few kinds, so that one kind's damage does not hide another's."""

from collections.abc import Callable

from meshd.member.core.events import Leave
from meshd_protocol import api
from tests.simulation.daemon import Daemon, Host
from tests.simulation.store import Store

_LOSSY = ("drops", "delays")
_WEATHER = (*_LOSSY, "duplicates", "unknown outcomes", "store outage")
# These are part of the fleet and its jobs, rather than something that strikes.
_STANDING = ("poison", "defects", "tight quotas", "no_overlap")
# Each is in about a third of the seeds, whatever their faults.
_WORKLOADS = ("devices", "gangs", "services", "after", "retries", "uploads", "people", "open", "pipeline")
_OF_DEVICES = ("device fault", "owner's device")
# These can also strike a leader in the instant after it was elected or wrote.
_SUDDEN = ("crash", "disconnection", "partition", "pause")


class Faults:
    def __init__(self, world) -> None:
        self._world = world
        self._random = world.random
        self.strikes = {
            **{kind: lambda kind=kind: self._weather(kind) for kind in _WEATHER},
            "bus outage": self._bus_outage,
            "partition": self._partition,
            "disconnection": lambda: self._disconnect([self._victim()]),
            "slow link": self._slow_link,
            "pause": self._pause,
            "crash": lambda: world.crash(self._victim()),
            "crash of all": lambda: [world.crash(host) for host in world.hosts],
            "leave": lambda: self._tell(self._victim(), Daemon.tell_member, Leave()),
            "owner": self._owner,
            "device fault": self._device_fault,
            "owner's device": self._owners_device,
            "drain": self._drain,
            "cancel": world.client.cancel,
            "full stream": self._fill,
            "namesake": self._namesake,
            "rollback": self._roll_back,
        }
        self.kinds = set(
            self._random.sample([*self.strikes, *_STANDING], self._random.choice((1, 2, 4, 6, 9)))
        )
        if "no_overlap" in self.kinds:
            self.kinds.add(self._random.choice(("partition", "partition", "pause")))
        self.kinds.update(each for each in _WORKLOADS if self._random.random() < 0.3)
        if self.kinds.intersection(_OF_DEVICES) or "devices" in self.kinds:
            self.kinds |= {"devices", self._random.choice(_OF_DEVICES)}
        if "rollback" in self.kinds:
            # An id means another job once the store has gone back, and a forgotten job can return.
            self.kinds -= {"after", "retries", "uploads", "people", "open"}
        if self.kinds & {"rollback", "tight quotas", "poison"}:
            self.kinds.discard("pipeline")
        if "people" in self.kinds:
            # The files of `uploads.py` are nobody's.
            self.kinds.discard("uploads")
        self._backups = [Store().backup()]
        # When the last fault is over.
        self.calm_at = 0.0
        # A host that starts before then is troubled like the others.
        self.lossy_until = 0.0
        self._ambushes = self._random.choice((0, 2, 5))
        self._ambushing = False

    @property
    def possible(self) -> list[str]:
        return [*self.strikes, *_STANDING, *_WORKLOADS]

    def schedule(self, seconds: float) -> None:
        clock, random = self._world.clock, self._random
        self.calm_at = seconds
        if kinds := sorted(self.kinds & self.strikes.keys()):
            for _ in range(random.randint(2, 4 + len(kinds))):
                clock.after(random.uniform(1, seconds), self._strike, random.choice(kinds))
        if "rollback" in self.kinds:
            for _ in range(4):
                clock.after(
                    random.uniform(1, seconds), lambda: self._backups.append(self._world.store.backup())
                )

    def ambush(self, chance: float) -> None:
        """Faults at random times would almost never fall into the milliseconds that matter most."""
        kinds = sorted(self.kinds.intersection(_SUDDEN))
        busy = any(daemon.slots.running for daemon in self._world.daemons)
        if kinds and busy and self._ambushes and self._random.random() < chance:
            self._ambushes -= 1
            self._world.clock.after(
                self._random.expovariate(150), self._strike, self._random.choice(kinds), True
            )

    def _strike(self, kind: str, ambushing: bool = False) -> None:
        self._ambushing = ambushing
        self._world.trace(None, kind)
        self._world.seen[kind] += 1
        self.strikes[kind]()

    def _for_a_while(self, undo, *, troubling: list[Host] = ()) -> float:
        clock = self._world.clock
        seconds = self._random.uniform(*self._random.choice(((0.1, 1), (1, 5), (4, 10))))
        clock.after(seconds, undo)
        self.calm_at = max(self.calm_at, clock.now + seconds)
        for host in troubling:
            host.troubled_until = max(host.troubled_until, clock.now + seconds)
        return seconds

    def _victim(self) -> Host:
        world = self._world
        leading = [daemon.host for daemon in world.leaders]
        working = [daemon.host for daemon in world.daemons if daemon.slots.running]
        hosts = leading if self._ambushing else self._random.choice((leading, leading, working, working, []))
        host = self._random.choice(hosts or world.hosts)
        self._world.trace(None, f"  on {host.name}")
        return host

    def _tell(self, host: Host, action: Callable, *args: object) -> None:
        if host.daemon:
            host.daemon.step(action, host.daemon, *args)

    def _disconnect(self, hosts: list[Host]) -> None:
        for daemon in filter(None, (host.daemon for host in hosts)):
            daemon.step(daemon.lose_connection)

    def _weather(self, kind: str) -> None:
        weather = self._world.bus.weather
        weather[kind] += 1
        troubled = self._world.hosts * (kind in _LOSSY)
        seconds = self._for_a_while(lambda: weather.subtract([kind]), troubling=troubled)
        if troubled:
            self.lossy_until = max(self.lossy_until, self._world.clock.now + seconds)

    def _bus_outage(self, *, noticed: bool = False) -> None:
        self._weather("bus outage")
        # A frozen server closes no connection.
        if noticed or self._random.random() < 0.5:
            self._world.bus.restarts += 1
            self._disconnect(self._world.hosts)

    def _partition(self) -> None:
        hosts = [self._victim() for _ in range(self._random.choice((1, 2, 3)))]

        def cut(change: int) -> None:
            for host in hosts:
                host.cuts += change

        cut(1)
        if self._for_a_while(lambda: cut(-1), troubling=hosts) > 3 and self._random.random() < 0.5:
            self._world.clock.after(3, self._disconnect, hosts)

    def _slow_link(self) -> None:
        host = self._victim()
        host.lag = self._random.choice((0.05, 0.4))
        self._for_a_while(lambda: setattr(host, "lag", 0))

    def _pause(self) -> None:
        daemon = self._victim().daemon
        if daemon and not daemon.paused:
            daemon.paused = True
            self._for_a_while(daemon.resume, troubling=[daemon.host])

    def _owner(self) -> None:
        host = self._victim()
        action = self._random.choice(("run", "run", "freeze", "evict"))
        busy = action == "run" and self._random.random() < 0.5
        calm = {"busy": None, "unavailable": None}
        state = calm | ({"busy": "typing"} if busy else {"unavailable": "paused by its owner"})
        self._tell(host, Daemon.sense, state, action)
        self._for_a_while(lambda: self._tell(host, Daemon.sense, calm, "run"))

    def _device(self) -> tuple[Host, str]:
        host = self._victim()
        host = host if host.devices else self._world.hosts[0]
        return host, self._random.choice(host.devices).key

    def _device_fault(self) -> None:
        host, key = self._device()

        def mend() -> None:
            host.broken.pop(key, None)
            self._tell(host, Daemon.probe)

        host.broken[key] = self._random.choice(("unhealthy", "vanished"))
        self._tell(host, Daemon.probe)
        self._for_a_while(mend)

    def _owners_device(self) -> None:
        host, key = self._device()
        self._tell(host, Daemon.sense, {"devices": {key: "in use by its owner"}})
        self._for_a_while(lambda: self._tell(host, Daemon.sense, {"devices": {}}))

    def _drain(self) -> None:
        name, client = self._victim().name, self._world.client
        client.ask(api.DrainRequest(member=name, timeout=self._random.choice((None, 0, 1))))
        self._for_a_while(lambda: client.ask(api.UncordonRequest(member=name)))

    def _fill(self) -> None:
        store, client = self._world.store, self._world.client
        store.full = True

        def make_room() -> None:
            store.full = False

        if (
            client.submissions
            and not self.kinds & {"rollback", "tight quotas"}
            and self._random.random() < 0.5
        ):
            # Nothing makes room but the end of a cancelled job, which must not itself need any.
            client.cancel(then=make_room)
        else:
            self._for_a_while(make_room)

    def _namesake(self) -> None:
        world = self._world
        first = self._victim()
        host = world.add_host(first.name, first.offer, first.devices)

        def remove() -> None:
            world.retired.add(host)
            world.crash(host)

        self._for_a_while(remove)

    def _roll_back(self) -> None:
        """A wipe or a restored backup. A power cut can also take one stream back and leave the others."""
        world = self._world
        # A later backup belongs to a history that is now gone.
        del self._backups[self._random.randint(1, len(self._backups)) :]
        names = self._random.choice(
            (Store.STREAMS, Store.STREAMS, ("journal", "snapshots"), ("results",), ("submissions",))
        )
        world.replace_store({name: self._backups[-1][name] for name in names})
        self._bus_outage(noticed=True)
