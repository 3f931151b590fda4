"""Calls a Python function for each item, or for each batch of items, in the runner itself."""

from __future__ import annotations

import os
import sys
from itertools import islice

from .channel import MATES, OFFSET, stamp
from .programs import CannotStartError, Program
from .sources import Sources

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .batch import Batch

# A call that crashes or times out is nobody's fault yet. Its items start again in calls this much smaller.
_NARROWING = 16


class Functions(Program):
    _function: Callable[[Any], Any] | None = None
    _sources: Sources

    def prepare(self, launch: dict[str, Any]) -> None:
        self._timed = launch["timed"]
        self._width = launch["batch"]
        if self._function is not None:
            os.environ["MESHD_JOB"] = launch["env"]["MESHD_JOB"]
            self._outdated = self._sources.changed
            return
        self._sources, self._outdated = Sources(launch["import_paths"]), False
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
            elif launch["setup"] is not None:
                raise TypeError(f"the job gives setup, but {module_name} defines no setup(value)")
        except BaseException as error:
            sys.excepthook(type(error), error, error.__traceback__)
            raise CannotStartError(_summary(error)[:300] + _place(error)) from None
        self._function = function

    def run(self, batch: Batch) -> None:
        self.reap_orphans()
        if self._outdated:
            # The items go back unstarted, and come to a new runner.
            batch.start_no_more()
            batch.retire = True
        elif self._width:
            self._run_batched(batch, self._width)
        else:
            self._run_singly(batch)
        self._sources.note()

    def _run_singly(self, batch: Batch) -> None:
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

    def _run_batched(self, batch: Batch, width: int) -> None:
        restarts = batch.order["start"] - batch.order["attempt"]
        width = max(1, width // _NARROWING**restarts)
        while taken := list(islice(batch.todo, width)):
            self._call(batch, [value for _, value in taken])

    def _call(self, batch: Batch, inputs: list[Any]) -> None:
        """After an exception each half is called apart, until the inputs that raise it stand alone."""
        assert self._function is not None
        stamp(self.board)
        self.board[MATES] = len(inputs) - 1
        self.board[OFFSET] = len(batch.values)
        try:
            answer = self._function(inputs.copy())
            values = _listed(answer, len(inputs))
        except BaseException as error:
            if len(inputs) == 1:
                batch.finish(error=_summary(error), stderr=_traceback(error))
                return
        else:
            if values is not None and len(values) == len(inputs):
                batch.values.extend(values)
            else:
                wrong = _wrong_answer(answer, values, len(inputs))
                for _ in inputs:
                    batch.finish(error=wrong)
            return
        # Outside the handler, so that the failed call's frames, and the memory that they hold, are freed.
        half = len(inputs) // 2
        self._call(batch, inputs[:half])
        self._call(batch, inputs[half:])

    def _stamped(self, value: Any) -> Any:
        assert self._function is not None
        try:
            return self._function(value)
        finally:
            # Before the offset moves on, so that the next item is never seen with this one's time.
            stamp(self.board)


def _listed(answer: Any, expected: int) -> list[Any] | None:
    """None for what only happens to be iterable. An endless generator is read just past `expected`."""
    if hasattr(answer, "tolist"):
        answer = answer.tolist()
    if isinstance(answer, (str, bytes, dict, set, frozenset)) or not hasattr(answer, "__iter__"):
        return None
    return list(answer if isinstance(answer, (list, tuple)) else islice(answer, expected + 1))


def _wrong_answer(answer: Any, values: list[Any] | None, expected: int) -> str:
    given = f"a {type(answer).__name__}" if values is None else f"a list of length {len(values):,}"
    return (
        f"the function returned {given} for a batch of {expected:,}; "
        "with batch, it must return a list with one value for each input"
    )


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:2000]


def _place(error: BaseException) -> str:
    """The last line of the user's module that ran. Frames below it are a library's, or the importer's."""
    import traceback

    frames = [each for each in traceback.extract_tb(error.__traceback__)[1:] if "<" not in each.filename]
    own = [each for each in frames if each.filename == frames[0].filename]
    return f" ({os.path.basename(own[-1].filename)}:{own[-1].lineno} in {own[-1].name})" if own else ""


def _traceback(error: BaseException) -> bytes:
    import traceback

    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))[-20_000:].encode(errors="replace")
