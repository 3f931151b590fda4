"""The daemon's end of the guard process."""

import asyncio
import itertools
import json
import socket
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from meshd.runner.channel import HEADER_BYTES
from meshd_protocol.errors import ErrorCode, MeshdError


@dataclass(frozen=True)
class Death:
    """A runner and every process below it are gone. `expired` means that the guard decided it."""

    code: int = 0
    expired: bool = False
    error: str | None = None


class GuardLink:
    def __init__(self, lock: int, hang_seconds: float) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "meshd.guard", str(theirs.fileno()), str(hang_seconds)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), lock),
                start_new_session=True,
            )
        self._ids = itertools.count(1)
        self._deaths: dict[int, asyncio.Future[Death]] = {}

    async def run(self) -> None:
        """Never returns: a daemon must not run items without its guard."""
        loop, readable, unread = asyncio.get_running_loop(), asyncio.Event(), b""
        loop.add_reader(self._socket, readable.set)
        try:
            while await readable.wait():
                readable.clear()
                try:
                    data = self._socket.recv(1 << 16, socket.MSG_DONTWAIT)
                except BlockingIOError:
                    continue
                if not data:
                    raise MeshdError(ErrorCode.INTERNAL, "the guard process died")
                *lines, unread = (unread + data).split(b"\n")
                for news in map(json.loads, lines):
                    self._deaths.pop(news.pop("id")).set_result(Death(**news))
        finally:
            if self._socket.fileno() >= 0:
                loop.remove_reader(self._socket)

    def spawn(
        self, argv: list[str], env: dict[str, str], descriptors: Sequence[int]
    ) -> tuple[int, asyncio.Future[Death]]:
        runner = next(self._ids)
        death = self._deaths[runner] = asyncio.get_running_loop().create_future()
        self.tell("spawn", descriptors, id=runner, argv=argv, env=env)
        return runner, death

    def tell(self, do: str, descriptors: Sequence[int] = (), **fields: object) -> None:
        payload = json.dumps({"do": do, **fields}).encode()
        socket.send_fds(self._socket, [len(payload).to_bytes(HEADER_BYTES, "big")], descriptors)
        self._socket.sendall(payload)

    def close(self) -> None:
        """Returns once every process of every item is dead."""
        asyncio.get_running_loop().remove_reader(self._socket)
        self._socket.close()
        self._process.wait()
