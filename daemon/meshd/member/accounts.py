"""Which Unix account a person's items run under on this machine.

A private account is a user id that nobody else has, with a home. It needs no entry in /etc/passwd, so the
daemon can hand one out; `meshd install` names the first few, for programs that look themselves up.
"""

import asyncio
import contextlib
import os
import pwd
from dataclasses import replace
from pathlib import Path

from cachetools import TTLCache

from meshd.config.daemon import PRIVATE_UIDS, Config, private_name
from meshd.guard.account import Account, acting_as
from meshd_protocol.errors import invalid

# Below it are the system's accounts.
_FIRST_PERSONAL_UID = 1000
# systemd's ranges for services and containers' hosts, and `nobody`.
_SYSTEM_UIDS = range(60_514, 65_536)
# A change to someone's groups takes this long to reach their items.
_CACHE_SECONDS = 10


class Accounts:
    def __init__(self, config: Config) -> None:
        self._run = config.run
        try:
            # For the jobs of no person: the shared login's, and those of the daemons' own.
            self.shared = Account.named(config.run.user) if config.run.user else None
        except KeyError:
            raise invalid(f"run.user: this machine has no account named {config.run.user!r}") from None
        self.apart = self.shared is not None and self.shared.uid != os.geteuid()
        self._homes = config.run.homes if self.apart else config.state_dir.absolute() / "homes"
        self._known: TTLCache[str, Account] = TTLCache(1024, _CACHE_SECONDS)
        self._looking = asyncio.Lock()

    def runs_items(self, uid: int) -> bool:
        """Whether only items have this user id."""
        return self.apart and self.shared is not None and (uid == self.shared.uid or uid in PRIVATE_UIDS)

    async def of(self, person: str | None) -> Account | None:
        """None is the daemon's own."""
        if person is None:
            return self.shared
        if not (account := self._known.get(person)):
            # In a thread, since a directory service can be slow.
            async with self._looking:
                account = self._known[person] = await asyncio.to_thread(self._find, person)
        return account

    def _find(self, person: str) -> Account:
        if not (self.apart and self.shared):
            (home := self._homes / person).mkdir(0o700, parents=True, exist_ok=True)
            return Account(person, os.geteuid(), os.getegid(), (), str(home))
        with contextlib.suppress(KeyError):
            own = Account.named(person) if self._run.as_submitter else None
            if own and own.uid >= _FIRST_PERSONAL_UID and own.uid not in _SYSTEM_UIDS and own.gid:
                return own
        try:
            uid = self._private_uid(person)
        except OSError as error:
            fix = "run `sudo meshd install` again, or set [run] homes"
            raise invalid(
                f"no home can be made for {person} in {self._homes}: {error.strerror}; {fix}"
            ) from None
        # Those that open GPUs, but not the shared account's own.
        groups = tuple(gid for gid in self.shared.groups if gid != self.shared.gid)
        return Account(private_name(uid), uid, uid, groups, str(self._homes / str(uid)))

    def _private_uid(self, person: str) -> int:
        """A link beside the homes records whose each is. A home is never given to a second person."""
        link = self._homes / "people" / person
        if not self._homes.exists():
            self._homes.mkdir(parents=True)
            self._homes.chmod(0o771)
        link.parent.mkdir(0o700, exist_ok=True)
        if not link.is_symlink():
            link.symlink_to(Path("..", str(self._make_home())))
        uid = int(link.readlink().name)
        with contextlib.suppress(FileExistsError):
            self._make_folder(uid)
        return uid

    def _make_home(self) -> int:
        taken = {int(link.readlink().name) for link in (self._homes / "people").iterdir()}
        for uid in PRIVATE_UIDS:
            with contextlib.suppress(FileExistsError):
                if uid not in taken and _is_free(uid):
                    self._make_folder(uid)
                    return uid
        raise invalid(f"this machine has given out all of its {len(PRIVATE_UIDS)} private accounts")

    def _make_folder(self, uid: int) -> None:
        # With the daemon's group, which may write here. The daemon cannot give a folder away.
        assert self.shared is not None
        with acting_as(replace(self.shared, uid=uid, gid=os.getegid())):
            (self._homes / str(uid)).mkdir(0o700)


def _is_free(uid: int) -> bool:
    try:
        return pwd.getpwuid(uid).pw_name == private_name(uid)
    except KeyError:
        return True
