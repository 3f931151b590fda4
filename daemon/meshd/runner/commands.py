"""Runs a command as one process for each item, and captures that process's output."""

from __future__ import annotations

import errno
import os
import select
import signal
import time
from contextlib import suppress

from . import programs, template
from .channel import CHUNK_BYTES, OFFSET, STDERR, STDOUT, STREAMS, now, stamp
from .meters import RUSAGE_UNIT, own_cpu

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .batch import Batch
    from .channel import OutputRings

# The kernel refuses a longer variable. A long input can still reach the command by its fields.
_MAX_VARIABLE_BYTES = 120_000
_POLL_SECONDS = 0.2
_INLINE_BYTES = 1 << 20
_TAIL_BYTES = 1 << 16


class CommandProgram(programs.ChildProgram):
    def __init__(self, cursor: memoryview, rings: OutputRings) -> None:
        super().__init__(cursor)
        self._rings = rings

    def prepare(self, launch: dict[str, Any]) -> None:
        self._launch = launch
        self._argv: list[str] = launch["argv"]
        parsed = enumerate(map(template.parse, self._argv[: launch["templated"]]))
        self._templates = {at: pieces for at, pieces in parsed if pieces != [(self._argv[at], None)]}
        self._env = programs.encoded(launch["env"])
        self._paths: dict[str, str] = {}

    def peak_memory(self) -> None:
        """None, since each item reports its own."""

    def run(self, batch: Batch) -> None:
        self._env[b"MESHD_ATTEMPT"] = b"%d" % batch.order["attempt"]
        self._env[b"MESHD_START"] = b"%d" % batch.order["start"]
        began, cpu = now(), own_cpu()
        for offset, (index, value) in enumerate(zip(batch.indexes(), batch.todo)):
            if self.stopping:
                batch.retire = True
                break
            stamp(self.cursor)
            self._rings.clear()
            self.cursor[OFFSET] = offset
            capture = CommandCapture(self, self._launch, self._rings, batch)
            details = self._item(index, value, capture)
            if self.stopping:
                batch.interrupted = offset
            batch.retire = capture.left_processes or self.stopping
            ended, used = now(), own_cpu()
            batch.finish(**details, seconds=ended - began, cpu_seconds=used - cpu)
            began, cpu = ended, used
            if batch.retire:
                break

    def _item(self, index: int, value: Any, capture: CommandCapture) -> dict[str, Any]:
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
            if self._launch["shell"]:
                argv = template.filled_shell_command(pieces, index, value)
            else:
                argv[at] = template.fill(pieces, index, value)
        self._env[b"MESHD_INDEX"] = b"%d" % index
        text = b"%d" % value if type(value) is int else os.fsencode(template.as_text(value))
        if len(text) < _MAX_VARIABLE_BYTES and b"\0" not in text:
            self._env[b"MESHD_INPUT"] = text
        elif argv == self._argv or any("MESHD_INPUT" in each for each in self._argv):
            raise ValueError("it is too long for $MESHD_INPUT, or holds a NUL; send it as a file")
        else:
            self._env.pop(b"MESHD_INPUT", None)
        try:
            if argv[0] not in self._paths:
                self._paths = {argv[0]: programs.executable(argv[0], self._launch["env"])}
            return programs.spawn(self._paths[argv[0]], argv, self._env, descriptors)
        except OSError as error:
            if 0 not in self._templates and error.errno not in (errno.E2BIG, errno.EAGAIN, errno.ENOMEM):
                raise programs.CannotStartError(f"{argv[0]}: {error.strerror}") from None
            raise OSError(f"{argv[0][:200]}: {error.strerror}") from None


class CommandCapture:
    """Reads a command's output until all that it started has ended. It passes on all but the tail."""

    def __init__(
        self, program: programs.ChildProgram, launch: dict[str, Any], rings: OutputRings, batch: Batch
    ) -> None:
        # Processes of the item are left. Only the guard can find them all, which it does as the runner goes.
        self.left_processes = False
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
        while not self.left_processes and _children_remain():
            self.left_processes = self._grace_is_over()
            time.sleep(pause)
            pause = min(2 * pause, _POLL_SECONDS / 4)
        details: dict[str, Any] = {"exit_code": code, "peak_memory": peak_memory}
        details.update(stdout=bytes(self._outputs[STDOUT]), stderr=bytes(self._outputs[STDERR]))
        if self._skipped:
            details.update(skipped=self._skipped, truncated=True)
        if self._over_limit:
            details["over_limit"] = True
        if code:
            details["error"] = programs.describe_exit(code)
        elif self.left_processes:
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
        while open_pipes and not self.left_processes:
            ready = poller.poll(_POLL_SECONDS * 1000)
            for descriptor, events in ready:
                if events != select.POLLHUP and (data := os.read(descriptor, CHUNK_BYTES)):
                    self._add(STDOUT if descriptor == stdout else STDERR, data)
                else:
                    poller.unregister(descriptor)
                    open_pipes -= 1
            if self._over_limit and self._launch["whole_output"]:
                self.left_processes = True
                if ended is None:
                    os.kill(pid, signal.SIGKILL)
            elif open_pipes and ready and ready[-1][1] & select.POLLHUP:
                # Nobody writes to that pipe any more, and the other is likely to close too.
                continue
            elif ended is None:
                ended = reap(pid, wait=False) if open_pipes else None
            elif open_pipes:
                self.left_processes = self._grace_is_over()
        ended = ended or reap(pid, wait=True)
        assert ended is not None
        return ended

    def _add(self, stream: int, data: bytes) -> None:
        self._rings.write(stream, data)
        output = self._outputs[stream]
        output += data
        self._over_limit = self._rings.ends[STDOUT] + self._rings.ends[STDERR] > self._launch["output_limit"]
        if len(output) > _INLINE_BYTES:
            name, beginning = STREAMS[stream], bytes(output[:-_TAIL_BYTES])
            del output[:-_TAIL_BYTES]
            self._skipped[name] = self._skipped.get(name, 0) + len(beginning)
            if not self._over_limit:
                self._batch.send_output(name, beginning)

    def _grace_is_over(self) -> bool:
        """Counts the grace down in small steps, to leave out time spent frozen. A stop has its own grace."""
        earlier, self._counted_at = self._counted_at, now()
        if earlier and not self._program.stopping:
            self._grace_left -= min(self._counted_at - earlier, 2 * _POLL_SECONDS)
        return self._grace_left < 0


def reap(pid: int, *, wait: bool) -> tuple[int, int] | None:
    """The exit code and peak memory. Reaps orphans on the way, or they could fill the process table."""
    while True:
        exited, status, usage = os.wait4(-1, 0 if wait else os.WNOHANG)
        if exited in (0, pid):
            return (programs.exit_code(status), usage.ru_maxrss * RUSAGE_UNIT) if exited else None


def _children_remain() -> bool:
    """Whether any process of the item is left. The runner is a subreaper, so each orphan is its child."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _names_of_children() -> str:
    names = set()
    for pid in programs.children(os.getpid())[:10]:
        with suppress(OSError), open(f"/proc/{pid}/comm", errors="replace") as file:
            names.add(repr(file.read().strip()))
    return ", ".join(sorted(names)) or "a process"
