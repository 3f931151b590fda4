"""Keeps runners warm between leases.

An idle runner may hold a loaded model. It keeps the claim of its last lease until other work needs it, and
is dead before that work starts. It exits as a program does, so that it closes its files and runs `atexit`.
"""

import asyncio
import contextlib
import math
from collections.abc import Collection, Sequence

from meshd.base.clock import now
from meshd.bus.driver import Scope
from meshd.member.exec.guard_link import GuardLink
from meshd.member.exec.launch import Interpreter, Launch
from meshd.member.exec.runners import Runner
from meshd.scheduling.capacity import Capacity
from meshd_protocol.claims import Claim
from meshd_protocol.fleet import Device

_WARM_SECONDS = 60.0
# A command's runner has loaded nothing, so it is not worth keeping its job's files for.
_SCRATCH_SECONDS = 0.5
# Starting or ending a runner takes a few milliseconds of CPU, which a short job should not wait for.
_CHORE_DELAY = 0.02


class Pool:
    """Idle runners, and one spare that has loaded nothing, so that a new job need not wait for Python."""

    def __init__(self, scope: Scope, guard: GuardLink, env: dict[str, str], slots: int, memory: int) -> None:
        self._scope = scope
        self._guard = guard
        self._env = env
        self._slots = max(1, slots)
        self._memory = memory
        # Each with its last launch. The idle ones are in the order that they became so.
        self._busy: dict[Runner, Launch] = {}
        self._idle: dict[Runner, Launch] = {}
        self._kept_until: dict[Runner, float] = {}
        self._exiting: set[Runner] = set()
        self._dying: dict[asyncio.Task[None], Launch] = {}
        self._spare: Runner | None = None
        # Whether a runner has been killed because it did not exit in time.
        self.cut_short = False

    @property
    def warm(self) -> list[str]:
        return sorted({launch.program for launch in self._idle.values() if launch.loaded})

    @property
    def occupied(self) -> bool:
        return bool(self._busy or self.warm)

    def devices(self) -> set[str]:
        """The keys of the devices that a runner may be using."""
        loaded = (launch for launch in self._idle.values() if launch.loaded)
        launches = (*self._busy.values(), *loaded, *self._dying.values())
        return {key for launch in launches for key in launch.devices}

    def take(self, launch: Launch, present: Sequence[Device]) -> Runner:
        newcomer = bool(launch.claim.devices) and not any(
            each.token == launch.token and _share(each, launch.devices)
            for each in (*self._busy.values(), *self._idle.values())
        )
        runner = self._reusable(launch) or self._fresh(launch)
        self._busy[runner] = launch
        if launch.claim.devices or launch.claim.memory:
            self._make_room(launch, present, newcomer=newcomer)
        return runner

    async def released(self, launch: Launch) -> None:
        """Returns once no runner that has been given up holds the launch's devices, or claimed memory."""
        if dying := [
            task
            for task, each in self._dying.items()
            if _share(each, launch.devices) or (each.loaded and each.claim.memory and launch.claim.memory)
        ]:
            await asyncio.wait(dying)

    def put_back(self, runner: Runner, *, reusable: bool) -> None:
        launch, loop = self._busy.pop(runner), asyncio.get_running_loop()
        if not reusable:
            runner.discard()
            self._give_up(runner, launch)
        elif runner.scratch and not launch.loaded:
            self._idle[runner], self._kept_until[runner] = launch, now() + _SCRATCH_SECONDS
            loop.call_later(_SCRATCH_SECONDS + 0.01, self.tend)
        else:
            self._idle[runner], self._kept_until[runner] = launch, now() + _WARM_SECONDS
        if not self._busy and self._spare is None:
            loop.call_later(_CHORE_DELAY, self.tend)

    def vacate(self, devices: Collection[str] | None = None) -> None:
        """Ends the idle runners that have a program loaded on any of these devices, or anywhere."""
        for runner, launch in list(self._idle.items()):
            if launch.loaded and (devices is None or _share(launch, devices)):
                # The machine's owner is waiting.
                self._retire(runner, most_grace=0)

    def free_scratch(self) -> None:
        """Ends the idle runners that have a scratch folder, since another lease needs the room."""
        for runner in [each for each in self._idle if each.scratch]:
            self._retire(runner)

    def end_jobs(self, tokens: Collection[str]) -> None:
        """Ends the idle runners that only these jobs could use."""
        for runner, launch in list(self._idle.items()):
            if launch.token in tokens and not launch.shared:
                self._retire(runner)

    async def close(self, most_grace: float) -> None:
        """Returns once the idle runners have exited."""
        for runner in list(self._idle):
            self._retire(runner, most_grace)
        if deaths := [runner.death for runner in self._exiting]:
            await asyncio.wait(deaths)

    def tend(self) -> None:
        for runner, until in list(self._kept_until.items()):
            if until < now() or runner.death.done():
                self._retire(runner)
        if self._spare and self._spare.death.done():
            self._spare.discard()
            self._spare = None
        if self._spare is None and not self._busy:
            with contextlib.suppress(OSError):
                self._spare = Runner(self._guard, Interpreter(), self._env, self._scope.log)

    def _reusable(self, launch: Launch) -> Runner | None:
        for runner, earlier in reversed(self._idle.items()):
            if earlier.key == launch.key and not runner.death.done():
                del self._idle[runner], self._kept_until[runner]
                return runner
        return None

    def _fresh(self, launch: Launch) -> Runner:
        if self._idle:
            asyncio.get_running_loop().call_later(_CHORE_DELAY, self._trim)
        if self._spare and not self._spare.death.done() and launch.interpreter == Interpreter():
            runner, self._spare = self._spare, None
            return runner
        return Runner(self._guard, launch.interpreter, self._env, self._scope.log)

    def _trim(self) -> None:
        while self._idle and len(self._idle) + len(self._busy) > self._slots:
            self._retire(next(iter(self._idle)))

    def _make_room(self, launch: Launch, present: Sequence[Device], *, newcomer: bool) -> None:
        """A job finds its devices cleared once. After that, jobs that share one leave each other warm."""
        room = Capacity(0, self._memory)
        for each in self._busy.values():
            room.add(_held(each))
        for runner, idle in reversed(list(self._idle.items())):
            if not idle.loaded:
                continue
            in_the_way = newcomer and idle.key != launch.key and _share(idle, launch.devices)
            if in_the_way or not room.admits(_held(idle), present):
                self._retire(runner)
            else:
                room.add(_held(idle))

    def _retire(self, runner: Runner, most_grace: float = math.inf) -> None:
        del self._kept_until[runner]
        launch = self._idle.pop(runner)
        if launch.loaded:
            runner.dismiss(min(launch.grace, most_grace))
            self._exiting.add(runner)
            runner.death.add_done_callback(lambda _: self._exited(runner, launch))
        else:
            runner.discard()
        self._give_up(runner, launch)

    def _exited(self, runner: Runner, launch: Launch) -> None:
        self._exiting.remove(runner)
        if runner.death.result().verdict:
            self.cut_short = True
            self._scope.log.warning("a runner did not exit within its grace, and was killed", job=launch.job)

    def _give_up(self, runner: Runner, launch: Launch) -> None:
        task = self._scope.start(self._bury(runner, launch))
        self._dying[task] = launch
        task.add_done_callback(self._dying.pop)

    async def _bury(self, runner: Runner, launch: Launch) -> None:
        if stuck := (await asyncio.shield(runner.death)).stuck:
            pids = ",".join(map(str, stuck))
            self._scope.log.warning("killed processes are stuck in the kernel", job=launch.job, pids=pids)
        if runner.scratch:
            self._scope.start(runner.scratch.close())
        await asyncio.sleep(launch.release_seconds)


def _share(launch: Launch, devices: Collection[str]) -> bool:
    return any(key in devices for key in launch.devices)


def _held(launch: Launch) -> Claim:
    """What a runner takes even while it does nothing."""
    return launch.claim.model_copy(update={"millicpus": 0, "port": None})
