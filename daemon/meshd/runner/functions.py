"""Calls a Python function for each item, or for each batch of items, in the runner itself.

A call gives what it would give in a fresh process, apart from the state of its modules: its inputs are as
they were submitted, its value is as it was returned, and what it does to the process is undone.
"""

from __future__ import annotations

import marshal
import os
import sys
from itertools import islice

from .channel import GROWTH, MATES, OFFSET, UNKNOWN, stamp
from .loading import load, summary
from .memory import own_peak
from .new_files import NewFiles
from .printing import replace_streams
from .process_state import ProcessState
from .programs import Program
from .sources import Sources
from .values import IMMUTABLE, Unsendable, snapshot

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .batch import Batch

# A call that crashes or times out is nobody's fault yet. Its items start again in calls this much smaller.
_NARROWING = 16
# In a lease with no more calls than this, the process is checked after each, which also sees what compiled
# code has done. Calls in a longer one take microseconds.
_CHECKED_CALLS = 1000
# There, the board names this many calls at a time. After a crash they start again, one by one.
_STRETCH = 256


class Functions(Program):
    _function: Callable[[Any], Any] | None = None
    _batch: Batch | None = None

    def prepare(self, launch: dict[str, Any]) -> None:
        self._timed = launch["timed"]
        self._width = launch["batch"]
        if self._function is not None:
            self._state.set_variable("MESHD_JOB", launch["env"]["MESHD_JOB"])
            self._outdated = self._sources.changed
            return
        self._sources: Sources = Sources(launch["import_paths"])
        self._outdated = False
        os.environ.update(launch["env"])
        sys.path[:0] = launch["import_paths"]
        sys.argv[1:] = launch["argv"]
        # Not empty while the process has to be checked after a call.
        self._due: list[bool] = []
        replace_streams(self._offset, self._due)
        self._state: ProcessState = ProcessState(self._due, self._sources)
        self._function = load(launch["function"], launch["setup"])
        self._state.save()
        self._state.flush()
        self._peak_at_setup = own_peak()
        if launch["outbox"]:
            self.new_files = NewFiles(launch["scratch"], launch["outbox"], moves=True)

    def run(self, batch: Batch) -> None:
        self.reap_orphans()
        self._batch, self._checking = batch, batch.size <= _CHECKED_CALLS
        if self._outdated or not self._restore():
            # The items go back unstarted, and come to a new runner.
            batch.start_no_more()
            batch.retire = True
        elif self._width:
            self._run_batched(batch, self._width)
        else:
            self._run_singly(batch)
        self._batch = None
        self._sources.note()

    def close(self) -> None:
        # The standard streams refer to this object, and outlast the modules that closing a file may need.
        self._function = None

    def _offset(self) -> int:
        """That of the item whose call is running."""
        batch = self._batch
        return len(batch.values) if batch and not self._width else self.board[OFFSET]

    def _run_singly(self, batch: Batch) -> None:
        """The inner loop is all that a trivial call pays, so every step in it shows in the benchmarks."""
        board, values, due, system = self.board, batch.values, self._due, sys
        call: Any = self._stamped if self._timed else self._function
        stdin, stdout, stderr = sys.stdin, sys.stdout, sys.stderr
        step = 1 if self._checking or self._timed or batch.order["start"] > 1 else _STRETCH
        immutable: type = int
        if self._timed:
            stamp(board)
        while (left := batch.kept - len(values)) > 0:
            board[OFFSET], board[MATES] = len(values), min(step, left) - 1
            try:
                for value in islice(batch.todo, step):
                    value = call(value)
                    if (
                        due
                        or system.stdout is not stdout
                        or system.stderr is not stderr
                        or system.stdin is not stdin
                    ):
                        break
                    if type(value) is not immutable:
                        if type(value) in IMMUTABLE:
                            immutable = type(value)
                        elif type(value := snapshot(value)) is Unsendable:
                            break
                    values.append(value)
                else:
                    continue
            except BaseException as error:
                self._state.leave_if_forked(error)
                value, details = None, _failure(error)
            else:
                self._state.leave_if_forked(None)
                value, details = value if type(value) is Unsendable else snapshot(value), {}
            self._finish(batch, [value], {**self._after_call(batch, len(values)), **details})

    def _run_batched(self, batch: Batch, width: int) -> None:
        restarts = batch.order["start"] - batch.order["attempt"]
        width = max(1, width // _NARROWING**restarts)
        while taken := list(islice(batch.todo, width)):
            self._call(batch, taken)

    def _call(self, batch: Batch, inputs: list[Any]) -> None:
        """After an exception each half is called apart, until the inputs that raise it stand alone."""
        assert self._function is not None
        count, first = len(inputs), len(batch.values)
        stamp(self.board)
        self.board[MATES] = count - 1
        self.board[OFFSET] = first
        # The call may change what it is given, and then raise.
        given = (
            inputs.copy() if IMMUTABLE.issuperset(map(type, inputs)) else marshal.loads(marshal.dumps(inputs))
        )
        values, details = [None] * count, {}
        try:
            answer = self._function(given)
            listed = _listed(answer, count)
        except BaseException as error:
            self._state.leave_if_forked(error)
            details = _failure(error)
        else:
            self._state.leave_if_forked(None)
            if listed is not None and len(listed) == count:
                values = listed
            else:
                details = {"error": _wrong_answer(answer, listed, count)}
        # Outside the handler, so that the failed call's frames, and the memory that they hold, are freed.
        aftermath = self._after_call(batch, first)
        if count == 1 or "stderr" not in details:
            self._finish(batch, values, {**aftermath, **details})
            return
        if self.new_files:
            self.new_files.discard(first)
        for half in (inputs[: count // 2], inputs[count // 2 :]):
            if batch.retire:
                # Its runner dies on a call of several items, and they start again in smaller calls.
                os._exit(1)
            self._call(batch, half)

    def _after_call(self, batch: Batch, offset: int) -> dict[str, Any]:
        """Readies the process for the next call. Returns what to add to the details of this one's items."""
        details: dict[str, Any] = {}
        try:
            self._state.flush()
        except OSError as error:
            details["error"] = f"what it wrote to an open file cannot be flushed: {error}"
            batch.retire = True
        if self.new_files and (self._state.wrote or self.new_files.due):
            details.update(self.take_new_files(offset))
        self._state.wrote = False
        batch.retire |= not self._restore()
        if batch.retire:
            batch.start_no_more()
        if self._timed:
            stamp(self.board)
        return details

    def _restore(self) -> bool:
        whole = self._state.restore()
        if self._checking:
            self._due[:] = (True,)
        self.board[GROWTH] = own_peak() - self._peak_at_setup if self._checking or self._width else UNKNOWN
        return whole

    def _finish(self, batch: Batch, values: list[Any], details: dict[str, Any]) -> None:
        if not details and Unsendable not in map(type, values):
            batch.values.extend(values)
            return
        for value in values:
            own = {"error": value.error, **details} if type(value) is Unsendable else details
            batch.finish(None if "error" in own else value, **own)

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
    if not isinstance(answer, (list, tuple)):
        answer = islice(answer, expected + 1)
    return [value if type(value) in IMMUTABLE else snapshot(value) for value in answer]


def _wrong_answer(answer: Any, values: list[Any] | None, expected: int) -> str:
    given = f"a {type(answer).__name__}" if values is None else f"a list of length {len(values):,}"
    return (
        f"the function returned {given} for a batch of {expected:,}; "
        "with batch, it must return a list with one value for each input"
    )


def _failure(error: BaseException) -> dict[str, Any]:
    import traceback

    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    told = "".join(traceback.format_exception(type(error), error, frames))
    return {"error": summary(error), "stderr": told[-20_000:].encode(errors="replace")}
