"""The processes below a process."""

import contextlib
import ctypes
import os
import signal
import sys
from pathlib import Path

import psutil

from meshd.runner.memory import peak_of

_SET_CHILD_SUBREAPER = 36
# Where the kernel lists children, finding them does not cost a pass over every process on the machine.
_LISTS_CHILDREN = Path("/proc/thread-self/children").exists()


def become_subreaper() -> None:
    """Orphans below this process become its children, not init's."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def children(pid: int) -> list[int]:
    found: list[int] = []
    with contextlib.suppress(OSError, psutil.Error):
        if not _LISTS_CHILDREN:
            return [child.pid for child in psutil.Process(pid).children()]
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):
                found += map(int, Path(f"/proc/{pid}/task/{thread}/children").read_text().split())
    return found


def family(pid: int) -> list[int]:
    """The process and all below it, parents first."""
    found = [pid]
    for parent in found:
        found += children(parent)
    return found


def orphans_of(session: int) -> list[int]:
    """For a subreaper: its children that are in a session whose leader has died."""
    return [pid for pid in children(os.getpid()) if os.getsid(pid) == session]


def send(pids: list[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def kill_children(spared: set[int]) -> None:
    """For a subreaper. It goes on until none is left, since each death can hand over more."""
    while doomed := [pid for pid in children(os.getpid()) if pid not in spared]:
        for pid in doomed:
            send(family(pid), signal.SIGKILL)
        for pid in doomed:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)


def kill_strays(spared: set[int], spared_sessions: set[int]) -> set[int]:
    """As `kill_children`, without waiting. Returns those that have yet to die."""
    while True:
        strays = (pid for pid in children(os.getpid()) if pid not in spared)
        doomed = {pid for pid in strays if os.getsid(pid) not in spared_sessions}
        for pid in doomed:
            send(family(pid), signal.SIGKILL)
        if not [pid for pid in doomed if os.waitpid(pid, os.WNOHANG)[0]]:
            return doomed


def cpu_seconds(pids: list[int]) -> float:
    """With the children that they have reaped, so that short-lived processes count."""
    total = 0.0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            times = psutil.Process(pid).cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def peak_memory(pids: list[int]) -> int | None:
    """The most that any one of them has held."""
    return max(filter(None, map(peak_of, pids)), default=None)


def memory_over(pids: list[int], limit: int) -> bool:
    """Pages of mapped files do not count: as under a cgroup's limit, the kernel can drop them."""
    # Forked processes share pages. Counting each page once is slow, so it is done only to confirm.
    return sum(map(_resident, pids)) > limit and memory_of(pids) > limit


def memory_of(pids: list[int]) -> int:
    return sum(map(_share_of_resident, pids))


def _resident(pid: int) -> int:
    if sys.platform == "linux":
        return _sum_of_fields(f"/proc/{pid}/status", (b"RssAnon:", b"RssShmem:"))
    with contextlib.suppress(psutil.Error):
        return int(psutil.Process(pid).memory_info().rss)
    return 0


def _share_of_resident(pid: int) -> int:
    """The whole, where the system does not say: on an old kernel, or of another user's process."""
    return _sum_of_fields(f"/proc/{pid}/smaps_rollup", (b"Pss_Anon:", b"Pss_Shmem:")) or _resident(pid)


def _sum_of_fields(path: str, names: tuple[bytes, ...]) -> int:
    with contextlib.suppress(OSError), open(path, "rb") as lines:
        return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(names))
    return 0
