"""The folder that holds a member's scratch folders, and what those share: the cache and the disk's space."""

import asyncio
import contextlib
import os
import secrets
import shutil
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from meshd.base.logs import Logger
from meshd.config.daemon import Config
from meshd.files.tree import Tree, explained
from meshd.guard.account import Account, acting_as
from meshd.member.scratch.own_files import OwnFilesCache
from meshd.member.scratch.sent_files import ContentCache
from meshd.member.scratch.transfers import TransferTracker
from meshd_protocol.job import JobDocument

T = TypeVar("T")
# Beside the sent files, for what the item writes.
_MARGIN = 1.1
_POLL_SECONDS = 0.1
# Another account cannot enter the state directory, and /tmp is often held in memory.
_SHARED_FOLDER = Path("/var/tmp")


class FileWorker:
    """Works on an item's files with the item's rights. One thread, so cancelled work ends before the next."""

    def __init__(self, account: Account | None) -> None:
        self._account = account
        self._thread = ThreadPoolExecutor(1, "meshd-files")

    async def run(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(self._acting, work))

    async def iterate(self, pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
        while piece := await self.run(lambda: next(pieces, b"")):
            yield piece

    def finish_with(self, work: Callable[[], None]) -> Future[None]:
        """Runs this as the worker's last work, even if nobody waits for it."""
        done = self._thread.submit(self._acting, work)
        self._thread.shutdown(wait=False)
        return done

    def _acting(self, work: Callable[[], T]) -> T:
        with acting_as(self._account):
            return work()


class DiskReservations:
    """Lets only as many scratch folders be filled as their disk can hold. `waiting` counts the others."""

    def __init__(self, path: str) -> None:
        self.waiting = 0
        self._path = path
        self._holders: set[object] = set()
        self._reserved_bytes = 0

    @contextlib.asynccontextmanager
    async def reserved(self, holder: object, size: int) -> AsyncIterator[None]:
        """Waits for room. With no other holder there is nothing to wait for, so the copy is tried anyway."""
        self._holders.discard(holder)
        self.waiting += 1
        try:
            while self._holders and self._free_bytes() < size * _MARGIN:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            self.waiting -= 1
        self._holders.add(holder)
        self._reserved_bytes += size
        try:
            yield
        finally:
            self._reserved_bytes -= size

    def release(self, holder: object) -> None:
        self._holders.discard(holder)

    def _free_bytes(self) -> int:
        return shutil.disk_usage(self._path).free - self._reserved_bytes


def wants_scratch(job: JobDocument) -> bool:
    return bool(job.in_scratch or job.checkpoint or job.stdin)


class Workspace:
    """The roots of the scratch folders, one for each account. A start removes what a dead daemon left."""

    def __init__(self, config: Config, tracker: TransferTracker, log: Logger, member_id: str) -> None:
        self.config = config
        self.tracker = tracker
        self.log = log
        shared = config.files.scratch or (_SHARED_FOLDER if config.run.user else None)
        self._parent = os.path.realpath(shared or config.state_dir)
        self._prefix = f"meshd-{member_id}" if shared else "scratch"
        self._names: dict[int, str] = {}
        self.cache = ContentCache(config.state_dir / "cache", config.files.cache_bytes)
        self.own_files = OwnFilesCache(self.cache)
        self.disk = DiskReservations(self._parent)
        self._cleanup = FileWorker(None).finish_with(self._remove_all)

    async def ready(self) -> None:
        """Returns once the folders that an earlier daemon left have been removed."""
        await asyncio.shield(asyncio.wrap_future(self._cleanup))

    async def close(self) -> None:
        await asyncio.wrap_future(FileWorker(None).finish_with(self._remove_all))

    def root_for(self, account: Account | None) -> str:
        if account is None or account.uid == os.geteuid():
            return os.path.join(self._parent, self._prefix)
        # Anyone can make a folder in /var/tmp, and must not be able to take another's name beforehand.
        name = self._names.setdefault(account.uid, f"{self._prefix}-{secrets.token_hex(4)}")
        return os.path.join(self._parent, name)

    def _remove_all(self) -> None:
        for path in Path(self._parent).glob(f"{self._prefix}*"):
            try:
                found = path.lstat()
                with acting_as(Account(str(found.st_uid), found.st_uid, found.st_gid, (), "/")):
                    with opened_root(str(path), found.st_uid) as root:
                        root.empty()
                    path.rmdir()
            except OSError as error:
                self.log.warning("old scratch folders cannot be removed", why=explained(error))


@contextlib.contextmanager
def opened_root(path: str, uid: int) -> Iterator[Tree]:
    """Opens the root of an account's scratch folders, and makes it if need be. Call it as that account."""
    parent, name = os.path.split(path)
    os.makedirs(parent, exist_ok=True)
    with Tree.at(parent) as above:
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, 0o700, dir_fd=above.descriptor)
        if above.status(name).st_uid != uid:
            raise PermissionError(f"{path} belongs to another account")
        above.unlock(name)
        with above.below((name,)) as root:
            yield root
