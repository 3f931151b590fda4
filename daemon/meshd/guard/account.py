"""Lets one of the daemon's threads work on files as the items' user."""

import contextlib
import ctypes
import os
import pwd
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def acting_as(user: str | None) -> Iterator[None]:
    """Files are made as that user's, and only those that it may open can be opened.

    It holds for the calling thread alone, so never `await` inside it.
    """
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
