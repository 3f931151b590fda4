"""The guard: `python -m meshd.guard CHANNEL_FD HANG_SECONDS`.

It is the parent of every runner and a subreaper, and so is each runner. So a process of an item is
always below its runner while that lives, and becomes the guard's own child when the runner dies,
however it detached itself. Any child that is not a live runner is therefore killed.

It also holds the lock on the state directory, so a restarted daemon waits until the old items are dead.
"""

import contextlib
import ctypes
import json
import math
import os
import select
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Any

import psutil

from meshd.runner.channel import HEADER_BYTES, now

_SET_CHILD_SUBREAPER = 36
# `select` does not count the time that the machine sleeps, and a lease's expiry does.
_LONGEST_WAIT_WITH_EXPIRIES = 0.2


@dataclass
class _Runner:
    process: "subprocess.Popen[bytes]"
    expires: float = math.inf
    expired: bool = False


class Guard:
    def __init__(self, channel: socket.socket, hang_seconds: float) -> None:
        self._channel = channel
        self._hang_seconds = hang_seconds
        self._runners: dict[int, _Runner] = {}
        self._last_heard = time.monotonic()

    def serve(self) -> None:
        wake, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        # A signal to the whole service must not take the guard before its daemon.
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        _become_subreaper()
        try:
            while True:
                ready = select.select([self._channel.fileno(), wake], [], [], self._wait())[0]
                if self._channel.fileno() in ready:
                    self._obey(*self._receive())
                if wake in ready:
                    os.read(wake, 4096)
                    self._reap()
                self._enforce()
        except (EOFError, ConnectionError):
            pass
        finally:
            self._runners.clear()
            self._kill_orphans()

    def _receive(self) -> tuple[dict[str, Any], list[int]]:
        header, descriptors, _, _ = socket.recv_fds(self._channel, HEADER_BYTES, 3)
        size = int.from_bytes(header, "big")
        payload = b""
        while header and len(payload) < size and (part := self._channel.recv(size - len(payload))):
            payload += part
        if not header or len(payload) < size:
            raise EOFError
        self._last_heard = time.monotonic()
        return json.loads(payload), descriptors

    def _obey(self, order: dict[str, Any], descriptors: list[int]) -> None:
        if order["do"] == "spawn":
            self._spawn(order, *descriptors)
        elif runner := self._runners.get(order.get("id", 0)):
            if order["do"] == "expire":
                runner.expires = math.inf if order["at"] is None else order["at"]
            else:
                _signal_tree(runner.process.pid, order["signal"], root=order["runner"])

    def _spawn(self, order: dict[str, Any], channel: int, board: int, log: int) -> None:
        try:
            process = subprocess.Popen(
                [*order["argv"], str(channel), str(board)],
                env=order["env"],
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=(channel, board),
                start_new_session=True,
                preexec_fn=_become_subreaper,
            )
            self._runners[order["id"]] = _Runner(process)
        except OSError as error:
            self._tell(id=order["id"], error=f"{order['argv'][0]}: {error.strerror}")
        finally:
            for descriptor in (channel, board, log):
                os.close(descriptor)

    def _reap(self) -> None:
        ended = {key: runner for key, runner in self._runners.items() if runner.process.poll() is not None}
        for key, runner in ended.items():
            del self._runners[key]
            with contextlib.suppress(OSError):
                os.killpg(runner.process.pid, signal.SIGKILL)
        self._kill_orphans()
        for key, runner in ended.items():
            self._tell(id=key, code=runner.process.returncode, expired=runner.expired)

    def _kill_orphans(self) -> None:
        """Until none is left: each death can hand over more."""
        runners = {runner.process.pid for runner in self._runners.values()}
        while orphans := [each.pid for each in psutil.Process().children() if each.pid not in runners]:
            for pid in orphans:
                _signal_tree(pid, signal.SIGKILL)
            for pid in orphans:
                os.waitpid(pid, 0)

    def _enforce(self) -> None:
        # A machine that slept has a daemon that slept too, so this clock leaves sleep out.
        hung = time.monotonic() - self._last_heard >= self._hang_seconds
        for runner in self._runners.values():
            if not runner.expired and (hung or runner.expires <= now()):
                runner.expired = True
                _signal_tree(runner.process.pid, signal.SIGKILL)

    def _wait(self) -> float | None:
        live = [runner for runner in self._runners.values() if not runner.expired]
        if not live:
            return None
        wait = self._last_heard + self._hang_seconds - time.monotonic()
        if (expires := min(runner.expires for runner in live)) < math.inf:
            wait = min(wait, expires - now(), _LONGEST_WAIT_WITH_EXPIRIES)
        return max(0, wait)

    def _tell(self, **news: object) -> None:
        self._channel.sendall(json.dumps(news).encode() + b"\n")


def _signal_tree(pid: int, number: int, *, root: bool = True) -> None:
    """The root first, so that a runner knows why its item ends."""
    with contextlib.suppress(psutil.Error):
        top = psutil.Process(pid)
        for process in [top] * root + top.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)


def _become_subreaper() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


if __name__ == "__main__":
    Guard(socket.socket(fileno=int(sys.argv[1])), float(sys.argv[2])).serve()
