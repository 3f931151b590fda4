"""Gives each job the Python environment that it names: the caller's own, a copy of it, or one of packages."""

import asyncio
import hashlib
import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cachetools import TTLCache

from meshd.config.member import PythonSettings
from meshd.guard.account import Account
from meshd.member.exec.guard_link import GuardLink
from meshd.member.exec.helpers import run_helper
from meshd.member.scratch.transfers import TransferTracker
from meshd.runner import installed
from meshd_protocol.errors import invalid
from meshd_protocol.job import JobDocument
from meshd_protocol.python import PythonEnvironment

_BUILDER = str(Path(__file__).with_name("build_environment.py"))
# What uv needs of the daemon's own variables to reach an index.
_PASSED_ON = (
    "UV_",
    "SSL_CERT_",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
    "http_proxy",
    "https_proxy",
    "no_proxy",
)
# For this long after a check, an environment is taken to be as it was. It is also spared by the cache.
_CHECKED_SECONDS = 300

_Key = tuple[str | None, str]


@dataclass(eq=False)
class Environments:
    _settings: PythonSettings
    _guard: GuardLink
    _tracker: TransferTracker
    _variables: dict[str, str]
    # The interpreters that runners are using.
    _in_use: Callable[[], Iterable[str]]

    def __post_init__(self) -> None:
        self._known: TTLCache[_Key, str] = TTLCache(256, _CHECKED_SECONDS)
        self._building: dict[_Key, asyncio.Task[str]] = {}
        self._waiting: Counter[_Key] = Counter()

    async def interpreter(self, job_id: int, job: JobDocument, account: Account | None) -> str | None:
        """None if the job names no environment. A build stops once no lease waits for it."""
        if not (name := job.environment_key):
            return None
        if python := self._known.get(key := (job.person, name)):
            return python
        wanted = job.environment
        if job.requirements is None and wanted and wanted.digest == installed.digest():
            self._known[key] = sys.executable
            return sys.executable
        if key not in self._building:
            self._building[key] = asyncio.create_task(self._build(job, account))
        task = self._building[key]
        self._waiting[key] += 1
        try:
            with self._tracker.tracking(job_id, "preparing", 0):
                python = self._known[key] = await asyncio.shield(task)
            return python
        finally:
            self._waiting -= Counter([key])
            if key not in self._waiting:
                self._building.pop(key).cancel()

    async def _build(self, job: JobDocument, account: Account | None) -> str:
        argv, env = [sys.executable, "-I", "-S", _BUILDER], self._uv_variables(account)
        try:
            async with asyncio.timeout(job.setup_timeout):
                return await run_helper(self._guard, argv, env, account, self._request(job))
        except TimeoutError:
            raise invalid(f"its environment took over {job.setup_timeout:g} s (setup_timeout)") from None

    def _request(self, job: JobDocument) -> dict[str, Any]:
        from uv import find_uv_bin

        wanted, copies = job.environment or PythonEnvironment(), job.requirements is None
        packages = wanted.packages if job.requirements is None else job.requirements
        key = hashlib.sha256(json.dumps([wanted.version, packages, copies]).encode()).hexdigest()[:24]
        used = (Path(each).parent.parent.name for each in (*self._in_use(), *self._known.values()))
        return (wanted.model_dump() if copies else PythonEnvironment().model_dump()) | {
            "version": wanted.version,
            "packages": packages,
            "exact": copies,
            "key": key,
            "in_use": [key, *used],
            "installed": installed.__file__,
            "uv": find_uv_bin(),
            "search": [*map(str, self._settings.search), self._variables.get("PATH", os.defpath)],
            "cache_bytes": self._settings.cache_bytes,
        }

    def _uv_variables(self, account: Account | None) -> dict[str, str]:
        own = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}
        index = {"UV_DEFAULT_INDEX": self._settings.index} if self._settings.index else {}
        fixed = {"UV_PYTHON_DOWNLOADS": "never", "UV_NATIVE_TLS": "1"}
        return self._variables | (account.variables if account else {}) | fixed | own | index
