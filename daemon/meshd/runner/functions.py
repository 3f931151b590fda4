"""Imports a Python function, and calls it in the runner itself for each item or each batch of items.

A call gives what it would give in a fresh process, apart from the state of its modules: its inputs are as
they were submitted, its value is as it was returned, and what it does to the process is undone.
"""

from __future__ import annotations

import marshal
import os
import sys
from itertools import islice

from . import objects
from .channel import EXTRA_ITEMS, GROWTH, OFFSET, UNKNOWN, stamp
from .code_copies import SourceTracker
from .contents import Contents
from .meters import own_peak
from .new_files import NewFiles
from .objects import IMMUTABLE
from .packing import INLINE_BLOB_BYTES, Detailed, exact_snapshot, snapshot
from .process_state import ProcessState, replace_streams
from .programs import CannotStartError, Program

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .batch import Batch

# A call that crashes or times out is nobody's fault yet. Its items start again in calls this much smaller.
_SHRINK_FACTOR = 16
# In a lease with no more calls than this, the process is checked after each, which also sees what compiled
# code has done. Calls in a longer one take microseconds.
_MAX_CHECKED_CALLS = 1000
# There, the cursor names this many calls at a time. After a crash they start again, one by one.
_CURSOR_STEP = 256


class FunctionProgram(Program):
    _function: Callable[[Any], Any] | None = None
    _batch: Batch | None = None

    def prepare(self, launch: dict[str, Any]) -> None:
        self._timed = launch["timed"]
        self._width = launch["batch"]
        if self._function is not None:
            self._state.set_variable("MESHD_JOB", launch["env"]["MESHD_JOB"])
            self._outdated = self._sources.changed
            return
        self._pickled = bool(launch["cloudpickle"])
        self._snapshot = exact_snapshot if self._pickled else snapshot
        objects.fallback_cloudpickle[:] = [launch["cloudpickle"]]
        self._sources: SourceTracker = SourceTracker(launch["import_paths"])
        self._outdated = False
        os.environ.update(launch["env"])
        sys.path[:0] = launch["import_paths"]
        sys.argv[1:] = launch["argv"]
        # Not empty while the process has to be checked after a call.
        self._due: list[bool] = []
        replace_streams(self._offset, self._due)
        self._state: ProcessState = ProcessState(self._due, self._sources)
        self._function = self._loaded = load(launch, self.contents)
        self._state.save()
        self._state.flush()
        self._peak_at_setup = own_peak()
        if launch["outbox"]:
            self.new_files = NewFiles(launch["scratch"], launch["outbox"], moves=True)

    def run(self, batch: Batch) -> None:
        self.reap_orphans()
        self._batch, self._checking = batch, batch.size <= _MAX_CHECKED_CALLS
        marked = self._pickled and dict in set(map(type, batch.order["inputs"] or ()))
        self._function = self._call_with_objects if marked else self._loaded
        if self._outdated or not self._restore():
            # The items go back unstarted, and come to a new runner.
            batch.hand_back_rest()
            batch.retire = True
        elif self._width:
            self._run_batched(batch, self._width)
        else:
            self._run_singly(batch)
        self._batch = None
        self._sources.note()

    def close(self) -> None:
        # The standard streams refer to this object, and outlast the modules that closing a file may need.
        self._function = self._loaded = None  # type: ignore[assignment]

    def _call_with_objects(self, given: Any) -> Any:
        load = self.contents.load
        return self._loaded(list(map(load, given)) if self._width else load(given))

    def _offset(self) -> int:
        """The offset of the item whose call is running."""
        batch = self._batch
        return len(batch.values) if batch and not self._width else self.cursor[OFFSET]

    def _run_singly(self, batch: Batch) -> None:
        """Calls the function once for each item. Every step of the inner loop shows in the benchmarks."""
        cursor, values, due, system = self.cursor, batch.values, self._due, sys
        call: Any = self._stamped if self._timed else self._function
        stdin, stdout, stderr = sys.stdin, sys.stdout, sys.stderr
        step = 1 if self._checking or self._timed or batch.order["start"] > 1 else _CURSOR_STEP
        immutable: type = int
        snapshot = self._snapshot
        if self._timed:
            stamp(cursor)
        while (left := batch.kept - len(values)) > 0:
            cursor[OFFSET], cursor[EXTRA_ITEMS] = len(values), min(step, left) - 1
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
                        elif type(value := snapshot(value)) is Detailed:
                            break
                    values.append(value)
                else:
                    continue
            except BaseException as error:
                self._state.exit_if_forked(error)
                value, details = None, self._failure(error)
            else:
                self._state.exit_if_forked(None)
                value, details = value if type(value) is Detailed else snapshot(value), {}
            self._finish(batch, [value], {**self._after_call(batch, len(values)), **details})

    def _run_batched(self, batch: Batch, width: int) -> None:
        restarts = batch.order["start"] - batch.order["attempt"]
        width = max(1, width // _SHRINK_FACTOR**restarts)
        while taken := list(islice(batch.todo, width)):
            self._call(batch, taken)

    def _call(self, batch: Batch, inputs: list[Any]) -> None:
        """Calls the function with a batch. If it raises, bisects the batch to find the inputs at fault."""
        assert self._function is not None
        count, first = len(inputs), len(batch.values)
        stamp(self.cursor)
        self.cursor[EXTRA_ITEMS] = count - 1
        self.cursor[OFFSET] = first
        # The call may change what it is given, and then raise.
        immutable = IMMUTABLE.issuperset(map(type, inputs))
        given = inputs.copy() if immutable else marshal.loads(marshal.dumps(inputs))
        values, details = [None] * count, {}
        try:
            answer = self._function(given)
            listed = _listed(answer, count, self._snapshot)
        except BaseException as error:
            self._state.exit_if_forked(error)
            details = self._failure(error)
        else:
            self._state.exit_if_forked(None)
            if listed is not None and len(listed) == count:
                values = listed
            else:
                details = {"error": _wrong_answer(answer, listed, count)}
        # Outside the handler, so that the failed call's frames, and the memory that they hold, are freed.
        after = self._after_call(batch, first)
        if count == 1 or "stderr" not in details:
            self._finish(batch, values, {**after, **details})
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
            batch.hand_back_rest()
        if self._timed:
            stamp(self.cursor)
        return details

    def _restore(self) -> bool:
        whole = self._state.restore()
        if self._checking:
            self._due[:] = (True,)
        self.cursor[GROWTH] = own_peak() - self._peak_at_setup if self._checking or self._width else UNKNOWN
        return whole

    def _finish(self, batch: Batch, values: list[Any], details: dict[str, Any]) -> None:
        if not details and Detailed not in map(type, values):
            batch.values.extend(values)
            return
        for value in values:
            own = details
            if type(value) is Detailed:
                blob = (
                    {"pickle": batch.take_blob(value.blob)} if value.blob and "error" not in details else {}
                )
                value, own = value.plain, {**value.details, **blob, **details}
            batch.finish(None if "error" in own else value, **own)

    def _failure(self, error: BaseException) -> dict[str, Any]:
        details = _failure(error)
        blob = objects.dumps_error(error) if self._pickled else None
        return {**details, "pickle": blob} if blob and len(blob) <= INLINE_BLOB_BYTES else details

    def _stamped(self, value: Any) -> Any:
        assert self._function is not None
        try:
            return self._function(value)
        finally:
            # Before the offset moves on, so that the next item is never seen with this one's time.
            stamp(self.cursor)


def _listed(answer: Any, expected: int, snapshot: Callable[[Any], Any]) -> list[Any] | None:
    """A batch's values, or None for what only happens to be iterable. Reads at most one past `expected`."""
    if hasattr(answer, "tolist"):
        answer = answer.tolist()
    if isinstance(answer, (str, bytes, dict, set, frozenset)) or not hasattr(answer, "__iter__"):
        return None
    if not isinstance(answer, (list, tuple)):
        answer = islice(answer, expected + 1)
    return [value if type(value) in IMMUTABLE else snapshot(value) for value in answer]


def _wrong_answer(answer: Any, values: list[Any] | None, expected: int) -> str:
    given = f"a {type(answer).__name__}" if values is None else f"a list of length {len(values):,}"
    fix = "with batch, it must return a list with one value for each input"
    return f"the function returned {given} for a batch of {expected:,}; {fix}"


def _failure(error: BaseException) -> dict[str, Any]:
    import traceback

    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    return {"error": summary(error), "stderr": text[-20_000:].encode(errors="replace")}


def _make_call(call: list[Any]) -> Any:
    function, (arguments, keywords) = call
    return function(*arguments, **keywords)


def load(launch: dict[str, Any], contents: Contents) -> Callable[[Any], Any]:
    """Unpickles the function. Or imports `module:function`, and calls the module's `setup`."""
    name, setup_value = launch["function"], launch["setup"]
    module_name, _, attributes = name.partition(":")
    try:
        if launch["modules"]:
            contents.install(launch["modules"])
        if launch["callable"] or name == objects.CALLS:
            return contents.load(launch["callable"]) if launch["callable"] else _make_call
        __import__(module_name)
        function: Any = sys.modules[module_name]
        setup = getattr(function, "setup", None)
        for attribute in attributes.split("."):
            function = getattr(function, attribute)
        if not callable(function):
            raise TypeError(f"{name} is not callable")
        if setup_value is not None:
            if not callable(setup) or not _takes(setup, setup_value):
                raise TypeError(f"the job gives setup, but {module_name} defines no setup(value)")
            setup(setup_value)
        elif callable(setup) and setup is not function:
            _set_up_without_value(setup, module_name)
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        raise CannotStartError(summary(error)[:300] + _error_location(error)) from None
    return function  # type: ignore[no-any-return]


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:2000]


def _set_up_without_value(setup: Callable[..., object], module_name: str) -> None:
    """Calls `setup` unless it is unrelated: it needs several arguments, or takes none and is imported."""
    if not _takes(setup):
        if _takes(setup, None):
            setup(None)
    elif _takes(setup, None) or getattr(setup, "__module__", None) == module_name:
        setup()


def _takes(function: Callable[..., object], *arguments: object) -> bool:
    import inspect

    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    except ValueError:
        # Compiled code may have no signature to read.
        return len(arguments) == 1
    return True


def _error_location(error: BaseException) -> str:
    """The last line of the user's module that ran. Frames below it are a library's, or the importer's."""
    import traceback

    every = traceback.extract_tb(error.__traceback__)
    frames = [each for each in every if "<" not in each.filename and each.filename != __file__]
    own = [each for each in frames if each.filename == frames[0].filename]
    return f" ({os.path.basename(own[-1].filename)}:{own[-1].lineno} in {own[-1].name})" if own else ""
