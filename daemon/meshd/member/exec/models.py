"""Gives a lease its model from the hub.

A public model is fetched once, as the daemon's user, so that nobody can change what another runs. One that
needs a token is fetched under its person's account, into their home.
"""

import asyncio
import contextlib
import fcntl
import posixpath
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from meshd.config.daemon import Config
from meshd.guard.account import Account, acting_as
from meshd.member.core.events import Run
from meshd.member.exec.guard_link import GuardLink
from meshd.member.exec.helpers import run_helper
from meshd.member.scratch.transfers import TransferTracker
from meshd.serving.cache import ModelCache
from meshd.serving.sizing.service import child_variables
from meshd_protocol.placement import ModelSpec

_LOCK_PAUSE = 0.2
_MAX_LISTED = 200


@dataclass(eq=False)
class HubModels:
    _config: Config
    # Whether items run under other accounts than the daemon's, which cannot enter its state directory.
    _apart: bool
    _guard: GuardLink
    _tracker: TransferTracker
    _on_change: Callable[[list[str]], None]

    def __post_init__(self) -> None:
        config = self._config
        usual = (config.run.homes if self._apart else config.state_dir.absolute()) / "models"
        self._shared = ModelCache(config.models.folder or usual)
        self._private: deque[str] = deque(maxlen=_MAX_LISTED)

    async def announce(self) -> None:
        self._on_change([*(await asyncio.to_thread(self._shared.models))[:_MAX_LISTED], *self._private])

    async def with_local_model(self, run: Run, account: Account | None, held: contextlib.ExitStack) -> Run:
        """The same run, with the path of its model's copy. That stays for as long as `held` is open."""
        model, part, token = run.grant.model, run.grant.lease.part, run.job.hub_token
        if not (model and model.hub) or (part and part.rank and model.engine == "llama.cpp"):
            return run
        cache, account = self._shared, account if token else None
        if token:
            cache = ModelCache(
                Path(account.home if account else self._config.state_dir.absolute(), ".cache/meshd/models")
            )
        lock = held.enter_context(
            await asyncio.to_thread(_open_lock, cache, model, account, private=bool(token))
        )
        while not _try_to_share(lock):  # noqa: ASYNC110
            await asyncio.sleep(_LOCK_PAUSE)
        if not await asyncio.to_thread(_use, cache, model, account):
            await self._fetch(run, model, cache, account)
        if token and (name := run.job.cached_as) and name not in self._private:
            self._private.append(name)
        await self.announce()
        path = cache.folder(model) / (
            posixpath.basename(model.hub.inside) if model.engine == "llama.cpp" else ""
        )
        return replace(
            run, grant=run.grant.model_copy(update={"model": model.model_copy(update={"path": str(path)})})
        )

    async def _fetch(self, run: Run, model: ModelSpec, cache: ModelCache, account: Account | None) -> None:
        request = {
            "cache": str(cache.root),
            "model": model.model_dump(exclude_defaults=True),
            "token": run.job.hub_token,
            "limit": self._config.models.cache_bytes,
        }
        argv, env = (
            [sys.executable, "-P", "-m", "meshd.serving.fetch"],
            child_variables(self._config.models.hub, account),
        )
        with self._tracker.tracking(run.grant.lease.job, "fetching", model.download_bytes or 0) as progress:
            await run_helper(self._guard, argv, env, account, request, progress)


def _open_lock(cache: ModelCache, model: ModelSpec, account: Account | None, *, private: bool) -> BinaryIO:
    with acting_as(account):
        if not cache.root.is_dir():
            cache.root.mkdir(parents=True, exist_ok=True)
            cache.root.chmod(0o700 if private else 0o755)
        return cache.lock_file(cache.folder(model))


def _use(cache: ModelCache, model: ModelSpec, account: Account | None) -> bool:
    with acting_as(account):
        return cache.use(model)


def _try_to_share(lock: BinaryIO) -> bool:
    """False while the model is being removed."""
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return True
    return False
