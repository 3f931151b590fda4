"""The daemon's end of a runner process, and the pool that keeps runners warm between leases.

An idle runner may hold a loaded model. It keeps the claim of its last lease until other work needs it, and
is dead before that work starts. It exits as a program does, so that it closes its files and runs `atexit`.
"""

import asyncio
import contextlib
import math
import os
import signal
import socket
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from meshd.base.clock import now
from meshd.base.logs import Logger
from meshd.bus.driver import Scope
from meshd.guard import tree
from meshd.member.exec.guard_link import GuardLink, RunnerExit
from meshd.member.exec.launch import Interpreter, Launch, Launcher
from meshd.member.exec.output import CommandOutput, OutputCapture
from meshd.member.scratch.scratch import Scratch
from meshd.runner import channel
from meshd.scheduling.capacity import Capacity
from meshd_protocol.fleet import Device
from meshd_protocol.limits import KIB, MIB
from meshd_protocol.resources import Claim

_START = str(Path(channel.__file__).with_name("start.py"))
_MAX_REPORT_BYTES = 512 * MIB
_READ_BYTES = 120 * KIB
# With this much that nobody has asked for yet, the runner is left to wait.
_MAX_BACKLOG = 2 * MIB
# However short a job's grace is, Python has this long to exit.
_MIN_EXIT_SECONDS = 2.0
# The runner counts towards its items' memory limit, so the limit is raised by about its size.
_RUNNER_BYTES = 16 * MIB
_WARM_SECONDS = 60.0
# A command's runner has loaded nothing, so it is not worth keeping its job's files for.
_SCRATCH_SECONDS = 0.5
# Starting or ending a runner takes a few milliseconds of CPU, which a short job should not wait for.
_MAINTENANCE_DELAY = 0.02


class Runner:
    def __init__(self, guard: GuardLink, interpreter: Interpreter, env: dict[str, str], log: Logger) -> None:
        self.scratch: Scratch | None = None
        self._launch: Launch | None = None
        self.interpreter = interpreter
        self._guard = guard
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        with theirs, memory_file() as shared:
            shared.truncate(channel.SHARED_BYTES)
            self.cursor, rings = channel.open_shared(shared.fileno())
            self.command_output = CommandOutput(self.cursor, rings)
            self.cursor[channel.OFFSET] = channel.SETTING_UP
            self.capture = OutputCapture(self.cursor, log)
            descriptors = [theirs.detach(), os.dup(shared.fileno()), *self.capture.write_ends]
            account = interpreter.account
            env = env | (account.variables if account else {}) | dict(interpreter.env)
            self._id, self.exited = guard.spawn([interpreter.path, _START], env, account, descriptors)
        self._unread, self._arrived, self._reading = bytearray(), asyncio.Event(), True
        self._wanted, self._paused = 0, False
        asyncio.get_running_loop().add_reader(self._socket, self._read)
        self.exited.add_done_callback(lambda _: self.capture.close())

    @property
    def set_up(self) -> bool:
        """Whether it has been given a program."""
        return self._launch is not None

    async def send(self, launch: Launch, order: dict[str, Any]) -> None:
        """Sends an order. The launch goes with it only when the runner has yet to be told of it."""
        previous, self._launch = self._launch, launch
        if launch.memory_limit != (previous.memory_limit if previous else 0):
            limit = launch.memory_limit + _RUNNER_BYTES if launch.memory_limit else None
            self._guard.send("limit", id=self._id, memory=limit)
        known = previous and previous.token == launch.token and previous.order["env"] == launch.order["env"]
        self.capture.begin(launch.job)
        data = channel.frame(order | {"launch": None if known else launch.order})
        with contextlib.suppress(OSError):
            await asyncio.get_running_loop().sock_sendall(self._socket, data)

    async def receive(self) -> dict[str, Any] | None:
        """The runner's next message. None when it is dead, or sends what no runner would."""
        unread, start = self._unread, channel.HEADER_BYTES
        while len(unread) < (end := start + int.from_bytes(unread[:start], "big")):
            if not self._reading or end > _MAX_REPORT_BYTES:
                return None
            self._wanted = end
            if self._paused:
                self._paused = False
                asyncio.get_running_loop().add_reader(self._socket, self._read)
            self._arrived.clear()
            await self._arrived.wait()
        payload, self._unread = memoryview(unread)[start:end], unread[end:]
        try:
            return dict(channel.unframe(payload))
        except Exception:
            return None

    def hand_over(self, message: bytes, descriptors: list[int]) -> None:
        """Answers a runner that waits for a file. It has read all that came before, so this never blocks."""
        with contextlib.suppress(OSError):
            if descriptors:
                socket.send_fds(self._socket, [message], descriptors)
            else:
                self._socket.send(message)

    def pids(self) -> list[int]:
        return self._guard.pids(self._id)

    def peak_memory(self) -> int | None:
        return tree.peak_memory(self.pids())

    def memory(self) -> int:
        return tree.memory_of(self.pids())

    def watch(self, folder: str) -> None:
        """Has the guard note, at each signal, whether a file there is being written."""
        self._guard.send("watch", id=self._id, folder=folder)

    def signal(self, number: int, *, runner: bool) -> None:
        self._guard.send("signal", id=self._id, signal=number, runner=runner)

    def expire_at(self, when: float | None) -> None:
        self._guard.send("expire", id=self._id, at=when)

    def freeze(self, frozen: bool) -> None:
        self._guard.send("freeze", id=self._id, frozen=frozen)

    def discard(self) -> None:
        self.signal(signal.SIGKILL, runner=True)
        self._stop_reading()
        self._socket.close()

    def dismiss(self, grace: float) -> None:
        """Lets it exit as a program does. After `grace` it is killed, and so is what it left running."""
        self._guard.send("exiting", id=self._id, by=channel.now() + max(grace, _MIN_EXIT_SECONDS))
        self._stop_reading()
        self._socket.close()

    async def kill(self) -> RunnerExit:
        self.discard()
        return await asyncio.shield(self.exited)

    def _read(self) -> None:
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._unread += data
        if not data:
            self._stop_reading()
        elif len(self._unread) > self._wanted + _MAX_BACKLOG:
            self._paused = asyncio.get_running_loop().remove_reader(self._socket)
        self._arrived.set()

    def _stop_reading(self) -> None:
        if self._reading:
            self._reading = False
            asyncio.get_running_loop().remove_reader(self._socket)
            self._arrived.set()


def memory_file() -> BinaryIO:
    """A file to share, off the disk if possible: on a full one, writing to a mapping kills the writer."""
    # conda's builds of Python lack it even on Linux.
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("meshd"), "r+b")
    return tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)


class RunnerPool:
    """Idle runners, and one spare that has loaded nothing, so that a new job need not wait for Python."""

    def __init__(self, scope: Scope, guard: GuardLink, launcher: Launcher, slots: int, memory: int) -> None:
        self._scope = scope
        self._guard = guard
        self._env = launcher.environment
        # The spare is for whoever came last.
        self._spare_for = Interpreter(account=launcher.shared)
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

    def interpreters(self) -> list[str]:
        """Those of the environments that runners are in, or start commands in."""
        return [each.python for each in (*self._busy.values(), *self._idle.values()) if each.python]

    def devices(self) -> set[str]:
        """The keys of the devices that a runner may be using."""
        loaded = (launch for launch in self._idle.values() if launch.loaded)
        launches = (*self._busy.values(), *loaded, *self._dying.values())
        return {key for launch in launches for key in launch.devices}

    def acquire(self, launch: Launch, present: Sequence[Device]) -> Runner:
        own = (each for each in (*self._busy.values(), *self._idle.values()) if each.token == launch.token)
        new_job = bool(launch.claim.devices) and not any(_uses_any(each, launch.devices) for each in own)
        runner = self._take_idle(launch) or self._take_fresh(launch)
        self._busy[runner] = launch
        if launch.claim.devices or launch.claim.memory:
            self._make_room(launch, present, new_job=new_job)
        return runner

    async def wait_for_release(self, launch: Launch) -> None:
        """Returns once no runner that has been given up holds the launch's devices, or claimed memory."""
        hogs = [task for task, each in self._dying.items() if each.loaded and each.claim.memory]
        dying = [task for task, each in self._dying.items() if _uses_any(each, launch.devices)]
        if dying := dying + (hogs if launch.claim.memory else []):
            await asyncio.wait(dying)

    def release(self, runner: Runner, *, reusable: bool) -> None:
        launch, loop = self._busy.pop(runner), asyncio.get_running_loop()
        if not reusable:
            runner.discard()
            self._dispose(runner, launch)
        elif runner.scratch and not launch.loaded:
            self._idle[runner], self._kept_until[runner] = launch, now() + _SCRATCH_SECONDS
            loop.call_later(_SCRATCH_SECONDS + 0.01, self.maintain)
        else:
            self._idle[runner], self._kept_until[runner] = launch, now() + _WARM_SECONDS
        if not self._busy and self._spare is None:
            loop.call_later(_MAINTENANCE_DELAY, self.maintain)

    def vacate(self, devices: Collection[str] | None = None) -> None:
        """Ends the idle runners that have a program loaded on any of these devices, or anywhere."""
        for runner, launch in list(self._idle.items()):
            if launch.loaded and (devices is None or _uses_any(launch, devices)):
                # The machine's owner is waiting.
                self._retire(runner, max_grace=0)

    def free_scratch(self) -> None:
        """Ends the idle runners that have a scratch folder, since another lease needs the room."""
        for runner in [each for each in self._idle if each.scratch]:
            self._retire(runner)

    def end_jobs(self, tokens: Collection[str]) -> None:
        """Ends the idle runners that only these jobs could use."""
        for runner, launch in list(self._idle.items()):
            if launch.token in tokens and not launch.shared:
                self._retire(runner)

    async def close(self, max_grace: float) -> None:
        """Returns once the idle runners have exited."""
        for runner in list(self._idle):
            self._retire(runner, max_grace)
        if exits := [runner.exited for runner in self._exiting]:
            await asyncio.wait(exits)

    def maintain(self) -> None:
        """Retires the runners that have been idle too long, and starts a spare when none is busy."""
        for runner, until in list(self._kept_until.items()):
            if until < now() or runner.exited.done():
                self._retire(runner)
        if self._spare and (self._spare.exited.done() or self._spare.interpreter != self._spare_for):
            self._spare.discard()
            self._spare = None
        if self._spare is None and not self._busy:
            with contextlib.suppress(OSError):
                self._spare = Runner(self._guard, self._spare_for, self._env, self._scope.log)

    def _take_idle(self, launch: Launch) -> Runner | None:
        for runner, earlier in reversed(self._idle.items()):
            same = earlier.key == launch.key and earlier.interpreter.account == launch.interpreter.account
            if same and not runner.exited.done():
                del self._idle[runner], self._kept_until[runner]
                return runner
        return None

    def _take_fresh(self, launch: Launch) -> Runner:
        if self._idle:
            asyncio.get_running_loop().call_later(_MAINTENANCE_DELAY, self._trim)
        self._spare_for = Interpreter(account=launch.interpreter.account)
        if self._spare and not self._spare.exited.done() and launch.interpreter == self._spare.interpreter:
            runner, self._spare = self._spare, None
            return runner
        return Runner(self._guard, launch.interpreter, self._env, self._scope.log)

    def _trim(self) -> None:
        while self._idle and len(self._idle) + len(self._busy) > self._slots:
            self._retire(next(iter(self._idle)))

    def _make_room(self, launch: Launch, present: Sequence[Device], *, new_job: bool) -> None:
        """Retires the idle runners that hold memory or devices which the launch needs."""
        # A new job finds its devices cleared once. After that, jobs that share one leave each other warm.
        capacity = Capacity(0, self._memory)
        for each in self._busy.values():
            capacity.add(_idle_claim(each))
        for runner, idle in reversed(list(self._idle.items())):
            if not idle.loaded:
                continue
            in_the_way = new_job and idle.key != launch.key and _uses_any(idle, launch.devices)
            if in_the_way or not capacity.admits(_idle_claim(idle), present):
                self._retire(runner)
            else:
                capacity.add(_idle_claim(idle))

    def _retire(self, runner: Runner, max_grace: float = math.inf) -> None:
        del self._kept_until[runner]
        launch = self._idle.pop(runner)
        if launch.loaded:
            runner.dismiss(min(launch.grace, max_grace))
            self._exiting.add(runner)
            runner.exited.add_done_callback(lambda _: self._on_exit(runner, launch))
        else:
            runner.discard()
        self._dispose(runner, launch)

    def _on_exit(self, runner: Runner, launch: Launch) -> None:
        self._exiting.remove(runner)
        if runner.exited.result().verdict:
            self.cut_short = True
            self._scope.log.warning("a runner did not exit within its grace, and was killed", job=launch.job)

    def _dispose(self, runner: Runner, launch: Launch) -> None:
        task = self._scope.start(self._clean_up(runner, launch))
        self._dying[task] = launch
        task.add_done_callback(self._dying.pop)

    async def _clean_up(self, runner: Runner, launch: Launch) -> None:
        if stuck := (await asyncio.shield(runner.exited)).stuck:
            pids = ",".join(map(str, stuck))
            self._scope.log.warning("killed processes are stuck in the kernel", job=launch.job, pids=pids)
        if runner.scratch:
            self._scope.start(runner.scratch.close())
        await asyncio.sleep(launch.release_seconds)


def _uses_any(launch: Launch, devices: Collection[str]) -> bool:
    return any(key in devices for key in launch.devices)


def _idle_claim(launch: Launch) -> Claim:
    """What a runner takes even while it does nothing."""
    return launch.claim.model_copy(update={"millicpus": 0, "port": None})
