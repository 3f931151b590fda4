"""Runs a command as one process for each item, and captures its output."""

from __future__ import annotations

import errno
import os
import select
import signal

from . import template
from .channel import OFFSET, stamp
from .programs import CannotStartError, Program, encoded, ending, executable, exit_code, spawn

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .batch import Batch

_POLL_MILLISECONDS = 200
# The kernel refuses a longer variable. A long input can still reach the command by its fields.
_LONGEST_VARIABLE = 120_000


class Commands(Program):
    def __init__(self, board: memoryview) -> None:
        super().__init__(board)
        self._stopping = False
        # The daemon's TERM is meant for the item. The runner stays, to report the output so far.
        signal.signal(signal.SIGTERM, self._stop)

    def prepare(self, launch: dict[str, Any]) -> None:
        self._launch = launch
        self._argv = [template.parse(argument) for argument in launch["argv"]]
        self._env = encoded(launch["env"])
        self._paths: dict[str, str] = {}

    def run(self, batch: Batch) -> None:
        self._env[b"MESHD_ATTEMPT"] = b"%d" % batch.order["attempt"]
        self._env[b"MESHD_START"] = b"%d" % batch.order["start"]
        for index, (offset, value) in zip(batch.indexes(), batch.todo):
            if self._stopping:
                batch.retire = True
                break
            stamp(self.board)
            self.board[OFFSET] = offset
            details = self._item(index, value)
            if self._stopping:
                batch.interrupted = offset
            # Only the guard can find every process that an item left behind. It does so as the runner goes.
            batch.retire = _children_remain(wait=self._stopping) or self._stopping
            batch.finish(**details)
            if batch.retire:
                break

    def _stop(self, *_: object) -> None:
        self._stopping = True

    def _item(self, index: int, value: Any) -> dict[str, Any]:
        stdout, stdout_end = os.pipe()
        stderr, stderr_end = os.pipe()
        try:
            try:
                pid = self._spawn(index, value, {1: stdout_end, 2: stderr_end})
            finally:
                os.close(stdout_end)
                os.close(stderr_end)
            return _outcome(pid, stdout, stderr, self._launch["output_limit"])
        except (OSError, ValueError, TypeError) as error:
            return {"error": f"the command cannot be started with this input: {error}"}
        finally:
            os.close(stdout)
            os.close(stderr)

    def _spawn(self, index: int, value: Any, descriptors: dict[int, int]) -> int:
        argv = [template.fill(pieces, index, value) for pieces in self._argv]
        text = os.fsencode(template.as_text(value))
        self._env[b"MESHD_INDEX"] = b"%d" % index
        self._env[b"MESHD_INPUT"] = text if len(text) < _LONGEST_VARIABLE and b"\0" not in text else b""
        try:
            if argv[0] not in self._paths:
                self._paths = {argv[0]: executable(argv[0], self._launch["env"])}
            return spawn(self._paths[argv[0]], argv, self._env, descriptors)
        except OSError as error:
            if len(self._argv[0]) == 1 and error.errno not in (errno.E2BIG, errno.EAGAIN, errno.ENOMEM):
                raise CannotStartError(f"{argv[0]}: {error.strerror}") from None
            raise OSError(f"{argv[0][:200]}: {error.strerror}") from None


def _outcome(pid: int, stdout: int, stderr: int, limit: int) -> dict[str, Any]:
    outputs = {stdout: bytearray(), stderr: bytearray()}
    details: dict[str, Any] = {}
    poller = select.poll()
    for descriptor in outputs:
        poller.register(descriptor, select.POLLIN)
    open_pipes, status = len(outputs), None
    while open_pipes:
        ready = poller.poll(_POLL_MILLISECONDS)
        for descriptor, _ in ready:
            data = os.read(descriptor, 1 << 16)
            if not data:
                poller.unregister(descriptor)
                open_pipes -= 1
            room = limit - len(outputs[descriptor])
            outputs[descriptor] += data[:room]
            if len(data) > room:
                details["truncated"] = True
        if status is None:
            status = _status_of(pid, wait=False)
        elif not ready or "truncated" in details:
            # A background process holds the pipe. The item has ended all the same.
            break
    code = exit_code((_status_of(pid, wait=True) or 0) if status is None else status)
    if code:
        details["error"] = ending(code)
    return {
        "exit_code": code,
        "stdout": bytes(outputs.pop(stdout)),
        "stderr": bytes(outputs.pop(stderr)),
        **details,
    }


def _status_of(pid: int, *, wait: bool) -> int | None:
    """Reaps the item's orphans on the way, or a long item would fill the process table with them."""
    while True:
        exited, status = os.waitpid(-1, 0 if wait else os.WNOHANG)
        if exited in (0, pid):
            return status if exited else None


def _children_remain(*, wait: bool) -> bool:
    """The runner is a subreaper, so every orphan of an item is its child."""
    try:
        while os.waitpid(-1, 0 if wait else os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True
