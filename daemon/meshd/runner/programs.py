"""The base classes of commands, functions and residents, and their helpers for child processes."""

from __future__ import annotations

import errno
import os
import signal
from contextlib import suppress

from .meters import own_cpu, own_peak

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .batch import Batch
    from .contents import Contents
    from .new_files import NewFiles

# Python ignores these, and a child would inherit that.
_DEFAULT_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ)
_MAX_CHILDREN = 256


class CannotStartError(Exception):
    """The program cannot start on this machine. No item is at fault."""

    def __init__(self, why: str, kind: str = "start") -> None:
        super().__init__(why)
        self.why = why
        self.kind = kind


class Program:
    # The runner sets it before `prepare`.
    contents: Contents

    def __init__(self, cursor: memoryview) -> None:
        self.cursor = cursor
        # Set where its items share a scratch folder, and their new files are kept.
        self.new_files: NewFiles | None = None
        self.pid = os.getpid()

    def prepare(self, launch: dict[str, Any]) -> None:
        """Called for each new job that the runner serves."""
        raise NotImplementedError

    def run(self, batch: Batch) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Called once the runner is no longer needed, before it exits."""

    def take_new_files(self, offset: int) -> dict[str, Any]:
        """Returns what to add to the details of the item at that offset."""
        try:
            return {"outbox": offset} if self.new_files and self.new_files.take(offset, self.pid) else {}
        except OSError as error:
            return {"error": f"its files cannot be collected: {error}"}

    def peak_memory(self) -> int | None:
        """The peak memory of the process that serves all of its items."""
        return own_peak()

    def cpu_seconds(self) -> float:
        """All that it has used so far."""
        return own_cpu()

    def reap_orphans(self) -> None:
        """Reaps dead children once they pile up. A few may be ones that the program has yet to wait for."""
        if len(pids := children(os.getpid())) > _MAX_CHILDREN:
            for pid in set(pids) - {self.pid}:
                with suppress(ChildProcessError):
                    os.waitpid(pid, os.WNOHANG)


class ChildProgram(Program):
    """A program in another process. The daemon's TERM is meant for that: the runner stays, to report."""

    def __init__(self, cursor: memoryview) -> None:
        super().__init__(cursor)
        self.stopping = False
        signal.signal(signal.SIGTERM, self._stop)

    def _stop(self, *_: object) -> None:
        self.stopping = True


def executable(name: str, env: dict[str, str]) -> str:
    if "/" in name:
        return name
    for folder in os.get_exec_path(env):
        path = os.path.join(folder, name)
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return path
    raise FileNotFoundError(errno.ENOENT, "command not found")


def spawn(path: str, argv: list[str], env: dict[bytes, bytes], descriptors: dict[int, int]) -> int:
    """Starts a child in a process group of its own, so that a script's `kill 0` spares the runner."""
    actions = [(os.POSIX_SPAWN_DUP2, ours, theirs) for theirs, ours in descriptors.items()]
    try:
        return os.posix_spawn(path, argv, env, file_actions=actions, setpgroup=0, setsigdef=_DEFAULT_SIGNALS)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # A script with no #! line runs under sh, as it does from xargs or a shell.
    return spawn("/bin/sh", ["/bin/sh", path, *argv[1:]], env, descriptors)


def kill_own_tree() -> None:
    """Kills the runner and its descendants, for when the guard and the daemon were killed together."""
    family = [os.getpid()]
    for pid in family:
        family += children(pid)
    for pid in reversed(family):
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)


def children(pid: int) -> list[int]:
    with suppress(OSError), open(f"/proc/{pid}/task/{pid}/children", "rb", buffering=0) as file:
        return [int(child) for child in file.read().split()]
    return []


def encoded(env: dict[str, str]) -> dict[bytes, bytes]:
    return {os.fsencode(name): os.fsencode(value) for name, value in env.items()}


def exit_code(status: int) -> int:
    """Negative for a signal."""
    return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exit code {code}"
    return f"killed by signal {-code} ({signal.strsignal(-code)})"
