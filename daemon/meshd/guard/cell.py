"""One runner and everything below it: in a cgroup where there is one, by signals where there is not."""

import contextlib
import math
import os
import pwd
import signal
import subprocess
import time
from collections.abc import Sequence
from typing import Any

from meshd.guard import priority, tree
from meshd.guard.account import acting_as
from meshd.guard.cgroups import Cgroup
from meshd.guard.writers import being_written

_FREEZING_SECONDS = 0.003


class Cell:
    def __init__(
        self,
        order: dict[str, Any],
        descriptors: Sequence[int],
        cgroup: Cgroup | None,
        *,
        idle: bool,
        user: str | None,
    ) -> None:
        self.expires = math.inf
        # Set once the runner is asked to exit. Until then, the processes that it leaves may finish.
        self.exit_by = math.inf
        # Why the guard killed it: "expired" or "memory".
        self.verdict: str | None = None
        # A memory limit that no cgroup enforces, so the guard has to watch it.
        self.watched_memory: int | None = None
        # Read before each signal, since a process that is killed cannot say.
        self.peak_memory: int | None = None
        # When it was killed or found dead, by the clock that leaves sleep out.
        self.doomed_at = math.inf
        # A checkpoint folder. For each signal, `writing` names a file there that was being written, if any.
        self.watched_folder: str | None = None
        self.writing: dict[int, str] = {}
        self._user = user
        self._cgroup = cgroup
        account = pwd.getpwnam(user) if user else None
        channel, board, stdout, stderr = descriptors

        def confine() -> None:
            if cgroup and not cgroup.set("cgroup.procs", 0):
                raise OSError("cannot enter its cgroup")
            tree.become_subreaper()
            if idle:
                priority.step_back()
            if account and account.pw_uid != os.getuid():
                priority.become(account)

        self.process = subprocess.Popen(
            [*order["argv"], str(channel), str(board)],
            env=order["env"],
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            pass_fds=(channel, board),
            start_new_session=True,
            preexec_fn=confine,
        )

    @property
    def exiting(self) -> bool:
        return self.exit_by < math.inf

    @property
    def deadline(self) -> float:
        return min(self.expires, self.exit_by)

    @property
    def pids(self) -> list[int]:
        if self.process.returncode is None:
            return tree.family(self.process.pid)
        return [pid for orphan in tree.orphans_of(self.process.pid) for pid in tree.family(orphan)]

    def leftovers(self) -> bool:
        """Whether a runner that has exited on request has left processes that still run."""
        if not self.exiting or self.doomed_at < math.inf:
            return False
        # Listed again after each death, which can hand over more.
        while orphans := tree.orphans_of(self.process.pid):
            if not [pid for pid in orphans if os.waitpid(pid, os.WNOHANG)[0]]:
                return True
        return False

    def signal(self, number: int, *, runner: bool) -> None:
        if self.watched_folder is None or self.writing.get(number):
            self._send(number, runner=runner)
            return
        # Held still, so that no file is opened between the look and the signal.
        self.freeze(True)
        time.sleep(_FREEZING_SECONDS)
        with contextlib.suppress(PermissionError), acting_as(self._user):
            self.writing[number] = being_written(self.pids, self.watched_folder) or ""
        self._send(number, runner=runner)
        self.freeze(False)

    def _send(self, number: int, *, runner: bool) -> None:
        """The runner first, so that it knows why its item ends."""
        pids = self.pids
        if runner and number == signal.SIGKILL:
            self.doomed_at = min(self.doomed_at, time.monotonic())
        self.peak_memory = max(self.peak_memory or 0, tree.peak_memory(pids) or 0) or None
        if not (runner and number == signal.SIGKILL and self._cgroup and self._cgroup.set("cgroup.kill", 1)):
            tree.send(pids[0 if runner else 1 :], number)

    def kill(self, verdict: str) -> None:
        self.verdict = verdict
        self.signal(signal.SIGKILL, runner=True)

    def freeze(self, frozen: bool) -> None:
        if self._cgroup and self._cgroup.set("cgroup.freeze", int(frozen)):
            return
        reached: set[int] = set()
        # Again until there is nobody new: a process can fork between being listed and being stopped.
        while fresh := [pid for pid in self.pids if pid not in reached]:
            tree.send(fresh, signal.SIGSTOP if frozen else signal.SIGCONT)
            reached.update(fresh)
            if not frozen:
                break

    def limit_memory(self, limit: int | None) -> None:
        self.watched_memory = limit
        if self._cgroup and self._cgroup.set("memory.max", limit or "max"):
            self._cgroup.set("memory.swap.max", 0 if limit else "max")
            self._cgroup.set("memory.oom.group", 1)
            self.watched_memory = None

    def clear(self) -> None:
        """The runner is dead. Kills what is certainly its own; the guard inherits whatever escapes that."""
        self.doomed_at = min(self.doomed_at, time.monotonic())
        if self.process.returncode is None:
            # It is stuck in the kernel, and the guard will reap it as a stray.
            self.process.returncode = -signal.SIGKILL
        with contextlib.suppress(OSError):
            os.killpg(self.process.pid, signal.SIGKILL)
        if self._cgroup:
            self._cgroup.set("cgroup.kill", 1)
            if self._cgroup.counter("memory.events", "oom") and self._cgroup.counter(
                "memory.events", "oom_kill"
            ):
                self.verdict = self.verdict or "memory"

    def remove(self) -> None:
        if self._cgroup:
            self._cgroup.remove()
