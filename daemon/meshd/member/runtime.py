"""The member's I/O: it turns messages and readings into events, and performs the state machine's effects."""

import asyncio
import math
import os
import platform
from collections import deque
from collections.abc import Awaitable, Callable
from importlib.metadata import version

import psutil

from meshd.base.clock import now
from meshd.base.effects import Log, Publish, Tick
from meshd.base.network import interface_for
from meshd.base.waking import next_multiple_of
from meshd.bus.driver import Driver, Scope
from meshd.bus.link import BusError, BusMessage
from meshd.bus.stream import StreamFullError
from meshd.config.daemon import Config
from meshd.config.member import offered, serves_rpc
from meshd.member.accounts import Accounts
from meshd.member.address import reachable_address
from meshd.member.core import events
from meshd.member.core.machine import MemberMachine
from meshd.member.devices.survey import OwnUse, Survey
from meshd.member.devices.watch import DeviceWatch
from meshd.member.exec.environments import Environments
from meshd.member.exec.execution import ExecutionContext, InputCache, LeaseExecution, MemoryEvictor
from meshd.member.exec.folders import FolderProbe
from meshd.member.exec.guard_link import GuardLink
from meshd.member.exec.invocation import tail
from meshd.member.exec.launch import Launcher
from meshd.member.exec.models import HubModels
from meshd.member.exec.runners import RunnerPool
from meshd.member.exec.tunnels import Tunnels
from meshd.member.owner.control import ControlReply, ControlRequest
from meshd.member.owner.pacing import StartPacer
from meshd.member.owner.policy import Verdict
from meshd.member.owner.sleep import SleepInhibitor
from meshd.member.owner.watch import OwnerWatch
from meshd.member.scratch.transfers import TransferTracker
from meshd.member.scratch.workspace import Workspace
from meshd.serving.sizing import service as sizing
from meshd.store.streams import Store
from meshd_protocol import codec
from meshd_protocol.errors import MeshdError, invalid
from meshd_protocol.job import KNOWN_FIELDS
from meshd_protocol.membership import MEMBER_PREFIX
from meshd_protocol.messages import (
    Beacon,
    FolderQuestion,
    Incarnation,
    Load,
    Offer,
    Orders,
    TailRequest,
    Transfer,
)
from meshd_protocol.results import ResultBatch
from meshd_protocol.services import TunnelRequest
from meshd_protocol.subjects import is_inbox
from meshd_protocol.terminal import TerminalInput, TerminalOutput


class MemberRuntime:
    def __init__(
        self,
        scope: Scope,
        store: Store,
        config: Config,
        me: Incarnation,
        guard: GuardLink,
        log_in: Callable[[int], Awaitable[ControlReply]],
    ) -> None:
        self._accounts = accounts = Accounts(config)
        offer = _offer(config, accounts)
        self.machine = MemberMachine(me, offer, store.subjects, config.timings)
        self.left = asyncio.Event()
        self._scope = scope
        self._store = store
        self._config = config
        self._guard = guard
        self._log_in = log_in
        self._driver = Driver(scope, lambda: self.machine.wake_at, lambda: self._feed(Tick()))
        self._launcher = Launcher(config, accounts.shared)
        slots = math.ceil(config.cpus)
        self._pool = RunnerPool(scope, guard, self._launcher, slots, offer.memory)
        self._tracker = TransferTracker(store)
        self._transfers: list[Transfer] = []
        self._memory_evictor = MemoryEvictor(self._feed)
        self._memory_available: int | None = None
        self._workspace = Workspace(config, self._tracker, scope.log, me.id)
        log, inputs = scope.log, InputCache(self._tracker)
        environments = Environments(
            config.python, guard, self._tracker, self._launcher.environment, self._pool.interpreters
        )
        models = HubModels(
            config,
            accounts.apart,
            guard,
            self._tracker,
            lambda names: self._observe(events.ModelsCached(names)),
        )
        self._tunnels = Tunnels(self._replica_host)
        self._context = ExecutionContext(
            accounts,
            environments,
            models,
            self._launcher,
            self._pool,
            inputs,
            self._workspace,
            StartPacer(slots),
            self._feed,
        )
        self._owner = OwnerWatch(
            config,
            log,
            guard.items_cpu,
            lambda: self._pool.occupied,
            self._sensed,
            accounts.runs_items,
            self._on_request,
            lambda keys: self._devices.resume(keys),
        )
        faults = config.state_dir / "device-faults.json"
        self._devices = DeviceWatch(
            config.devices, config.host_root, log, self._own_use, self._probed, faults
        )
        self._surveyed, self._addressed = asyncio.Event(), asyncio.Event()
        # The latest of each kind of event that came before the first survey.
        self._early_events: dict[type, events.Event] = {}
        self._inhibitor = SleepInhibitor(log)
        self._recent_jobs: deque[str] = deque(maxlen=256)
        self._executions: dict[str, LeaseExecution] = {}

    async def run(self) -> None:
        scope, config, subjects = self._scope, self._config, self._store.subjects
        scope.start(self._devices.run())
        scope.start(self._owner.run())
        await self._context.models.announce()
        # The member keeps quiet until then, so that nobody takes it for a machine without devices.
        await self._surveyed.wait()
        scope.listen(subjects.leader, Beacon, self._feed)
        scope.listen(subjects.member("lease", config.name), Orders, self._feed)
        scope.subscribe(subjects.member("tail", config.name), self._answer_tail)
        scope.subscribe(subjects.member("terminal", config.name), self._on_terminal)
        for heard in (subjects, subjects.sent_by(None)):
            scope.subscribe(heard.member("tunnel", config.name), self._on_tunnel)
        scope.at_end(lambda: self._tunnels.close_silent(0))
        folders = FolderProbe(scope, subjects, self.machine.me, self._accounts)
        scope.listen(subjects.member("enter", config.name), FolderQuestion, folders.on_question)
        scope.start(sizing.serve(scope, subjects, self.machine.me, config.models.hub, self._accounts.of))
        while True:
            self._guard.heartbeat(items_run=bool(self._executions))
            self._pool.maintain()
            self._tunnels.close_silent()
            self._inhibitor.hold(self._config.owner.keep_awake and bool(self._executions))
            if self._workspace.disk.waiting:
                self._pool.free_scratch()
            if (transfers := self._tracker.report()) != self._transfers:
                self._transfers = transfers
                self._feed(events.Transferring(transfers))
            await next_multiple_of(self._config.timings.heartbeat)

    @property
    def slots_in_use(self) -> int:
        return len(self._executions)

    def leave(self) -> None:
        self._feed(events.Leave())

    async def dismiss_runners(self, max_grace: float) -> bool:
        """Lets the idle runners exit. Returns whether every runner so far has done so in time."""
        await self._pool.close(max_grace)
        return not self._pool.cut_short

    async def close(self) -> None:
        """Call it once the runners are dead."""
        await self._workspace.close()

    def connected(self) -> None:
        if ends := self._scope.link.ends:
            address = self._config.address or reachable_address(*ends)
            self._observe(events.Addressed(address))
            self._scope.start(self._find_interface(address))

    async def _on_request(self, request: ControlRequest, uid: int) -> ControlReply:
        if request.verb == "login":
            return await self._log_in(uid)
        if uid not in (0, os.geteuid()):
            return ControlReply(error="only root can prepare a restart")
        self._observe(events.Finish(request.seconds or 0))
        unfinished: dict[int, tuple[str | None, int]] = {}
        for held in self.machine.lost_by_stopping():
            # With no bus, results would never be stored. The restart may be what brings it back.
            if held.active or self._scope.link.connected:
                job = held.grant.lease.job
                unfinished[job] = held.job.user, unfinished.get(job, (None, 0))[1] + held.active
        return ControlReply(member=self._config.name, unfinished=unfinished)

    async def _find_interface(self, address: str) -> None:
        self._launcher.interface = await asyncio.to_thread(interface_for, address)
        self._addressed.set()

    def _own_use(self) -> OwnUse:
        return OwnUse(set(self._guard.items_pids()), self._pool.devices())

    def _probed(self, survey: Survey) -> None:
        self._feed(events.Probed(survey))
        self._surveyed.set()
        while self._early_events:
            self._feed(self._early_events.popitem()[1])
        self._owner.observe_devices(survey.devices)

    def _sensed(self, verdict: Verdict, load: Load) -> None:
        self._memory_available = load.memory_available
        self._context.pacer.observe(busy=bool(verdict.availability.busy), others_cpu=load.others_cpu or 0)
        if verdict.action == "evict" or verdict.memory_floor:
            # The owner may want the memory that a loaded program holds.
            self._pool.vacate()
        sensed = events.Sensed(verdict.availability, load, self._pool.warm, verdict.action, verdict.grace)
        self._observe(sensed)
        if verdict.memory_floor:
            self._memory_evictor.relieve(self._executions.values(), verdict.memory_floor, verdict.grace)

    def _observe(self, event: events.Event) -> None:
        if self._surveyed.is_set():
            self._feed(event)
        else:
            self._early_events[type(event)] = event

    def _answer_tail(self, message: BusMessage) -> None:
        invocations = (each.invocation for each in self._executions.values() if each.invocation)
        try:
            if is_inbox(message.reply):
                answer = tail(codec.decode(TailRequest, message.data), invocations)
                self._scope.link.publish(message.reply, codec.encode(answer))
        except MeshdError as error:
            self._scope.log.debug("did not answer a message", subject=message.subject, why=error.message)

    def _on_terminal(self, message: BusMessage) -> None:
        if is_inbox(message.reply):
            self._scope.start(self._answer_terminal(message))

    async def _answer_terminal(self, message: BusMessage) -> None:
        try:
            given = codec.decode(TerminalInput, message.data)
            own = (each.terminal for each in self._executions.values() if each.token == given.token)
            terminal = next(filter(None, own), None)
            answer = await terminal.exchange(given) if terminal else TerminalOutput()
            self._scope.link.publish(message.reply, codec.encode(answer))
        except MeshdError as error:
            self._scope.log.debug("did not answer a message", subject=message.subject, why=error.message)

    def _on_tunnel(self, message: BusMessage) -> None:
        if is_inbox(message.reply):
            self._scope.start(self._answer_tunnel(message))

    async def _answer_tunnel(self, message: BusMessage) -> None:
        try:
            answer = await self._tunnels.exchange(codec.decode(TunnelRequest, message.data))
            link = self._store.bulk if self._store.bulk.connected else self._scope.link
            link.publish(message.reply, codec.encode(answer))
        except MeshdError as error:
            self._scope.log.debug("did not answer a message", subject=message.subject, why=error.message)

    def _replica_host(self, ticket: str, port: int) -> str | None:
        return next(
            filter(None, (each.replica_host(ticket, port) for each in self._executions.values())), None
        )

    def _feed(self, event: events.Event) -> None:
        self._driver.step(self._handle, event)

    def _handle(self, event: events.Event) -> None:
        for effect in self.machine.handle(event, now()):
            self._perform(effect)

    def _perform(self, effect: events.Effect) -> None:
        match effect:
            case Publish() | Log():
                self._driver.send(effect)
            case events.Run():
                lease = effect.grant.lease
                self._executions[lease.id] = LeaseExecution(effect, self._context, self._memory_available)
                self._scope.start(self._execute(lease.id))
                if lease.token not in self._recent_jobs:
                    self._recent_jobs.append(lease.token)
                    asyncio.get_running_loop().call_soon(self._log_start, effect)
            case events.StoreBatch():
                self._scope.start(self._store_batch(effect.batch))
            case events.Stop():
                self._executions[effect.lease].stop(effect.grace)
            case events.Discard():
                self._executions[effect.lease].discard()
            case events.Freeze():
                self._executions[effect.lease].supervisor.freeze(effect.frozen)
            case events.Extend() if effect.lease in self._executions:
                self._executions[effect.lease].supervisor.extend(effect.expires)
            case events.Vacate():
                self._pool.vacate(effect.devices)
            case events.JobsEnded():
                self._pool.end_jobs(effect.tokens)
            case events.Exit(error=str(error)):
                self._scope.end(invalid(error))
            case events.Exit():
                self.left.set()

    def _log_start(self, run: events.Run) -> None:
        self._scope.log.info(
            "running a job's items", job=run.grant.lease.job, user=run.job.user, program=run.job.label
        )

    async def _execute(self, lease: str) -> None:
        await self._addressed.wait()
        last = await self._executions[lease].run()
        del self._executions[lease]
        self._feed(last)

    async def _store_batch(self, batch: ResultBatch) -> None:
        try:
            # It needs no message id: a batch that is stored twice is folded once.
            ack = await self._store.append_result(batch.token, codec.encode(batch))
        except StreamFullError as error:
            self._feed(events.NotStored(error.stream))
        except BusError:
            self._feed(events.NotStored())
        else:
            self._drop_checkpoints(batch)
            self._feed(events.Stored(ack.seq))

    def _drop_checkpoints(self, stored: ResultBatch) -> None:
        spent = self._context.spent_checkpoints
        for lease, item in list(spent):
            if lease == stored.lease and item in stored.items:
                self._scope.start(spent.pop((lease, item)).drop())
            elif lease not in self.machine.holdings.leases:
                del spent[lease, item]


def _offer(config: Config, accounts: Accounts) -> Offer:
    return Offer(
        version=version("meshd"),
        job_fields=list(KNOWN_FIELDS),
        address=config.address,
        arch=platform.machine(),
        cpus=config.cpus,
        memory=config.memory or psutil.virtual_memory().total,
        labels=config.labels,
        allow_adhoc=config.allows_adhoc,
        programs=sorted(config.programs),
        engines=offered(config.engines),
        rpc=serves_rpc(config.engines),
        ports=(config.ports[0], config.ports[1]),
        electable=config.election.eligible,
        accounts=accounts.apart,
        own_login=(config.bus.user or "").startswith(MEMBER_PREFIX),
    )
