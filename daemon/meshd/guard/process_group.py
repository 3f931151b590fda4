"""One runner and its descendants, controlled through a cgroup where there is one, and else by signals."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from meshd.base.system_files import head
from meshd.guard import tree
from meshd.guard.account import Account, acting_as, switch_user
from meshd.guard.cgroups import Cgroup
from meshd.guard.tree import file_open_for_writing

_FREEZE_SECONDS = 0.003


class ProcessGroup:
    def __init__(
        self,
        order: dict[str, Any],
        descriptors: Sequence[int],
        cgroup: Cgroup | None,
        *,
        idle: bool,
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
        self.dying_since = math.inf
        # A checkpoint folder. For each signal, `writing` names a file there that was being written, if any.
        self.watched_folder: str | None = None
        self.writing: dict[int, str] = {}
        self._cgroup = cgroup
        account = self._account = Account(**order["account"]) if order["account"] else None
        channel, shared, stdout, stderr = descriptors

        def confine() -> None:
            if cgroup and not cgroup.set("cgroup.procs", 0):
                raise OSError("cannot enter its cgroup")
            tree.become_subreaper()
            if idle:
                _lower_priority()
            if account and account.uid != os.getuid():
                switch_user(account)

        self.process = subprocess.Popen(
            [*order["argv"], str(channel), str(shared)],
            env=order["env"],
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            pass_fds=(channel, shared),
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
            return tree.with_descendants(self.process.pid)
        return [pid for orphan in tree.orphans_of(self.process.pid) for pid in tree.with_descendants(orphan)]

    def has_leftovers(self) -> bool:
        """Whether a runner that has exited on request has left processes that still run."""
        if not self.exiting or self.dying_since < math.inf:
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
        time.sleep(_FREEZE_SECONDS)
        with contextlib.suppress(PermissionError), acting_as(self._account):
            self.writing[number] = file_open_for_writing(self.pids, self.watched_folder) or ""
        self._send(number, runner=runner)
        self.freeze(False)

    def _send(self, number: int, *, runner: bool) -> None:
        """Signals the processes. The runner comes first, so that it knows why its item ends."""
        pids = self.pids
        if runner and number == signal.SIGKILL:
            self.dying_since = min(self.dying_since, time.monotonic())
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

    def kill_remains(self) -> None:
        """Kills what a dead runner has certainly left. The guard inherits whatever escapes that."""
        self.dying_since = min(self.dying_since, time.monotonic())
        if self.process.returncode is None:
            # It is stuck in the kernel, and the guard will reap it as an orphan.
            self.process.returncode = -signal.SIGKILL
        with contextlib.suppress(OSError):
            os.killpg(self.process.pid, signal.SIGKILL)
        if self._cgroup:
            self._cgroup.set("cgroup.kill", 1)
            if all(self._cgroup.counter("memory.events", name) for name in ("oom", "oom_kill")):
                self.verdict = self.verdict or "memory"

    def remove(self) -> None:
        if self._cgroup:
            self._cgroup.remove()


def _lower_priority() -> None:
    """Makes a new runner the last in line for the CPU and the disk, and the first for the OOM killer.

    It runs between fork and exec. Children inherit all of it, so an item pays nothing.
    """
    os.nice(19)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        with contextlib.suppress(OSError, psutil.Error):
            psutil.Process().ionice(psutil.IOPRIO_CLASS_IDLE)
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        lower_session_priority(os.getpid())


def lower_session_priority(pid: int) -> None:
    """Nices a session. Linux shares the CPU between sessions first, so an idle one would still get half."""
    # An unprivileged write is refused within 100 ms of any other. The guard's next round makes up for it.
    with contextlib.suppress(OSError):
        path = f"/proc/{pid}/autogroup"
        if not head(path).endswith(b" 19\n"):
            Path(path).write_text("19")
