"""Where a member's scratch folders live. What a dead daemon left there is removed at the next start."""

import asyncio
import contextlib
import os
import pwd
import secrets
from collections.abc import Iterator
from pathlib import Path

from meshd.base.logs import Logger
from meshd.config.daemon import Config
from meshd.files.tree import Tree, explained
from meshd.member.core.events import Run
from meshd.member.scratch.cache import Cache
from meshd.member.scratch.disk_room import DiskRoom
from meshd.member.scratch.scratch import Scratch, Site
from meshd.member.scratch.transfers import TransferBoard
from meshd.member.scratch.worker import Worker
from meshd_protocol.job import JobDocument

# Another account cannot enter the state directory, and /tmp is often held in memory.
_SHARED_FOLDER = Path("/var/tmp")


def wants_scratch(job: JobDocument) -> bool:
    return bool(job.send or job.collect or job.checkpoint or job.stdin)


class Workspace:
    def __init__(self, config: Config, board: TransferBoard, log: Logger, member_id: str) -> None:
        self._user = config.run.user
        shared = config.files.scratch or (_SHARED_FOLDER if self._user else None)
        self._root = (
            os.path.realpath(shared or config.state_dir),
            f"meshd-{member_id}" if shared else "scratch",
        )
        cache = Cache(config.state_dir / "cache", config.files.cache_bytes)
        self._site = Site(
            self._opened, os.path.join(*self._root), config, board, cache, DiskRoom(self._root[0]), log
        )
        self._swept = Worker(self._user).last(self._sweep)

    @property
    def crowded(self) -> bool:
        """Whether a lease is waiting for room on the scratch disk."""
        return bool(self._site.room.waiting)

    async def open(self, run: Run) -> Scratch:
        """Makes a runner's folders, with the job's files in them. It waits out a bus outage."""
        await asyncio.shield(asyncio.wrap_future(self._swept))
        scratch = Scratch(self._site, f"{run.grant.lease.job}-{secrets.token_hex(4)}", run)
        try:
            await scratch.fill()
        except BaseException:
            await scratch.close()
            raise
        return scratch

    async def close(self) -> None:
        # A daemon that may not act as the items' user has made no folder.
        with contextlib.suppress(PermissionError):
            await asyncio.wrap_future(Worker(self._user).last(self._sweep))

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Tree]:
        parent, name = self._root
        os.makedirs(parent, exist_ok=True)
        with Tree.at(parent) as above:
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, 0o700, dir_fd=above.descriptor)
            # Anyone can make a folder of this name in /var/tmp.
            if above.status(name).st_uid != (pwd.getpwnam(self._user).pw_uid if self._user else os.geteuid()):
                raise PermissionError(f"{parent}/{name} belongs to another account")
            above.unlock(name)
            with above.below((name,)) as root:
                yield root

    def _sweep(self) -> None:
        parent, name = self._root
        try:
            if os.path.lexists(self._site.path):
                with self._opened() as root:
                    root.empty()
                os.rmdir(os.path.join(parent, name))
        except OSError as error:
            self._site.log.warning("old scratch folders cannot be removed", why=explained(error))
