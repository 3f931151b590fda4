"""Reads a command's output until the command and all that it started have ended.

Long output goes on to the daemon as it comes, and only its end is kept here.
"""

from __future__ import annotations

import os
import select
import signal
import time
from contextlib import suppress

from .channel import now
from .memory import RUSAGE_UNIT
from .programs import children, ending, exit_code
from .rings import CHUNK_BYTES, STDERR, STDOUT, STREAMS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .batch import Batch
    from .programs import Spawner
    from .rings import Rings

_POLL_SECONDS = 0.2
_INLINE_BYTES = 1 << 20
_END_BYTES = 1 << 16


class Capture:
    """One item's. `launch` gives its `grace`, its `output_limit`, and whether it has to be whole."""

    def __init__(self, program: Spawner, launch: dict[str, Any], rings: Rings, batch: Batch) -> None:
        # Processes of the item are left. Only the guard can find them all, which it does as the runner goes.
        self.abandoned = False
        self._program = program
        self._launch = launch
        self._rings = rings
        self._batch = batch
        self._outputs = bytearray(), bytearray()
        self._skipped: dict[str, int] = {}
        self._over_limit = False
        self._grace_left: float = launch["grace"]
        self._counted_at = 0.0

    def outcome(self, pid: int, stdout: int, stderr: int) -> dict[str, Any]:
        code, peak_memory = self._read(pid, stdout, stderr)
        pause = 0.001
        while not self.abandoned and _children_remain():
            self.abandoned = self._grace_is_over()
            time.sleep(pause)
            pause = min(2 * pause, _POLL_SECONDS / 4)
        details = {
            "exit_code": code,
            "stdout": bytes(self._outputs[STDOUT]),
            "stderr": bytes(self._outputs[STDERR]),
            "peak_memory": peak_memory,
        }
        if self._skipped:
            details.update(skipped=self._skipped, truncated=True)
        if self._over_limit:
            details["over_limit"] = True
        if code:
            details["error"] = ending(code)
        elif self.abandoned:
            details["error"] = (
                f"it exited and left {_names_of_children()} running, which was killed after the grace of "
                f"{self._launch['grace']:g} s; wait for it or stop it in the command, or raise grace"
            )
        return details

    def _read(self, pid: int, stdout: int, stderr: int) -> tuple[int, int]:
        poller = select.poll()
        poller.register(stdout, select.POLLIN)
        poller.register(stderr, select.POLLIN)
        open_pipes, ended = 2, None
        while open_pipes and not self.abandoned:
            ready = poller.poll(_POLL_SECONDS * 1000)
            for descriptor, events in ready:
                if events != select.POLLHUP and (data := os.read(descriptor, CHUNK_BYTES)):
                    self._add(STDOUT if descriptor == stdout else STDERR, data)
                else:
                    poller.unregister(descriptor)
                    open_pipes -= 1
            if self._over_limit and self._launch["whole_output"]:
                self.abandoned = True
                if ended is None:
                    os.kill(pid, signal.SIGKILL)
            elif open_pipes and ready and ready[-1][1] & select.POLLHUP:
                # Nobody writes to that pipe any more, and the other is likely to close too.
                continue
            elif ended is None:
                ended = _end_of(pid, wait=False) if open_pipes else None
            elif open_pipes:
                self.abandoned = self._grace_is_over()
        ended = ended or _end_of(pid, wait=True)
        assert ended is not None
        return ended

    def _add(self, stream: int, data: bytes) -> None:
        self._rings.write(stream, data)
        output = self._outputs[stream]
        output += data
        self._over_limit = self._rings.ends[STDOUT] + self._rings.ends[STDERR] > self._launch["output_limit"]
        if len(output) > _INLINE_BYTES:
            name, beginning = STREAMS[stream], bytes(output[:-_END_BYTES])
            del output[:-_END_BYTES]
            self._skipped[name] = self._skipped.get(name, 0) + len(beginning)
            if not self._over_limit:
                self._batch.send_output(name, beginning)

    def _grace_is_over(self) -> bool:
        """Counts in small steps, which leaves out time spent frozen. A stop has a grace of its own."""
        earlier, self._counted_at = self._counted_at, now()
        if earlier and not self._program.stopping:
            self._grace_left -= min(self._counted_at - earlier, 2 * _POLL_SECONDS)
        return self._grace_left < 0


def _end_of(pid: int, *, wait: bool) -> tuple[int, int] | None:
    """Its exit code and peak memory. Reaps its orphans on the way, or they could fill the process table."""
    while True:
        exited, status, usage = os.wait4(-1, 0 if wait else os.WNOHANG)
        if exited in (0, pid):
            return (exit_code(status), usage.ru_maxrss * RUSAGE_UNIT) if exited else None


def _children_remain() -> bool:
    """The runner is a subreaper, so every orphan of an item is its child."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _names_of_children() -> str:
    names = set()
    for pid in children(os.getpid())[:10]:
        with suppress(OSError), open(f"/proc/{pid}/comm", errors="replace") as file:
            names.add(repr(file.read().strip()))
    return ", ".join(sorted(names)) or "a process"
