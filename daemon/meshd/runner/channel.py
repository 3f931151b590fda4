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
BOARD_BYTES = 40
# The board's words: the offset of the current item in its lease, when that item began, how many of the items
# after it may be running in its place, while the last report is made how many items have run, and by how many
# bytes earlier calls have raised the runner's peak memory.
OFFSET, BEGAN, MATES, REPORTING, GROWTH = 0, 1, 2, 3, 4
UNKNOWN = 2**62
IDLE, SETTING_UP = -1, -2

_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


def now() -> float:
    """Monotonic, the same in every process, and counting the time that the machine slept."""
    return time.clock_gettime(_CLOCK)


def stamp(board: memoryview) -> None:
    board[BEGAN] = int(now() * 1e6)


class TooLargeError(Exception):
    pass


class _Buffer(io.BytesIO):
    most = float("inf")

    def write(self, data: Any, /) -> int:
        if self.tell() + len(data) > self.most:
            raise TooLargeError
        return super().write(data)


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        # Called only for what is not a plain built-in value, so plain data pays nothing.
        raise TypeError(f"a {type(value).__name__} cannot be sent")


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # A runner holds the user's code. It must not be able to run any in the daemon.
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def frame(message: object, most: float = _Buffer.most) -> bytes:
    """Raises `TooLargeError` as soon as it is over `most` bytes."""
    buffer = _Buffer()
    buffer.most = most
    buffer.write(bytes(HEADER_BYTES))
    pickler = _PlainPickler(buffer, protocol=4)
    # An object that is there twice is stored twice in the end, so it has to count twice here.
    pickler.fast = True
    pickler.dump(message)
    size = buffer.tell() - HEADER_BYTES
    buffer.seek(0)
    buffer.write(size.to_bytes(HEADER_BYTES, "big"))
    return buffer.getvalue()


def unframe(payload: bytes | memoryview) -> Any:
    return _PlainUnpickler(io.BytesIO(payload)).load()
