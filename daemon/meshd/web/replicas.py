"""The gateway's connections to replicas, and its choice among them."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

import aiohttp

from meshd_protocol.answers import Endpoints

_CONNECT_SECONDS = 3
# Shorter than the engines' own, so that they never close a connection that is about to be used.
_KEEP_ALIVE_SECONDS = 2
# A machine that has died in the middle of an answer says nothing.
_DEAD_PEER_OPTIONS = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}


def _new_socket(address: tuple[Any, ...]) -> socket.socket:
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _DEAD_PEER_OPTIONS.items():
        if hasattr(socket, name):
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return made


class Replica:
    def __init__(self, url: str) -> None:
        self.url = url
        self.ready = True
        self.requests = 0
        # When it was last chosen, in turns.
        self.turn = 0
        # The time limits of its requests that have had no byte yet.
        self.unanswered: set[asyncio.Timeout] = set()
        connector = aiohttp.TCPConnector(
            limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS, socket_factory=_new_socket
        )
        self.session = aiohttp.ClientSession(
            connector=connector,
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=["Accept-Encoding"],
        )

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1

    @contextlib.asynccontextmanager
    async def until_replaced(self) -> AsyncIterator[None]:
        """Raises `TimeoutError` as soon as this replica is not ready, and another one is."""
        async with asyncio.timeout(None) as limit:
            self.unanswered.add(limit)
            try:
                yield
            finally:
                self.unanswered.discard(limit)


class ReplicaPool:
    def __init__(self) -> None:
        # By job and URL. One that is no longer ready stays while it has requests.
        self._replicas: dict[int, dict[str, Replica]] = {}
        self._turn = 0

    def update(self, services: Iterable[Endpoints]) -> None:
        ready = {each.job: each.urls for each in services if each.model}
        for job, urls in ready.items():
            known = self._replicas.setdefault(job, {})
            known |= {url: Replica(url) for url in urls if url not in known}
        for job, known in self._replicas.items():
            for replica in known.values():
                replica.ready = replica.url in ready.get(job, ())
                while not replica.ready and ready.get(job) and replica.unanswered:
                    replica.unanswered.pop().reschedule(0)

    def least_busy(self, job: int, shunned: set[str]) -> Replica | None:
        able = (
            each for each in self._replicas.get(job, {}).values() if each.ready and each.url not in shunned
        )
        if replica := min(able, key=lambda each: (each.requests, each.turn), default=None):
            replica.turn = self._turn = self._turn + 1
        return replica

    async def close_unused(self, *, everything: bool = False) -> None:
        """A replica that is stopping waits for its connections to close."""
        unused = [
            known.pop(url)
            for known in self._replicas.values()
            for url, each in list(known.items())
            if everything or not (each.ready or each.requests)
        ]
        self._replicas = {job: known for job, known in self._replicas.items() if known}
        for replica in unused:
            await replica.session.close()
