"""Feeds items to a resident program as JSON lines, one at a time."""

from __future__ import annotations

import os

from .channel import OFFSET, stamp
from .programs import CannotStartError, Program, encoded, ending, executable, exit_code, spawn
from .template import as_text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .batch import Batch


class Resident(Program):
    def prepare(self, launch: dict[str, Any]) -> None:
        self._limit = launch["output_limit"]
        self._name = launch["argv"][0]
        their_input, self._input = os.pipe()
        output, their_output = os.pipe()
        try:
            path = executable(self._name, launch["env"])
            self._pid = spawn(path, launch["argv"], encoded(launch["env"]), {0: their_input, 1: their_output})
        except OSError as error:
            raise CannotStartError(f"{self._name}: {error.strerror}") from None
        os.close(their_input)
        os.close(their_output)
        self._output = os.fdopen(output, "rb")
        self._write({"setup": launch["setup"]})

    def run(self, batch: Batch) -> None:
        self.reap_orphans(spared=self._pid)
        for index, (offset, value) in zip(batch.indexes(), batch.todo):
            stamp(self.board)
            self.board[OFFSET] = offset
            self._write({"index": index, "input": value})
            answer = self._answer(index)
            batch.retire = answer is None or "truncated" in answer
            if answer is None:
                answer = {"error": f"{self._name} ended: {ending(exit_code(os.waitpid(self._pid, 0)[1]))}"}
            if answer.get("error") is None:
                batch.finish(answer.get("value"))
            else:
                batch.finish(error=as_text(answer["error"])[:2000])
            if batch.retire:
                break

    def _write(self, message: dict[str, Any]) -> None:
        import json

        data = memoryview(json.dumps(message, default=as_text).encode() + b"\n")
        try:
            while data:
                data = data[os.write(self._input, data) :]
        except BrokenPipeError:
            # Its end of file comes next, and says more.
            pass

    def _answer(self, index: int) -> dict[str, Any] | None:
        import json

        while line := self._output.readline(self._limit):
            if len(line) == self._limit:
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
                return {key: answer.get(key) for key in ("value", "error")}
            os.write(2, line)
        return None
