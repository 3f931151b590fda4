"""One run: a fleet, its jobs and its faults, all drawn from a seed."""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from random import Random

from meshd.config.fleet import Quotas, Timings
from meshd.leader import events
from meshd.leader.log.writer import Append
from meshd_protocol import api
from meshd_protocol.codec import decode
from meshd_protocol.fleet import Device
from meshd_protocol.job import JobDocument
from meshd_protocol.journal import Admitted, Aliased, Entry
from meshd_protocol.messages import Beacon, FromMember, Logins, Offer, Orders
from meshd_protocol.models import Message
from meshd_protocol.results import ResultBatch
from meshd_protocol.subjects import Subjects
from tests.simulation.appends import Appends
from tests.simulation.bus import Bus
from tests.simulation.client import Client
from tests.simulation.clock import Clock
from tests.simulation.daemon import Daemon, Host
from tests.simulation.faults import Faults
from tests.simulation.gangs import Gangs
from tests.simulation.hardware import PORTS, PROGRAMS, random_devices, random_offer
from tests.simulation.invariants import Invariants
from tests.simulation.people import People
from tests.simulation.pipelines import Pipeline
from tests.simulation.records import Records
from tests.simulation.scripts import Script, random_script, random_service
from tests.simulation.services import cancel_restored
from tests.simulation.store import Store, Stream
from tests.simulation.uploads import Uploads
from tests.simulation.violation import require

_STORM_SECONDS = 14
# Less than a mark lasts, so that a job which waits one out counts as stuck.
_PATIENCE = 240
# A poisoned item crashes a lone member nine times, and again in each retry of its job. Each crash takes time.
_SECONDS_A_CRASH, _MAX_CRASHES = 25, 40
# So does each attempt that fails, which a retry of its job repeats.
_MAX_FAILING_SECONDS = 600
_TIGHT_QUOTAS = Quotas(open_jobs=2, job_bytes=8000, retention=8, finished_jobs=2)


class World:
    def __init__(self, seed: int, *, store: Store | None = None, tracer: Callable | None = None) -> None:
        self.seed = seed
        self.random = random = Random(seed)
        self.clock = Clock()
        self.bus = Bus(self.clock, random)
        self.store = store or Store()
        self.subjects = Subjects()
        # The shortest lease that the timings allow is the hardest on `no_overlap`.
        self.timings = Timings(lease=random.choice((6, 6, 15)), journal_patience=random.choice((3, 10, 10)))
        self.snapshot_every = random.choice((5, 20, 500))
        self.hosts: list[Host] = []
        self._founders: list[Host] = []
        self.retired: set[Host] = set()
        # How often the store has been replaced, and whether its streams then disagreed.
        self.era, self.torn = 0, False
        self.seen: Counter[str] = Counter()
        self.client = Client(self)
        self.uploads = Uploads(self)
        self.appends = Appends(self)
        self.pipeline = Pipeline(self)
        self.people = People(self)
        self.records = Records(self)
        self.invariants = Invariants(self)
        self.gangs = Gangs(self)
        self.faults = Faults(self)
        self.quotas = _TIGHT_QUOTAS if "tight quotas" in self.faults.kinds else Quotas()
        self._failing_seconds = 0.0
        self._tracer = tracer
        self._job_numbers = itertools.count()

    def run(self) -> Counter[str]:
        """Returns how often each thing of interest happened."""
        try:
            self._populate()
            self.faults.schedule(_STORM_SECONDS)
            self._run_until_at_rest()
        except Exception as error:
            error.add_note(
                f"seed {self.seed} failed at {self.clock.now:.3f} s, with {sorted(self.faults.kinds)}. "
                f"Replay it: python -m tests.simulation --first {self.seed} --seeds 1 --trace"
            )
            raise
        return self.seen + Counter(events=self.clock.events)

    @property
    def daemons(self) -> list[Daemon]:
        return [host.daemon for host in self.hosts if host.daemon]

    @property
    def leaders(self) -> list[Daemon]:
        return [daemon for daemon in self.daemons if daemon.leadership and daemon.leadership.leader]

    def token(self) -> str:
        return f"{self.random.getrandbits(32):08x}"

    def trace(self, daemon: Daemon | None, *what: object) -> None:
        if self._tracer:
            self._tracer(self.clock.now, daemon.me.name if daemon else "*", *what)

    def add_host(self, name: str, offer: Offer, devices: list[Device]) -> Host:
        host = Host(
            name, self.token(), offer, devices, self.random.uniform(1, 1e6), self.random.uniform(0.999, 1.001)
        )
        self.hosts.append(host)
        self._boot(host)
        return host

    def crash(self, host: Host) -> None:
        if host.daemon:
            host.daemon.die()
            host.troubled_until = math.inf
            self.clock.after(self.random.uniform(0.1, self.random.choice((1, 8))), self._boot, host)

    def publish(self, sender: Daemon, message: Message) -> None:
        if isinstance(message, Logins):
            self.bus.send(sender, None, self.people.on_logins, message)
        for daemon in self.daemons:
            if isinstance(message, FromMember):
                if daemon.leadership:
                    self.bus.send(sender, daemon, daemon.tell_leader, message)
            elif isinstance(message, Beacon):
                self.bus.send(sender, daemon, daemon.hear_beacon, message)
            elif isinstance(message, Orders) and message.to.name == daemon.me.name:
                self.bus.send(sender, daemon, daemon.tell_member, message)

    def perform(self, operation: events.Operation) -> object:
        """Performs a leader's operation at the store, under the eyes of the invariants."""
        match operation:
            case events.Compact():
                self.invariants.compacting(operation)
            case events.Purge():
                self.uploads.purging(operation)
                self.records.purged |= operation.results
                self.invariants.purged_for_room |= (
                    bool(operation.results) and self.invariants.snapshot_refused
                )
            case events.Trim():
                self.seen["inputs trimmed"] += any(
                    (operation.token, each) in self.store.chunks for each in operation.objects
                )
                self.records.trimmed |= {
                    at: each
                    for at, each in self.store.results.messages.items()
                    if each.token == operation.token
                }
            case events.SaveSnapshot(blobs):
                fails = self.store.full or self.random.random() < 0.02
                self.store.snapshot_room = self.random.randrange(len(blobs)) if fails else len(blobs)
                self.seen["snapshots failed"] += fails
                self.invariants.snapshot_refused |= fails
            case events.StoreSubmission():
                document = decode(JobDocument, operation.data)
                self.invariants.submitted(document.name)
                self.uploads.submitted(document, retry=bool(operation.retry_of))
                self._wake_readers()
        result = self.store.perform(operation)
        if isinstance(operation, Append) and result:
            self.invariants.appended(operation)
            self.faults.ambush(0.02)
        return result

    def store_result(self, batch: ResultBatch) -> int:
        """The batch's sequence, or 0 when the stream is full."""
        if self.store.full:
            return 0
        self.invariants.stored(batch)
        if batch.failed:
            self._failing_seconds = min(self._failing_seconds + batch.seconds, _MAX_FAILING_SECONDS)
        self._wake_readers()
        return self.store.results.add(batch)

    def replace_store(self, streams: dict[str, Stream]) -> None:
        self.trace(None, "  to", {name: stream.last for name, stream in streams.items()})
        self.store.restore(streams)
        self.era += 1
        self.invariants.start_over()
        self._went_back(list(streams))
        # It can get the id of a job whose results are still on their way.
        self.plan_job(1)

    def outlived_its_store(self, append: Append) -> None:
        """If it admits a job, which the new store may lack, it is as if only submissions had gone back."""
        if any(isinstance(each.change, Admitted | Aliased) for each in decode(Entry, append.data).records):
            self._went_back(["submissions"])

    def _went_back(self, streams: list[str]) -> None:
        self.torn |= len(streams) < len(Store.STREAMS)
        # No reader can tell which job an id means, until the leader has read its newer submission.
        self.client.reading &= streams != ["submissions"]
        if self.torn:
            self.client.damaged |= self.client.scripts.keys()
        self.client.start_over(0 if self.torn else self.store.submissions.last)

    def _wake_readers(self) -> None:
        for daemon in self.leaders:
            self.clock.after(0, daemon.step, daemon.leadership.read_streams)

    def _boot(self, host: Host) -> None:
        if host not in self.retired:
            host.daemon = Daemon(self, host)
            host.troubled_until = max(self.clock.now, self.faults.lossy_until)
            self.clock.after(self.random.choice((0, 0.5)), host.daemon.step, host.daemon.probe)
            self.clock.after(0, host.daemon.step, host.daemon.tick)

    def _populate(self) -> None:
        random, kinds = self.random, self.faults.kinds
        for number in range(random.choice((2, 3, 3, 4, 5) if "gangs" in kinds else (1, 2, 3, 3, 3, 4, 5))):
            devices = random_devices(random, number) if "devices" in kinds else []
            host = self.add_host(f"m{number}", random_offer(random, number), devices)
            host.taken_ports = range(PORTS[0], PORTS[0] + random.choice((0, 0, 0, 2)))
        if "defects" in kinds:
            for host in random.choices(self.hosts, k=2):
                host.defects[random.choice(PROGRAMS)] = random.choice(("fails", "cannot start"))
        self._founders = list(self.hosts)
        if "people" in kinds:
            self.people.start()
        if "pipeline" in kinds:
            self.pipeline.start(self._founders)
        if "services" in kinds:
            self._plan(random_service(random, "service", self.hosts, kinds), _STORM_SECONDS / 2)
        for number in range(random.randint(2, 4)):
            self.plan_job(_STORM_SECONDS - 4, poisoned="poison" in kinds and not number)

    def plan_job(self, within: float, *, poisoned: bool = False) -> None:
        name = f"job{next(self._job_numbers)}"
        self._plan(
            random_script(self.random, name, self._founders, self.faults.kinds, poisoned=poisoned), within
        )

    def _plan(self, script: Script, within: float) -> None:
        if "people" in self.faults.kinds:
            script = self.people.assign(script)
        for _ in range(2 if script.document.idempotency_key and not script.document.open else 1):
            self.clock.after(self.random.uniform(0, within), self.client.submit_after_others, script)
        self.faults.calm_at = max(self.faults.calm_at, self.clock.now + within)

    def _run_until_at_rest(self) -> None:
        while not self._finished():
            self.clock.run_for(1)
            for daemon in self.leaders:
                if self.random.random() < 0.15:
                    self.invariants.check_replay(daemon.leadership)
                if self.clock.now > self.faults.calm_at:
                    cancel_restored(self, daemon.leadership.leader)
                    self.appends.close_strays(daemon.leadership.leader.state)
            crashing = _SECONDS_A_CRASH * min(self.seen["poisoned runs"], _MAX_CRASHES)
            overdue = self.clock.now > self.faults.calm_at + _PATIENCE + crashing + self._failing_seconds
            require(
                not overdue, 16, f"open: {[list(each.leadership.leader.state.jobs) for each in self.leaders]}"
            )
        leadership = self.leaders[0].leadership
        self.invariants.check_at_rest(leadership)
        for submission in self.client.submissions:
            self.records.check_unchanged(submission, leadership.leader.state.ledger)

    def _finished(self) -> bool:
        if self.clock.now < self.faults.calm_at or len(leaders := self.leaders) != 1:
            return False
        state = leaders[0].leadership.leader.state
        for name, member in state.members.items():
            # An uncordon can be overtaken by its drain, or rolled back.
            if member.record.cordoned:
                self.client.ask(api.UncordonRequest(member=name))
        return (
            self.client.satisfied
            and self.pipeline.finished
            and not state.jobs
            and not self.store.submissions.after(state.ledger.submissions_seq)
            and not any(daemon.member.holdings.leases for daemon in self.daemons)
            and not any(member.orphans for member in state.members.values())
            and self.invariants.check_replay(leaders[0].leadership)
        )
