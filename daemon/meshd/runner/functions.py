"""Calls a Python function for each item, in the runner itself."""

from __future__ import annotations

import os
import sys

from .channel import OFFSET, stamp
from .programs import CannotStartError, Program

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .batch import Batch


class Functions(Program):
    _function: Callable[[Any], Any] | None = None

    def prepare(self, launch: dict[str, Any]) -> None:
        self._timed = launch["timed"]
        if self._function is not None:
            os.environ["MESHD_JOB"] = launch["env"]["MESHD_JOB"]
            return
        os.environ.update(launch["env"])
        sys.path[:0] = launch["import_paths"]
        sys.argv[1:] = launch["argv"]
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        module_name, _, attributes = launch["function"].partition(":")
        try:
            __import__(module_name)
            module = function = sys.modules[module_name]
            for attribute in attributes.split("."):
                function = getattr(function, attribute)
            if not callable(function):
                raise TypeError(f"{launch['function']} is not callable")
            if callable(setup := getattr(module, "setup", None)):
                setup(launch["setup"])
        except BaseException as error:
            sys.excepthook(type(error), error, error.__traceback__)
            raise CannotStartError(_summary(error)) from None
        self._function = function

    def run(self, batch: Batch) -> None:
        self.reap_orphans()
        board, append, todo = self.board, batch.values.append, batch.todo
        call: Any = self._stamped if self._timed else self._function
        if self._timed:
            stamp(board)
        while True:
            try:
                for board[OFFSET], value in todo:
                    append(call(value))
                return
            except BaseException as error:
                batch.finish(error=_summary(error), stderr=_traceback(error))

    def _stamped(self, value: Any) -> Any:
        assert self._function is not None
        try:
            return self._function(value)
        finally:
            # Before the offset moves on, so that the next item is never seen with this one's time.
            stamp(self.board)


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:2000]


def _traceback(error: BaseException) -> bytes:
    import traceback

    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))[-20_000:].encode(errors="replace")
