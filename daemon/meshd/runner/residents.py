"""Feeds items to a resident program as JSON lines, one at a time."""

from __future__ import annotations

import os
import select

from .channel import CHUNK_BYTES, OFFSET, emit, stamp
from .meters import cpu_of, peak_of
from .new_files import NewFiles
from .programs import CannotStartError, ChildProgram, describe_exit, encoded, executable, exit_code, spawn
from .template import as_text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .batch import Batch


class ResidentProgram(ChildProgram):
    def prepare(self, launch: dict[str, Any]) -> None:
        self._limit = launch["value_limit"]
        self._name = launch["argv"][0]
        if launch["outbox"]:
            self.new_files = NewFiles(launch["scratch"], launch["outbox"], moves=False)
        theirs = {}
        theirs[0], self._input = os.pipe()
        self._output, theirs[1] = os.pipe()
        # Passed on by the runner, which knows the item that each line belongs to.
        self._errors, theirs[2] = os.pipe()
        try:
            path = executable(self._name, launch["env"])
            self.pid = spawn(path, launch["argv"], encoded(launch["env"]), theirs)
        except OSError as error:
            raise CannotStartError(f"{self._name}: {error.strerror}") from None
        for descriptor in theirs.values():
            os.close(descriptor)
        os.set_blocking(self._input, False)
        self._poller = select.poll()
        self._poller.register(self._output, select.POLLIN)
        self._poller.register(self._errors, select.POLLIN)
        self._unsent, self._unread = bytearray(), bytearray()
        self._write({"setup": launch["setup"]})

    def peak_memory(self) -> int | None:
        return peak_of(self.pid)

    def cpu_seconds(self) -> float:
        return super().cpu_seconds() + cpu_of(self.pid)

    def run(self, batch: Batch) -> None:
        self.reap_orphans()
        for offset, (index, value) in enumerate(zip(batch.indexes(), batch.todo)):
            if self.stopping:
                batch.retire = True
                break
            stamp(self.cursor)
            self.cursor[OFFSET] = offset
            self._write({"index": index, "input": value})
            answer = self._answer(index)
            batch.retire = answer is None or "truncated" in answer or self.stopping
            if answer is None:
                ending = describe_exit(exit_code(os.waitpid(self.pid, 0)[1]))
                answer = {"error": f"{self._name} ended: {ending}"}
            if self.stopping:
                batch.interrupted = offset
            details = self.take_new_files(offset) if self.new_files and self.new_files.due else {}
            if answer.get("error") is not None:
                details["error"] = as_text(answer["error"])[:2000]
            batch.finish(None if "error" in details else answer.get("value"), **details)
            if batch.retire:
                break

    def close(self) -> None:
        """Ends its input, and passes on what it prints until it has closed its output."""
        self._poller.register(self._input)
        self._poller.unregister(self._input)
        os.close(self._input)
        while line := self._line():
            emit(1, self.cursor[OFFSET], line)
        while data := os.read(self._errors, CHUNK_BYTES):
            emit(2, self.cursor[OFFSET], data)

    def _write(self, message: dict[str, Any]) -> None:
        import json

        self._unsent += json.dumps(message, default=as_text).encode() + b"\n"
        self._send()

    def _send(self) -> None:
        """Writes what the pipe takes. It never blocks: the program may not read until its output is read."""
        try:
            del self._unsent[: os.write(self._input, self._unsent)]
        except BlockingIOError:
            pass
        except BrokenPipeError:
            # Its end of file comes next, and says more.
            self._unsent.clear()
        self._poller.register(self._input, select.POLLOUT)
        if not self._unsent:
            self._poller.unregister(self._input)

    def _answer(self, index: int) -> dict[str, Any] | None:
        import json

        while line := self._line():
            if len(line) >= self._limit:
                return {"error": f"its answer is over the limit of {self._limit:,} bytes", "truncated": True}
            try:
                answer = json.loads(line)
            except (ValueError, RecursionError):
                answer = None
            if (
                isinstance(answer, dict)
                and answer.get("index") == index
                and answer.keys() & {"value", "error"}
            ):
                # What it wrote before this answer may have come since the last poll.
                self._pass_on_errors(dict(self._poller.poll(0)))
                return {key: answer.get(key) for key in ("value", "error")}
            emit(1, self.cursor[OFFSET], line)
        return None

    def _line(self) -> bytes:
        """The program's next line, or nothing once it has closed its output."""
        searched = 0
        while not (size := self._unread.find(b"\n", searched) + 1):
            size = searched = len(self._unread)
            if size >= self._limit or not self._exchange():
                break
        line = bytes(self._unread[:size])
        del self._unread[:size]
        return line

    def _exchange(self) -> bool:
        """Waits for any of the three pipes. Returns whether the output is still open."""
        ready = dict(self._poller.poll())
        if self._input in ready:
            self._send()
        self._pass_on_errors(ready)
        if self._output not in ready:
            return True
        data = os.read(self._output, CHUNK_BYTES)
        self._unread += data
        return bool(data)

    def _pass_on_errors(self, ready: dict[int, int]) -> None:
        if self._errors in ready:
            if data := os.read(self._errors, CHUNK_BYTES):
                emit(2, self.cursor[OFFSET], data)
            else:
                self._poller.unregister(self._errors)
