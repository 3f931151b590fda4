"""How a runner and its daemon talk: pickled plain data on a socket, and a board in shared memory.

The board says which item the runner is on. It survives the runner, so a crash is laid on that item alone.
"""

from __future__ import annotations

import io
import pickle
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

HEADER_BYTES = 8
BOARD_BYTES = 24
# The board's words: the offset of the current item in its lease, when that item began, and how many of
# the items after it are in the same call.
OFFSET, BEGAN, MATES = 0, 1, 2
IDLE, SETTING_UP = -1, -2

_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


def now() -> float:
    """Monotonic, the same in every process, and counting the time that the machine slept."""
    return time.clock_gettime(_CLOCK)


def stamp(board: memoryview) -> None:
    board[BEGAN] = int(now() * 1e6)


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        # Called only for what is not a plain built-in value, so plain data pays nothing.
        raise TypeError(f"a {type(value).__name__} cannot be sent")


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # A runner holds the user's code. It must not be able to run any in the daemon.
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def frame(message: object) -> bytes:
    buffer = io.BytesIO()
    buffer.write(bytes(HEADER_BYTES))
    pickler = _PlainPickler(buffer, protocol=4)
    pickler.dump(message)
    size = buffer.tell() - HEADER_BYTES
    buffer.seek(0)
    buffer.write(size.to_bytes(HEADER_BYTES, "big"))
    return buffer.getvalue()


def unframe(payload: bytes | memoryview) -> Any:
    return _PlainUnpickler(io.BytesIO(payload)).load()
