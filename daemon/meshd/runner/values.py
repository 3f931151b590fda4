"""Copies what a call returns into plain data, before the next call can change it."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# These need no copy.
IMMUTABLE = frozenset((type(None), bool, int, float, str, bytes))
# Each takes a byte at least, so no value with more can be stored.
_MAX_PARTS = 40 << 20
_SCALARS: list[tuple[Any, Any]] = [
    (str, str.__str__),
    (int, int),
    (float, float),
    ((bytes, bytearray, memoryview), bytes),
    (os.PathLike, os.fspath),
]


class Unsendable:
    """Stands for a value that fails its item."""

    def __init__(self, cause: Exception) -> None:
        self.error = f"its value cannot be sent: {cause}"


def snapshot(value: Any) -> Any:
    try:
        return _plain(value, [_MAX_PARTS])
    except Exception as error:
        return Unsendable(error)


def _plain(value: Any, parts_left: list[int]) -> Any:
    if type(value) in IMMUTABLE:
        return value
    if isinstance(value, (list, tuple, dict, set, frozenset, range)):
        parts_left[0] -= len(value)
        if parts_left[0] < 0:
            raise ValueError("it has too many parts to be stored")
        flat = IMMUTABLE.issuperset(map(type, value))
        if not isinstance(value, dict):
            return tuple(value) if flat else tuple([_plain(part, parts_left) for part in value])
        if flat and IMMUTABLE.issuperset(map(type, value.values())):
            return dict(value)
        return {_plain(key, parts_left): _plain(part, parts_left) for key, part in value.items()}
    for kind, plain in _SCALARS:
        if isinstance(value, kind):
            return plain(value)
    if hasattr(value, "tolist"):
        return _plain(value.tolist(), parts_left)
    raise TypeError(f"it holds a {type(value).__name__}; return numbers, text, bytes, lists or dicts")
