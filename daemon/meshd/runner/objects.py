"""Python objects between a client and a runner, which both use this module. No daemon looks inside them.

Plain data travels as it is. Anything else is pickled into a *blob*: a header, the pickle, and then its large
buffers, which are read where they lie. In an input, a dict with one of the `MARKS` stands for a blob.
"""

from __future__ import annotations

import os
import pickle
import struct
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# A blob itself; the SHA-256 of an uploaded one; a function and its arguments, each marked in turn.
PICKLE, STORED, CALL = MARKS = ("$pickle", "$stored", "$call")
# Beside the first two, the SHA-256 of the caller's own modules that the blob needs.
MODULES = "modules"
# The `function` of a job whose inputs are calls.
CALLS = "meshd:call"
IMMUTABLE = frozenset((type(None), bool, int, float, str, bytes))
_NUMBERS = IMMUTABLE - {str, bytes}
_MAX_DEPTH = 32
# The Python version that its code needs, or zeros; the number of buffers.
_HEADER = struct.Struct("<BBH")
_MIN_BUFFER_BYTES, _MAX_BUFFERS, _ALIGNMENT = 1 << 16, 0xFFFF, 64

# Where a runner finds the daemon's cloudpickle, if its own environment has none.
fallback_cloudpickle: list[str] = []
# Set by a runner: loads what `Client.put` has sent, by its mark.
load_mark: list[Callable[[dict[str, Any]], Any]] = []


def is_plain(value: Any, max_bytes: int) -> bool:
    """Whether msgpack gives it back with every type as it is, in about that much room."""
    return _room_left(value, max_bytes, _MAX_DEPTH) >= 0


def _room_left(value: Any, room: int, depth: int) -> int:
    kind = type(value)
    if kind in _NUMBERS:
        return room - 9
    if kind is bytes or kind is str:
        return room - 5 - len(value) * (1 if kind is bytes or value.isascii() else 4)
    if kind is dict and IMMUTABLE.issuperset(map(type, value)) and value.keys().isdisjoint(MARKS):
        value = [*value, *value.values()]
    elif kind is not list:
        return -1
    if _NUMBERS.issuperset(map(type, value)):
        return room - 9 * len(value)
    for part in value:
        room = _room_left(part, room, depth - 1) if depth else -1
        if room < 0:
            break
    return room


def dumps(value: Any) -> list[Any]:
    """The pieces of a value's blob. Its buffers are not copied, so use them before the value can change."""
    buffers: list[memoryview] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if small := view.nbytes < _MIN_BUFFER_BYTES or len(buffers) == _MAX_BUFFERS:
            return small
        buffers.append(view)
        return False

    data = _cloudpickle().dumps(value, protocol=5, buffer_callback=in_band)
    version = sys.version_info[:2] if b"_make_function" in data else (0, 0)
    header = _HEADER.pack(*version, len(buffers))
    if not buffers:
        return [header, data]
    pieces: list[Any] = [header + struct.pack(f"<{len(buffers) + 1}Q", *map(len, (data, *buffers))), data]
    end = len(pieces[0]) + len(data)
    for view in buffers:
        pieces += bytes(-end % _ALIGNMENT), view
        end += -end % _ALIGNMENT + len(view)
    return pieces


def loads(blob: Any) -> Any:
    """Loads a blob. Its arrays use the blob's memory, or a copy if that cannot be written to."""
    major, minor, count = _HEADER.unpack_from(blob)
    if major and (major, minor) != sys.version_info[:2]:
        here = "{}.{}".format(*sys.version_info)
        raise pickle.UnpicklingError(f"code from Python {major}.{minor} cannot run on Python {here}")
    _cloudpickle()
    view, start = memoryview(blob), _HEADER.size
    if not count:
        return pickle.loads(view[start:])
    if view.readonly:
        view = memoryview(bytearray(view))
    first, *sizes = struct.unpack_from(f"<{count + 1}Q", view, start)
    start += 8 * (count + 1)
    data, end, buffers = view[start : start + first], start + first, []
    for size in sizes:
        end += -end % _ALIGNMENT + size
        buffers.append(view[end - size : end])
    return pickle.loads(data, buffers=buffers)


def dumps_error(error: BaseException) -> bytes | None:
    """An exception's blob. One whose constructor needs other arguments than its `args` is made without it."""
    for form in (error, _Unconstructed(error)):
        try:
            blob = b"".join(dumps(form))
            if str(loads(blob)) == str(error) or form is not error:
                return blob
        except Exception:
            continue
    return None


class _Unconstructed:
    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return make_error, (type(self._error), self._error.args, vars(self._error))


def make_error(kind: Any, arguments: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
    error = kind.__new__(kind)
    error.args = arguments
    vars(error).update(attributes)
    return error


def load_put(mark: dict[str, Any]) -> Any:
    if not load_mark:
        raise pickle.UnpicklingError("what `put` has sent can be opened only by an item")
    return load_mark[0](mark)


def _cloudpickle() -> Any:
    if "cloudpickle" not in sys.modules:
        from importlib import import_module, util

        if util.find_spec("cloudpickle") or not fallback_cloudpickle:
            return import_module("cloudpickle")
        spec: Any = util.spec_from_file_location(
            "cloudpickle", os.path.join(fallback_cloudpickle[0], "__init__.py")
        )
        sys.modules["cloudpickle"] = util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["cloudpickle"])
    return sys.modules["cloudpickle"]


# Pickles name these functions, and this module has another name in a runner than in a client.
make_error.__module__ = load_put.__module__ = "_meshd_objects"
sys.modules["_meshd_objects"] = sys.modules[__name__]
