"""Runs a command as one process for each item."""

from __future__ import annotations

import errno
import os

from . import template
from .capture import Capture
from .channel import OFFSET, stamp
from .programs import CannotStartError, Spawner, encoded, executable, spawn

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .batch import Batch
    from .rings import Rings

# The kernel refuses a longer variable. A long input can still reach the command by its fields.
_LONGEST_VARIABLE = 120_000


class Commands(Spawner):
    def __init__(self, board: memoryview, rings: Rings) -> None:
        super().__init__(board)
        self._rings = rings

    def prepare(self, launch: dict[str, Any]) -> None:
        self._launch = launch
        self._argv: list[str] = launch["argv"]
        parsed = enumerate(map(template.parse, self._argv[: launch["templated"]]))
        self._templates = {at: pieces for at, pieces in parsed if pieces != [(self._argv[at], None)]}
        self._env = encoded(launch["env"])
        self._paths: dict[str, str] = {}

    def peak_memory(self) -> None:
        """Each item has its own."""

    def run(self, batch: Batch) -> None:
        self._env[b"MESHD_ATTEMPT"] = b"%d" % batch.order["attempt"]
        self._env[b"MESHD_START"] = b"%d" % batch.order["start"]
        for offset, (index, value) in enumerate(zip(batch.indexes(), batch.todo)):
            if self.stopping:
                batch.retire = True
                break
            stamp(self.board)
            self._rings.clear()
            self.board[OFFSET] = offset
            capture = Capture(self, self._launch, self._rings, batch)
            details = self._item(index, value, capture)
            if self.stopping:
                batch.interrupted = offset
            batch.retire = capture.abandoned or self.stopping
            batch.finish(**details)
            if batch.retire:
                break

    def _item(self, index: int, value: Any, capture: Capture) -> dict[str, Any]:
        stdout, stdout_end = os.pipe()
        stderr, stderr_end = os.pipe()
        theirs = {1: stdout_end, 2: stderr_end}
        try:
            try:
                if self._launch["stdin"]:
                    theirs[0] = os.open(self._launch["stdin"], os.O_RDONLY)
                pid = self._spawn(index, value, theirs)
            except (OSError, ValueError, TypeError) as error:
                return {"error": f"the command cannot be started with this input: {error}"}
            finally:
                for descriptor in theirs.values():
                    os.close(descriptor)
            return capture.outcome(pid, stdout, stderr)
        finally:
            os.close(stdout)
            os.close(stderr)

    def _spawn(self, index: int, value: Any, descriptors: dict[int, int]) -> int:
        argv = self._argv.copy()
        for at, pieces in self._templates.items():
            argv[at] = template.fill(pieces, index, value)
        self._env[b"MESHD_INDEX"] = b"%d" % index
        text = b"%d" % value if type(value) is int else os.fsencode(template.as_text(value))
        if len(text) < _LONGEST_VARIABLE and b"\0" not in text:
            self._env[b"MESHD_INPUT"] = text
        elif argv == self._argv or any("MESHD_INPUT" in each for each in self._argv):
            raise ValueError("it is too long for $MESHD_INPUT, or holds a NUL; send it as a file")
        else:
            self._env.pop(b"MESHD_INPUT", None)
        try:
            if argv[0] not in self._paths:
                self._paths = {argv[0]: executable(argv[0], self._launch["env"])}
            return spawn(self._paths[argv[0]], argv, self._env, descriptors)
        except OSError as error:
            if 0 not in self._templates and error.errno not in (errno.E2BIG, errno.EAGAIN, errno.ENOMEM):
                raise CannotStartError(f"{argv[0]}: {error.strerror}") from None
            raise OSError(f"{argv[0][:200]}: {error.strerror}") from None
