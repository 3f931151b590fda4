"""The daemon's end of a runner process."""

import asyncio
import contextlib
import os
import signal
import socket
import tempfile
from pathlib import Path
from typing import Any, BinaryIO

from meshd.base.logs import Logger
from meshd.guard import tree
from meshd.member.exec.guard_link import Death, GuardLink
from meshd.member.exec.launch import Interpreter, Launch
from meshd.member.exec.printed import Printed
from meshd.member.scratch.scratch import Scratch
from meshd.runner import channel
from meshd_protocol.limits import KIB, MIB

_START = str(Path(channel.__file__).with_name("start.py"))
_LARGEST_REPORT = 512 * MIB
_READ_BYTES = 120 * KIB
# With this much that nobody has asked for yet, the runner is left to wait.
_MAX_BACKLOG = 2 * MIB
# However short a job's grace is, Python has this long to exit.
_MIN_EXIT_SECONDS = 2.0
# The runner counts towards its items' memory limit, so the limit is raised by about its size.
_RUNNER_BYTES = 16 * MIB


class Runner:
    def __init__(self, guard: GuardLink, interpreter: Interpreter, env: dict[str, str], log: Logger) -> None:
        self.scratch: Scratch | None = None
        self._told: Launch | None = None
        self._guard = guard
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        with theirs, _memory_file() as shared:
            shared.truncate(channel.SHARED_BYTES)
            self.board, self.rings = channel.open_shared(shared.fileno())
            self.board[channel.OFFSET] = channel.SETTING_UP
            self.printed = Printed(self.board, log)
            descriptors = [os.dup(shared.fileno()), *self.printed.their_ends]
            self._id, self.death = guard.spawn(
                [interpreter.path, _START], env | dict(interpreter.env), [theirs.detach(), *descriptors]
            )
        self._unread, self._arrived, self._reading = bytearray(), asyncio.Event(), True
        self._wanted, self._paused = 0, False
        asyncio.get_running_loop().add_reader(self._socket, self._read)
        self.death.add_done_callback(lambda _: self.printed.close())

    @property
    def set_up(self) -> bool:
        """Whether it has been given a program."""
        return self._told is not None

    async def send(self, launch: Launch, order: dict[str, Any]) -> None:
        """The launch goes with the order only when the runner has yet to be told of it."""
        told, self._told = self._told, launch
        if launch.memory_limit != (told.memory_limit if told else 0):
            limit = launch.memory_limit + _RUNNER_BYTES if launch.memory_limit else None
            self._guard.tell("limit", id=self._id, memory=limit)
        known = told and told.token == launch.token and told.order["env"] == launch.order["env"]
        self.printed.begin(launch.job)
        data = channel.frame(order | {"launch": None if known else launch.order})
        with contextlib.suppress(OSError):
            await asyncio.get_running_loop().sock_sendall(self._socket, data)

    async def receive(self) -> dict[str, Any] | None:
        """None when the runner is dead, or says what no runner would."""
        unread, start = self._unread, channel.HEADER_BYTES
        while len(unread) < (end := start + int.from_bytes(unread[:start], "big")):
            if not self._reading or end > _LARGEST_REPORT:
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

    def pids(self) -> list[int]:
        return self._guard.pids(self._id)

    def peak_memory(self) -> int | None:
        return tree.peak_memory(self.pids())

    def memory(self) -> int:
        return tree.memory_of(self.pids())

    def watch(self, folder: str) -> None:
        """Has the guard note, at each signal, whether a file there is being written."""
        self._guard.tell("watch", id=self._id, folder=folder)

    def signal(self, number: int, *, runner: bool) -> None:
        self._guard.tell("signal", id=self._id, signal=number, runner=runner)

    def expire_at(self, when: float | None) -> None:
        self._guard.tell("expire", id=self._id, at=when)

    def freeze(self, frozen: bool) -> None:
        self._guard.tell("freeze", id=self._id, frozen=frozen)

    def discard(self) -> None:
        self.signal(signal.SIGKILL, runner=True)
        self._stop_reading()
        self._socket.close()

    def dismiss(self, grace: float) -> None:
        """Lets it exit as a program does. After `grace` it is killed, and so is what it left running."""
        self._guard.tell("exiting", id=self._id, by=channel.now() + max(grace, _MIN_EXIT_SECONDS))
        self._stop_reading()
        self._socket.close()

    async def kill(self) -> Death:
        self.discard()
        return await asyncio.shield(self.death)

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


def _memory_file() -> BinaryIO:
    """Off the disk where that is possible: on a full one, writing to a mapped file kills the writer."""
    # conda's builds of Python lack it even on Linux.
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("meshd"), "r+b")
    return tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)
