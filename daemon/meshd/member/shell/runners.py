"""Runner processes, and the pool that keeps them warm."""

import asyncio
import contextlib
import os
import signal
import socket
import tempfile
from pathlib import Path
from typing import Any

from meshd.logs import Logger
from meshd.member.shell.guard_link import Death, GuardLink
from meshd.member.shell.launch import Interpreter, Launch
from meshd.runner import channel
from meshd_protocol.limits import KIB, MIB

_START = str(Path(channel.__file__).with_name("start.py"))
_WARM_SECONDS = 60.0
_LARGEST_REPORT = 512 * MIB
_LOG_BYTES_A_SECOND = 8 * KIB
# The runner counts towards its items' memory limit, so the limit is raised by about its size.
_RUNNER_BYTES = 16 * MIB


class Runner:
    def __init__(self, guard: GuardLink, interpreter: Interpreter, env: dict[str, str], log: Logger) -> None:
        self.launch: Launch | None = None
        # The end of what it has printed, for the error of an item that crashes it.
        self.last_words = b""
        self.idle_since = 0.0
        self._guard = guard
        self._log = log
        self._logged = (0, 0)
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        self._output, their_output = os.pipe()
        os.set_blocking(self._output, False)
        with theirs, tempfile.TemporaryFile() as board:
            board.truncate(channel.BOARD_BYTES)
            self.board = channel.open_board(board.fileno())
            self.board[channel.OFFSET] = channel.SETTING_UP
            descriptors = [theirs.fileno(), board.fileno(), their_output]
            self._id, self.death = guard.spawn(
                [interpreter.path, _START], env | dict(interpreter.env), descriptors
            )
        os.close(their_output)
        asyncio.get_running_loop().add_reader(self._output, self._read_output)
        self.death.add_done_callback(self._died)

    def assign(self, launch: Launch) -> bool:
        """Returns whether the runner has yet to be told of this job."""
        earlier, self.launch, self.last_words = self.launch, launch, b""
        if launch.memory != (earlier.memory if earlier else 0):
            self._guard.tell(
                "limit", id=self._id, memory=launch.memory + _RUNNER_BYTES if launch.memory else None
            )
        return earlier is None or earlier.token != launch.token

    async def send(self, order: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):
            await asyncio.get_running_loop().sock_sendall(self._socket, channel.frame(order))

    async def receive(self) -> dict[str, Any] | None:
        """None when the runner is dead, or says what no runner would."""
        try:
            size = int.from_bytes(await self._exactly(channel.HEADER_BYTES), "big")
            return dict(channel.unframe(await self._exactly(size))) if size <= _LARGEST_REPORT else None
        except Exception:
            return None

    def signal(self, number: int, *, runner: bool) -> None:
        self._guard.tell("signal", id=self._id, signal=number, runner=runner)

    def expire_at(self, when: float | None) -> None:
        self._guard.tell("expire", id=self._id, at=when)

    def freeze(self, frozen: bool) -> None:
        self._guard.tell("freeze", id=self._id, frozen=frozen)

    def discard(self) -> None:
        self.signal(signal.SIGKILL, runner=True)
        self._socket.close()

    async def kill(self) -> Death:
        self.discard()
        return await asyncio.shield(self.death)

    async def _exactly(self, size: int) -> bytearray:
        data = bytearray(size)
        view = memoryview(data)
        while view:
            if not (count := await asyncio.get_running_loop().sock_recv_into(self._socket, view)):
                raise EOFError
            view = view[count:]
        return data

    def _read_output(self) -> None:
        try:
            data = os.read(self._output, 1 << 16)
        except BlockingIOError:
            return
        if not data:
            asyncio.get_running_loop().remove_reader(self._output)
            return
        self.last_words = (self.last_words + data)[-4 * KIB :]
        second = int(channel.now())
        logged = self._logged[1] if self._logged[0] == second else 0
        self._logged = second, logged + len(data)
        job = self.launch.order["env"]["MESHD_JOB"] if self.launch else None
        for line in data[: max(0, _LOG_BYTES_A_SECOND - logged)].decode(errors="replace").splitlines():
            self._log.info("program output", job=job, line=line)

    def _died(self, _: object) -> None:
        self._read_output()
        asyncio.get_running_loop().remove_reader(self._output)
        os.close(self._output)


class Pool:
    """Idle runners, and one spare that has loaded nothing, so that a new job need not wait for Python."""

    def __init__(self, guard: GuardLink, slots: int, env: dict[str, str], log: Logger) -> None:
        self._env = env
        self._guard = guard
        self._slots = max(1, slots)
        self._log = log
        self._idle: list[Runner] = []
        self._spare: Runner | None = None
        self._in_use = 0

    @property
    def warm(self) -> list[str]:
        return sorted({runner.launch.program for runner in self._idle if runner.launch and runner.launch.key})

    def take(self, launch: Launch) -> Runner:
        self._in_use += 1
        for runner in reversed(self._idle):
            if runner.launch and runner.launch.key == launch.key and not runner.death.done():
                self._idle.remove(runner)
                return runner
        # An idle runner may hold a loaded model, so together they never outnumber the slots.
        while self._idle and len(self._idle) + self._in_use > self._slots:
            self._idle.pop(0).discard()
        if self._spare and not self._spare.death.done() and launch.interpreter == Interpreter():
            runner, self._spare = self._spare, None
            return runner
        return Runner(self._guard, launch.interpreter, self._env, self._log)

    def put_back(self, runner: Runner | None) -> None:
        """None for one that has been killed."""
        self._in_use -= 1
        if runner:
            runner.idle_since = channel.now()
            self._idle.append(runner)
        if not self._in_use:
            # Not at once: the job's last results come first.
            asyncio.get_running_loop().call_later(0.02, self.tend)

    def tend(self) -> None:
        while self._idle and self._idle[0].idle_since < channel.now() - _WARM_SECONDS:
            self._idle.pop(0).discard()
        if self._spare and self._spare.death.done():
            self._spare.discard()
            self._spare = None
        if self._spare is None and not self._in_use:
            with contextlib.suppress(OSError):
                self._spare = Runner(self._guard, Interpreter(), self._env, self._log)
