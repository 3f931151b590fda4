"""Runs a command as one process for each item, and captures its output."""

from __future__ import annotations

import errno
import os
import select

from . import template
from .channel import OFFSET, stamp
from .memory import RUSAGE_UNIT
from .programs import CannotStartError, Spawner, encoded, ending, executable, exit_code, spawn
from .rings import CHUNK_BYTES, STDERR, STDOUT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .batch import Batch
    from .rings import Rings

_POLL_MILLISECONDS = 200
# The kernel refuses a longer variable. A long input can still reach the command by its fields.
_LONGEST_VARIABLE = 120_000


class Commands(Spawner):
    def __init__(self, board: memoryview, rings: Rings) -> None:
        super().__init__(board)
        self._rings = rings

    def prepare(self, launch: dict[str, Any]) -> None:
        self._launch = launch
        self._argv: list[str] = launch["argv"]
        parsed = () if launch["kind"] == "engine" else enumerate(map(template.parse, self._argv))
        self._templates = {at: pieces for at, pieces in parsed if pieces != [(self._argv[at], None)]}
        self._env = encoded(launch["env"])
        self._paths: dict[str, str] = {}

    def peak_memory(self) -> None:
        """Each item has its own."""

    def run(self, batch: Batch) -> None:
        self._env[b"MESHD_ATTEMPT"] = b"%d" % batch.order["attempt"]
        self._env[b"MESHD_START"] = b"%d" % batch.order["start"]
        for index, (offset, value) in zip(batch.indexes(), batch.todo):
            if self.stopping:
                batch.retire = True
                break
            stamp(self.board)
            self._rings.clear()
            self.board[OFFSET] = offset
            details = self._item(index, value)
            if self.stopping:
                batch.interrupted = offset
            # Only the guard can find every process that an item left behind. It does so as the runner goes.
            batch.retire = _children_remain(wait=self.stopping) or self.stopping
            batch.finish(**details)
            if batch.retire:
                break

    def _item(self, index: int, value: Any) -> dict[str, Any]:
        stdout, stdout_end = os.pipe()
        stderr, stderr_end = os.pipe()
        try:
            try:
                pid = self._spawn(index, value, {1: stdout_end, 2: stderr_end})
            finally:
                os.close(stdout_end)
                os.close(stderr_end)
            return _outcome(pid, stdout, stderr, self._launch["output_limit"], self._rings)
        except (OSError, ValueError, TypeError) as error:
            return {"error": f"the command cannot be started with this input: {error}"}
        finally:
            os.close(stdout)
            os.close(stderr)

    def _spawn(self, index: int, value: Any, descriptors: dict[int, int]) -> int:
        argv = self._argv.copy()
        for at, pieces in self._templates.items():
            argv[at] = template.fill(pieces, index, value)
        self._env[b"MESHD_INDEX"] = b"%d" % index
        self._env[b"MESHD_INPUT"] = b"%d" % value if type(value) is int else _variable(value)
        try:
            if argv[0] not in self._paths:
                self._paths = {argv[0]: executable(argv[0], self._launch["env"])}
            return spawn(self._paths[argv[0]], argv, self._env, descriptors)
        except OSError as error:
            if 0 not in self._templates and error.errno not in (errno.E2BIG, errno.EAGAIN, errno.ENOMEM):
                raise CannotStartError(f"{argv[0]}: {error.strerror}") from None
            raise OSError(f"{argv[0][:200]}: {error.strerror}") from None


def _variable(value: Any) -> bytes:
    text = os.fsencode(template.as_text(value))
    return text if len(text) < _LONGEST_VARIABLE and b"\0" not in text else b""


def _outcome(pid: int, stdout: int, stderr: int, limit: int, rings: Rings) -> dict[str, Any]:
    outputs = {stdout: bytearray(), stderr: bytearray()}
    poller = select.poll()
    poller.register(stdout, select.POLLIN)
    poller.register(stderr, select.POLLIN)
    open_pipes, ended, truncated = 2, None, False
    while open_pipes:
        ready = poller.poll(_POLL_MILLISECONDS)
        for descriptor, events in ready:
            if events != select.POLLHUP and (data := os.read(descriptor, CHUNK_BYTES)):
                rings.write(STDOUT if descriptor == stdout else STDERR, data)
                room = limit - len(outputs[descriptor])
                outputs[descriptor] += data[:room]
                truncated |= len(data) > room
            else:
                poller.unregister(descriptor)
                open_pipes -= 1
        if open_pipes == 1 and ready and ready[-1][1] == select.POLLHUP:
            # The other pipe is about to close too.
            continue
        if ended is None:
            ended = _end_of(pid, wait=not open_pipes)
        elif not ready or truncated:
            # A background process holds the pipe. The item has ended all the same.
            break
    assert ended is not None
    code, peak_memory = ended
    details = {
        "exit_code": code,
        "stdout": bytes(outputs.pop(stdout)),
        "stderr": bytes(outputs.pop(stderr)),
        "peak_memory": peak_memory,
    }
    if code:
        details["error"] = ending(code)
    if truncated:
        details["truncated"] = True
    return details


def _end_of(pid: int, *, wait: bool) -> tuple[int, int] | None:
    """Its exit code and peak memory. Reaps its orphans on the way, or they could fill the process table."""
    while True:
        exited, status, usage = os.wait4(-1, 0 if wait else os.WNOHANG)
        if exited in (0, pid):
            return (exit_code(status), usage.ru_maxrss * RUSAGE_UNIT) if exited else None


def _children_remain(*, wait: bool) -> bool:
    """The runner is a subreaper, so every orphan of an item is its child."""
    try:
        while os.waitpid(-1, 0 if wait else os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True
