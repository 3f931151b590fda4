"""The daemon's end of the guard process."""

import asyncio
import contextlib
import itertools
import json
import os
import pwd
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
from meshd.guard.cgroups import Cgroup
from meshd.guard.channel import GuardChannel
from meshd_protocol.errors import ErrorCode, MeshdError, invalid

# Long enough for the kernel to free the memory of a very large process.
_STUCK_SECONDS = 15


@dataclass(frozen=True)
class Death:
    """A runner and every process below it are gone. With a `verdict`, it was killed for that."""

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
        if config.run.user:
            try:
                pwd.getpwnam(config.run.user)
            except KeyError:
                raise invalid(f"run.user: this machine has no account named {config.run.user!r}") from None
        settings = {
            "member_id": member_id,
            "hang_seconds": config.timings.lease,
            "stuck_seconds": _STUCK_SECONDS,
            "idle": config.owner.policy != "off",
            "user": config.run.user,
            "cgroups": config.run.cgroups,
        }
        # If the guard itself is killed, its runners fall to this process, which kills them as it ends.
        tree.become_subreaper()
        self._other_children = set(tree.children(os.getpid()))
        ours, theirs = socket.socketpair()
        self._connection = GuardChannel(ours)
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
        self._deaths: dict[int, asyncio.Future[Death]] = {}
        self._pids: dict[int, int] = {}
        self._cgroup: Cgroup | None = None
        self._cpu_seconds = 0.0
        self._hang_seconds, self._reassure_at = config.timings.lease, 0.0

    async def run(self) -> None:
        """Never returns: a daemon must not run items without its guard."""
        readable = asyncio.Event()
        asyncio.get_running_loop().add_reader(self._connection, readable.set)
        while await readable.wait():
            readable.clear()
            try:
                received = self._connection.receive()
            except EOFError:
                break
            for news in received:
                if "pid" in news:
                    self._pids[news["id"]] = news["pid"]
                elif "id" in news:
                    self._pids.pop(news["id"], None)
                    self._deaths.pop(news.pop("id")).set_result(Death(**news))
                elif news["cgroup"]:
                    self._cgroup = Cgroup(Path(news["cgroup"]))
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
        self, argv: list[str], env: dict[str, str], descriptors: Sequence[int]
    ) -> tuple[int, asyncio.Future[Death]]:
        """It takes the descriptors over, and closes them."""
        runner = next(self._ids)
        death = self._deaths[runner] = asyncio.Future[Death]()
        self.tell("spawn", descriptors, id=runner, argv=argv, env=env)
        return runner, death

    def reassure(self, *, items_run: bool) -> None:
        """Call it at every heartbeat. While items run, the guard then also looks at their sessions."""
        if items_run or now() >= self._reassure_at:
            self._reassure_at = now() + self._hang_seconds / 4
            self.tell("alive")

    def tell(self, do: str, descriptors: Sequence[int] = (), **fields: object) -> None:
        if self._connection.fileno() >= 0:
            self._connection.send({"do": do, **fields}, descriptors)
            if self._connection.backlogged:
                asyncio.get_running_loop().add_writer(self._connection, self._flush)

    def _flush(self) -> None:
        self._connection.flush()
        if not self._connection.backlogged:
            asyncio.get_running_loop().remove_writer(self._connection)

    def close(self) -> None:
        """Returns once every process of every item is dead."""
        asyncio.get_running_loop().remove_reader(self._connection)
        asyncio.get_running_loop().remove_writer(self._connection)
        self._connection.close()
        self._process.wait()
        tree.kill_children(self._other_children)
        if self._cgroup:
            self._cgroup.remove()
