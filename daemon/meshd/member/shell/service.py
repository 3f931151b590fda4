"""Runs the member's state machine."""

import asyncio
import math
import platform
from collections import deque
from importlib.metadata import version

import psutil

from meshd.bus.link import BusError
from meshd.bus.store import Store, write_chunks
from meshd.bus.stream import StreamFullError
from meshd.config import Config
from meshd.driver import Driver, Scope
from meshd.member import events
from meshd.member.machine import Member
from meshd.member.shell.batches import INLINE_BYTES
from meshd.member.shell.execution import Execution
from meshd.member.shell.guard_link import GuardLink
from meshd.member.shell.inputs import Inputs
from meshd.member.shell.launch import clean_environment, launch_of
from meshd.member.shell.runners import Pool
from meshd.owner.policy import Verdict
from meshd.owner.watch import OwnerWatch
from meshd_protocol import codec
from meshd_protocol.errors import invalid
from meshd_protocol.job import KNOWN_FIELDS
from meshd_protocol.messages import Beacon, Incarnation, Load, Offer, Orders
from meshd_protocol.results import ResultBatch, StoredObject


class MemberService:
    def __init__(self, scope: Scope, store: Store, config: Config, me: Incarnation, guard: GuardLink) -> None:
        self.machine = Member(me, _offer(config), store.subjects, config.timings)
        self.left = asyncio.Event()
        self._scope = scope
        self._store = store
        self._config = config
        self._guard = guard
        self._driver = Driver[events.Event](self.machine, events.Tick(), scope, self._perform)
        self._pool = Pool(guard, math.ceil(config.cpus), clean_environment(config.run.user), scope.log)
        self._inputs = Inputs(store)
        self._recent_jobs: deque[str] = deque(maxlen=256)
        self._executions: dict[str, Execution] = {}

    async def run(self) -> None:
        subjects, feed = self._store.subjects, self._driver.feed
        self._scope.listen(subjects.leader, Beacon, feed)
        self._scope.listen(subjects.member("lease", self._config.name), Orders, feed)
        self._scope.start(
            OwnerWatch(self._config, self._scope.log, self._guard.items_cpu, self._sensed).run()
        )
        while True:
            self._guard.tell("alive")
            self._pool.tend()
            await asyncio.sleep(self._config.timings.heartbeat)

    @property
    def slots_in_use(self) -> int:
        return len(self._executions)

    def leave(self) -> None:
        self._driver.feed(events.Leave())

    def _sensed(self, verdict: Verdict, load: Load) -> None:
        self._driver.feed(
            events.Sensed(verdict.availability, load, self._pool.warm, verdict.action, verdict.grace)
        )

    def _perform(self, effect: events.Effect) -> None:
        match effect:
            case events.Run():
                lease = effect.grant.lease
                if lease.token not in self._recent_jobs:
                    self._recent_jobs.append(lease.token)
                    self._scope.log.info("running a job's items", job=lease.job, program=effect.job.label)
                launch = launch_of(effect.job, lease, self._config)
                self._executions[lease.id] = Execution(effect, launch, self._config.name, self._driver.feed)
                self._scope.start(self._execute(lease.id))
            case events.Store():
                self._scope.start(self._store_batch(effect.batch))
            case events.Stop():
                self._executions[effect.lease].stop(effect.grace)
            case events.Freeze():
                self._executions[effect.lease].freeze(effect.frozen)
            case events.Extend() if effect.lease in self._executions:
                self._executions[effect.lease].extend(effect.expires)
            case events.Exit(error=str(error)):
                self._scope.end(invalid(error))
            case events.Exit():
                self.left.set()

    async def _execute(self, lease: str) -> None:
        last = await self._executions[lease].run(self._inputs, self._pool)
        del self._executions[lease]
        self._driver.feed(last)

    async def _store_batch(self, batch: ResultBatch) -> None:
        store = self._store
        # Named by lease, so that a duplicate run cannot overwrite the one that counts.
        name = f"{batch.lease}-{batch.items.first}"
        try:
            if len(batch.body) > INLINE_BYTES:
                seqs = await write_chunks(store.objects, store.subjects.object(batch.token, name), batch.body)
                spilled = StoredObject(name=name, chunks=len(seqs), size=len(batch.body))
                batch = batch.model_copy(update={"body": b"", "spilled": spilled})
            # It needs no message id: a batch that is stored twice is folded once.
            ack = await store.results.append(store.subjects.results(batch.token), codec.encode(batch))
        except StreamFullError as error:
            self._driver.feed(events.NotStored(error.stream))
        except BusError:
            self._driver.feed(events.NotStored())
        else:
            self._driver.feed(events.Stored(ack.seq))


def _offer(config: Config) -> Offer:
    return Offer(
        version=version("meshd"),
        job_fields=list(KNOWN_FIELDS),
        address=config.address,
        arch=platform.machine(),
        cpus=config.cpus,
        memory=config.memory or psutil.virtual_memory().total,
        labels=config.labels,
        allow_adhoc=not config.bus.servers if config.allow_adhoc is None else config.allow_adhoc,
        programs=sorted(config.programs),
        electable=config.election.eligible,
    )
