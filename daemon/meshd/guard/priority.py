"""Makes a new runner the last in line for the CPU and the disk, and the first for the OOM killer."""

import contextlib
import ctypes
import os
import pwd
import sys
from pathlib import Path

import psutil

from meshd.base.kernel_files import head

_AMBIENT, _CLEAR_ALL = 47, 4
_SET_NO_NEW_PRIVILEGES = 38


def step_back() -> None:
    """Between fork and exec. Children inherit all of it, so an item pays nothing."""
    os.nice(19)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        with contextlib.suppress(OSError, psutil.Error):
            psutil.Process().ionice(psutil.IOPRIO_CLASS_IDLE)
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        lower_session(os.getpid())


def lower_session(pid: int) -> None:
    """Linux shares the CPU evenly between sessions first, so an idle process in its own still gets half."""
    # An unprivileged write is refused within 100 ms of any other. The guard's next round makes up for it.
    with contextlib.suppress(OSError):
        path = f"/proc/{pid}/autogroup"
        if not head(path).endswith(b" 19\n"):
            Path(path).write_text("19")


def become(user: pwd.struct_passwd) -> None:
    os.initgroups(user.pw_name, user.pw_gid)
    os.setgid(user.pw_gid)
    os.setuid(user.pw_uid)
    if sys.platform == "linux":
        # A change between two users who are not root keeps the capabilities that made it possible.
        libc = ctypes.CDLL(None)
        if libc.prctl(_AMBIENT, _CLEAR_ALL, 0, 0, 0) or libc.prctl(_SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0):
            raise OSError("cannot drop the daemon's capabilities")
