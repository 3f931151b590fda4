"""Lists, signals and measures a process and its descendants."""

import contextlib
import ctypes
import fcntl
import os
import signal
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

from meshd.base.system_files import file_system_of
from meshd.runner.meters import peak_of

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


def with_descendants(pid: int) -> list[int]:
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
    """Kills and reaps a subreaper's children until none is left, since each death can hand over more."""
    while targets := [pid for pid in children(os.getpid()) if pid not in spared]:
        for pid in targets:
            send(with_descendants(pid), signal.SIGKILL)
        for pid in targets:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)


def kill_orphans(spared: set[int], spared_sessions: set[int]) -> set[int]:
    """As `kill_children`, without waiting. Returns those that have yet to die."""
    while True:
        orphans = (pid for pid in children(os.getpid()) if pid not in spared)
        targets = {pid for pid in orphans if os.getsid(pid) not in spared_sessions}
        for pid in targets:
            send(with_descendants(pid), signal.SIGKILL)
        if not [pid for pid in targets if os.waitpid(pid, os.WNOHANG)[0]]:
            return targets


def cpu_seconds(pids: list[int]) -> float:
    """Their CPU time, with that of the children they have reaped, so that short-lived processes count."""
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
    """Whether they exceed the limit. As in a cgroup, mapped files do not count: the kernel can drop them."""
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
    """Its proportional set size, or its whole resident set on an old kernel or for another user."""
    return _sum_of_fields(f"/proc/{pid}/smaps_rollup", (b"Pss_Anon:", b"Pss_Shmem:")) or _resident(pid)


def _sum_of_fields(path: str, names: tuple[bytes, ...]) -> int:
    with contextlib.suppress(OSError), open(path, "rb") as lines:
        return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(names))
    return 0


def file_open_for_writing(pids: Iterable[int], folder: str) -> str | None:
    """The name of a file in the folder that one of these has open or mapped for writing. Linux only."""
    inside = os.path.join(folder, "")
    for pid in pids:
        with contextlib.suppress(OSError):
            if path := next(_written_by(pid, inside), None):
                return path.removeprefix(inside)
    paths = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return next((path.removeprefix(inside) for path in paths if _is_being_emptied(path)), None)


def _is_being_emptied(path: str) -> bool:
    """Whether an empty file has a writer, which the kernel tells by refusing a read lease.

    An `open` that truncates shows no descriptor until it returns, and on a busy disk that takes long.
    """
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        if sys.platform == "linux" and not os.lstat(path).st_size:
            stack.callback(os.close, file := os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW))
            # A writer that comes now raises this signal, which unlike SIGIO does not kill.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            try:
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            except BlockingIOError:
                # Network file systems refuse every lease.
                return not file_system_of(Path(path)).startswith(("nfs", "cifs", "smb"))
    return False


def _written_by(pid: int, inside: str) -> Iterator[str]:
    for name in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            # The link's own mode says how the file was opened.
            link = f"/proc/{pid}/fd/{name}"
            path = os.readlink(link)
            if path.startswith(inside) and os.lstat(link).st_mode & 0o200 and os.stat(link).st_nlink:
                yield path
    with open(f"/proc/{pid}/maps", errors="surrogateescape") as maps:
        for line in maps:
            if inside in line and line.split()[1] in ("rw-s", "rwxs") and not line.endswith("(deleted)\n"):
                yield line[line.index(inside) :].rstrip("\n")
