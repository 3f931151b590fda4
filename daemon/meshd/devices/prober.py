"""Keeps one probe in a child process, where a driver that hangs or crashes harms nothing else."""

import asyncio
import os
import signal
import sys
from contextlib import suppress

from meshd.devices.host import Host
from meshd.devices.reading import MIB, Reading
from meshd.devices.vendors import PROBES

_ANSWER_BYTES = 8 * MIB
_EXIT_SECONDS = 1


class Prober:
    """The child lives on between readings: NVML is slow to start, and tells of Xids only while it runs."""

    def __init__(self, backend: str, host: Host) -> None:
        self._backend = backend
        self._host = host
        self._source = PROBES[backend].source
        self._child: asyncio.subprocess.Process | None = None
        self._killed = False

    async def detect(self) -> bool:
        return await asyncio.to_thread(PROBES[self._backend](self._host).detect)

    async def read(self) -> Reading:
        silent = f"{self._source} gave no answer in {self._host.timeout:g} s"
        if self._killed and self._child and self._child.returncode is None:
            # It is stuck in the kernel, and another would only join it.
            return Reading.failed(silent)
        try:
            async with asyncio.timeout(self._host.timeout):
                return Reading.from_line(await self._ask())
        except TimeoutError:
            why = silent
        except (OSError, ValueError) as error:
            crashed = self._child and isinstance(error, ConnectionError | ValueError)
            why = f"the probe of {self._source} " + ("crashed" if crashed else f"cannot start: {error}")
        await self.close()
        return Reading.failed(why)

    async def close(self) -> None:
        if not self._child or self._killed:
            return
        self._killed = True
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, signal.SIGKILL)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._child.wait(), _EXIT_SECONDS)

    async def _ask(self) -> bytes:
        if self._killed or not self._child:
            host = self._host
            self._child, self._killed = None, False
            self._child = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "meshd.devices.child"),
                *(self._backend, host.root, str(host.timeout), host.tpu_metadata_url or ""),
                env=host.env,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.DEVNULL,
                limit=_ANSWER_BYTES,
                start_new_session=True,
            )
        assert self._child.stdin
        assert self._child.stdout
        self._child.stdin.write(b"\n")
        return await self._child.stdout.readline()
