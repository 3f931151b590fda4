"""Acts as an item's account: for good in a new runner, or for a while in one of the daemon's threads."""

import contextlib
import ctypes
import os
import pwd
import sys
from collections.abc import Iterator
from dataclasses import dataclass

_AMBIENT, _CLEAR_ALL = 47, 4
_SET_NO_NEW_PRIVILEGES = 38


@dataclass(frozen=True)
class Account:
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str

    @classmethod
    def named(cls, name: str) -> "Account":
        user = pwd.getpwnam(name)
        return cls(name, user.pw_uid, user.pw_gid, tuple(os.getgrouplist(name, user.pw_gid)), user.pw_dir)

    @property
    def variables(self) -> dict[str, str]:
        return {"HOME": self.home, "USER": self.name, "LOGNAME": self.name}


def switch_user(account: Account) -> None:
    os.setgroups(account.groups)
    os.setgid(account.gid)
    os.setuid(account.uid)
    if sys.platform == "linux":
        # A change between two users who are not root keeps the capabilities that made it possible.
        libc = ctypes.CDLL(None)
        if libc.prctl(_AMBIENT, _CLEAR_ALL, 0, 0, 0) or libc.prctl(_SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0):
            raise OSError("cannot drop the daemon's capabilities")


@contextlib.contextmanager
def acting_as(account: Account | None) -> Iterator[None]:
    """Makes and opens files as that user, on the calling thread alone. Never `await` inside it."""
    if account is None or account.uid == os.geteuid():
        yield
        return
    if sys.platform != "linux":
        raise PermissionError(f"only on Linux can the daemon handle files as {account.name}")
    libc = ctypes.CDLL(None)
    libc.setfsgid(account.gid)
    libc.setfsuid(account.uid)
    try:
        # It reports no failure. Given an invalid id, it returns the one in force.
        if libc.setfsuid(-1) != account.uid:
            raise PermissionError(f"the daemon may not handle files as {account.name}")
        yield
    finally:
        libc.setfsuid(os.geteuid())
        libc.setfsgid(os.getegid())
