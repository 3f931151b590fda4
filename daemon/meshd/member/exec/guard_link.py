"""The daemon's end of the guard process."""

import asyncio
import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from meshd.base.clock import now
from meshd.config.daemon import Config
from meshd.guard import tree
from meshd.guard.account import Account
from meshd.guard.cgroups import Cgroup
from meshd.guard.channel import GuardChannel
from meshd_protocol.errors import ErrorCode, MeshdError

# Long enough for the kernel to free the memory of a very large process.
_STUCK_SECONDS = 15


@dataclass(frozen=True)
class RunnerExit:
    """How a runner ended. Its descendants are gone too. With a `verdict`, it was killed for that."""

    code: int = 0
    verdict: Literal["expired", "memory"] | None = None
    error: str | None = None
    peak_memory: int | None = None
    # Processes that were killed and have not died. They are stuck in the kernel, and cannot run again.
    stuck: Sequence[int] = ()
    # A file of its checkpoint that was open for writing at each signal: empty for none, None for no signal.
    writing_at_term: str | None = None
    writing_at_kill: str | None = None


class GuardLink:
    def __init__(self, config: Config, member_id: str, lock: int) -> None:
        settings = {
            "member_id": member_id,
            "hang_seconds": config.timings.lease,
            "stuck_seconds": _STUCK_SECONDS,
            "idle": config.owner.policy != "off",
            "cgroups": config.run.cgroups,
        }
        # If the guard itself is killed, its runners fall to this process, which kills them as it ends.
        tree.become_subreaper()
        self._other_children = set(tree.children(os.getpid()))
        ours, theirs = socket.socketpair()
        self._channel = GuardChannel(ours)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "meshd.guard", str(theirs.fileno()), json.dumps(settings)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), lock),
                start_new_session=True,
            )
        self._usage = psutil.Process(self._process.pid)
        self._ids = itertools.count(1)
        self._exits: dict[int, asyncio.Future[RunnerExit]] = {}
        self._pids: dict[int, int] = {}
        self._cgroup: Cgroup | None = None
        self._cpu_seconds = 0.0
        self._hang_seconds, self._next_heartbeat = config.timings.lease, 0.0

    async def run(self) -> None:
        """Reads the guard's messages. Raises when the guard dies, since no item may run without it."""
        readable = asyncio.Event()
        asyncio.get_running_loop().add_reader(self._channel, readable.set)
        while await readable.wait():
            readable.clear()
            try:
                received = self._channel.receive()
            except EOFError:
                break
            for message in received:
                if "pid" in message:
                    self._pids[message["id"]] = message["pid"]
                elif "id" in message:
                    self._pids.pop(message["id"], None)
                    self._exits.pop(message.pop("id")).set_result(RunnerExit(**message))
                elif message["cgroup"]:
                    self._cgroup = Cgroup(Path(message["cgroup"]))
        raise MeshdError(ErrorCode.INTERNAL, "the guard process died")

    def items_pids(self) -> list[int]:
        """Every runner, and every process of an item."""
        return tree.with_descendants(self._process.pid)[1:]

    def pids(self, runner: int) -> list[int]:
        return tree.with_descendants(self._pids[runner]) if runner in self._pids else []

    def items_cpu(self) -> float:
        """The CPU seconds of the guard, and of every runner and item so far."""
        if self._cgroup:
            seconds = self._cgroup.counter("cpu.stat", "usage_usec") / 1e6
            with contextlib.suppress(psutil.Error):
                seconds += sum(self._usage.cpu_times()[:2])
        else:
            seconds = tree.cpu_seconds(tree.with_descendants(self._process.pid))
        # A process that is reaped while the others are being read is missed until the next time.
        self._cpu_seconds = max(self._cpu_seconds, seconds)
        return self._cpu_seconds

    def spawn(
        self, argv: list[str], env: dict[str, str], account: Account | None, descriptors: Sequence[int]
    ) -> tuple[int, asyncio.Future[RunnerExit]]:
        """Has the guard start a runner, and returns its id and its exit. The descriptors are closed."""
        runner = next(self._ids)
        runner_exit = self._exits[runner] = asyncio.Future[RunnerExit]()
        self.send("spawn", descriptors, id=runner, argv=argv, env=env, account=account and vars(account))
        return runner, runner_exit

    def heartbeat(self, *, items_run: bool) -> None:
        """Tells the guard that the daemon is alive. While items run, it then also nices their sessions."""
        if items_run or now() >= self._next_heartbeat:
            self._next_heartbeat = now() + self._hang_seconds / 4
            self.send("alive")

    def send(self, do: str, descriptors: Sequence[int] = (), **fields: object) -> None:
        if self._channel.fileno() >= 0:
            self._channel.send({"do": do, **fields}, descriptors)
            if self._channel.backlogged:
                asyncio.get_running_loop().add_writer(self._channel, self._flush)

    def _flush(self) -> None:
        self._channel.flush()
        if not self._channel.backlogged:
            asyncio.get_running_loop().remove_writer(self._channel)

    def close(self) -> None:
        """Returns once every process of every item is dead."""
        asyncio.get_running_loop().remove_reader(self._channel)
        asyncio.get_running_loop().remove_writer(self._channel)
        self._channel.close()
        self._process.wait()
        tree.kill_children(self._other_children)
        if self._cgroup:
            self._cgroup.remove()
