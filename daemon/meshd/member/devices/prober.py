"""Keeps one probe in a child process, where a driver that hangs or crashes harms nothing else."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

from meshd.member.devices.host import Host
from meshd.member.devices.reading import MIB, Reading
from meshd.member.devices.vendors import PROBES

_ANSWER_BYTES = 8 * MIB
_EXIT_SECONDS = 1


class Prober:
    """The child lives on between readings: NVML is slow to start, and tells of Xids only while it runs."""

    def __init__(self, backend: str, host: Host) -> None:
        self._backend = backend
        self._host = host
        self._source = PROBES[backend].source
        # Not asyncio's kind, which is reaped behind our back and complains if the loop closes first.
        self._child: subprocess.Popen[bytes] | None = None
        self._channel: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def detect(self) -> bool:
        return await asyncio.to_thread(PROBES[self._backend](self._host).detect)

    async def read(self) -> Reading:
        silent = f"{self._source} gave no answer in {self._host.timeout:g} s"
        if not self._channel and self._child and self._child.poll() is None:
            # It was killed but is stuck in the kernel, and another would only join it.
            return Reading.failed(silent)
        try:
            answers, requests = self._channel or await self._start()
            async with asyncio.timeout(self._host.timeout):
                requests.write(b"\n")
                return Reading.from_line(await answers.readline())
        except TimeoutError:
            why = silent
        except (ConnectionError, ValueError):
            why = f"the probe of {self._source} crashed"
        except OSError as error:
            why = f"the probe of {self._source} cannot start: {error.strerror}"
        await self.close()
        return Reading.failed(why)

    async def close(self) -> None:
        if not (self._channel and self._child):
            return
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, signal.SIGKILL)
        self._channel[1].close()
        self._channel = None
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._child.wait, _EXIT_SECONDS)

    async def _start(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        ours, theirs = socket.socketpair()
        with theirs:
            self._child = self._spawn(theirs.fileno())
        self._channel = await asyncio.open_connection(sock=ours, limit=_ANSWER_BYTES)
        return self._channel

    def _spawn(self, descriptor: int) -> subprocess.Popen[bytes]:
        host = self._host
        arguments = (self._backend, str(host.root), str(host.timeout), host.tpu_metadata_url or "")
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "meshd.member.devices.child", *arguments],
            env=host.env,
            stdin=descriptor,
            stdout=descriptor,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
