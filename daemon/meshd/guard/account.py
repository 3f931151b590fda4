"""Acts as the items' user: for good in a new runner, or for a while in one of the daemon's threads."""

import contextlib
import ctypes
import os
import pwd
import sys
from collections.abc import Iterator

_AMBIENT, _CLEAR_ALL = 47, 4
_SET_NO_NEW_PRIVILEGES = 38


def switch_user(user: pwd.struct_passwd) -> None:
    os.initgroups(user.pw_name, user.pw_gid)
    os.setgid(user.pw_gid)
    os.setuid(user.pw_uid)
    if sys.platform == "linux":
        # A change between two users who are not root keeps the capabilities that made it possible.
        libc = ctypes.CDLL(None)
        if libc.prctl(_AMBIENT, _CLEAR_ALL, 0, 0, 0) or libc.prctl(_SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0):
            raise OSError("cannot drop the daemon's capabilities")


@contextlib.contextmanager
def acting_as(user: str | None) -> Iterator[None]:
    """Makes and opens files as that user, on the calling thread alone. Never `await` inside it."""
    account = pwd.getpwnam(user) if user else None
    if account is None or account.pw_uid == os.geteuid():
        yield
        return
    if sys.platform != "linux":
        raise PermissionError(f"only on Linux can the daemon handle files as {user}")
    libc = ctypes.CDLL(None)
    libc.setfsgid(account.pw_gid)
    libc.setfsuid(account.pw_uid)
    try:
        # It reports no failure. Given an invalid id, it returns the one in force.
        if libc.setfsuid(-1) != account.pw_uid:
            raise PermissionError(f"the daemon may not handle files as {user}")
        yield
    finally:
        libc.setfsuid(os.geteuid())
        libc.setfsgid(os.getegid())
