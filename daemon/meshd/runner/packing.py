"""Turns what items return into messages for the daemon, each of a bounded size.

A value is first copied into plain data. A report is then pickled, since the standard library has no
msgpack. Where the interpreter does have msgpack, a long run of values is packed in blocks as it will be
stored, so that the daemon never looks at a value. That is only a short cut: the stored result is the same.
"""

from __future__ import annotations

import os
import sys
from functools import lru_cache, partial

from . import objects
from .channel import TooLargeError, frame
from .objects import IMMUTABLE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

# Each takes a byte at least, so no value with more can be stored.
_MAX_PARTS = 40 << 20
_SCALARS: list[tuple[Any, Any]] = [
    (str, str.__str__),
    (int, int),
    (float, float),
    ((bytes, bytearray, memoryview), bytes),
    (os.PathLike, os.fspath),
]
BLOCK_VALUES = 2048
# The daemon does nothing else while it stores one message, and it may be the leader.
_MAX_MESSAGE_BYTES = 8 << 20
# Several times what an item may store, since a pickle can be that much larger than msgpack.
_MAX_UNDIVIDED_BYTES = 128 << 20
_SPLIT_PARTS = 16
_MAX_PLAIN_BYTES = 32 << 20
# A larger blob is stored apart from its batch.
INLINE_BLOB_BYTES = 192 << 10


class Detailed:
    """Stands for a value that gives its item details: an error, or the pieces of a blob."""

    def __init__(self, plain: Any, error: Exception | None = None, blob: list[Any] | None = None) -> None:
        self.plain = plain
        self.details = {"error": f"its value cannot be sent: {error}"} if error else {}
        self.blob = blob


def snapshot(value: Any) -> Any:
    """Copies a value into plain data before the next call can change it, or returns a `Detailed`."""
    try:
        return _plain(value, [_MAX_PARTS])
    except Exception as error:
        return Detailed(None, error)


def exact_snapshot(value: Any) -> Any:
    """Like `snapshot`, but what would lose its types is pickled too."""
    if objects.is_plain(value, _MAX_PLAIN_BYTES):
        return snapshot(value)
    try:
        blob = objects.dumps(value)
    except Exception as error:
        return Detailed(None, error)
    if sum(map(len, blob)) > INLINE_BLOB_BYTES or type(plain := snapshot(value)) is Detailed:
        plain = f"<pickled {type(value).__module__}.{type(value).__qualname__}>"
    return Detailed(plain, blob=blob)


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


def blocks_of(values: list[Any], max_bytes: int) -> list[bytes] | None:
    """Packs each `BLOCK_VALUES` values in msgpack, one after another. None if they have to be pickled."""
    blocks = []
    try:
        if len(values) < BLOCK_VALUES or not (make_packer := _packer()):
            return None
        # A new one, since a packer keeps the largest buffer that it has needed.
        packer = make_packer()
        for start in range(0, len(values), BLOCK_VALUES):
            block = values[start : start + BLOCK_VALUES]
            blocks.append(packer.pack(block)[len(packer.pack_array_header(len(block))) :])
            if (max_bytes := max_bytes - len(blocks[-1])) < 0:
                return None
    except Exception:
        return None
    return blocks


@lru_cache(maxsize=None)
def _packer() -> Any:
    # A program that uses msgpack itself may have patched it, or may return its extension types.
    if "msgpack" in sys.modules:
        return None
    try:
        from msgpack._cmsgpack import Packer
    except ImportError:
        return None
    return partial(Packer, use_bin_type=True, unicode_errors="surrogatepass")


def messages(report: dict[str, Any], *, divisible: bool) -> Iterator[bytes]:
    """Frames a report, in parts if it is large."""
    # A lease is sized by the items before it, so one whose values are suddenly large can hold gigabytes.
    count = len(report["values"])
    divisible = divisible and count > 1
    try:
        data = _framed(report, _MAX_MESSAGE_BYTES if divisible else _MAX_UNDIVIDED_BYTES)
    except TooLargeError:
        if divisible:
            step = -(-count // _SPLIT_PARTS)
            for start in range(0, count, step):
                yield from messages(_part(report, start, min(count, start + step)), divisible=True)
            return
        error = f"its value cannot be stored: the call returned over {_MAX_UNDIVIDED_BYTES >> 20} MiB"
        details = {at: {"error": error} for at in range(count)}
        data = _framed({**report, "values": [None] * count, "details": details}, _MAX_UNDIVIDED_BYTES)
    yield data


def _part(report: dict[str, Any], start: int, stop: int) -> dict[str, Any]:
    count = len(report["values"])
    return {
        **report,
        "first": report["first"] + start,
        "values": report["values"][start:stop],
        "details": {at - start: each for at, each in report["details"].items() if start <= at < stop},
        "seconds": report["seconds"] * (stop - start) / count,
        "cpu_seconds": report["cpu_seconds"] * (stop - start) / count,
        "done": report["done"] and stop == count,
    }


def _framed(report: dict[str, Any], max_bytes: int) -> bytes:
    values = report["values"]
    blocks = blocks_of(values, max_bytes)
    message = {**report, "count": len(values), "values": [] if blocks else values, "blocks": blocks}
    return frame(message, max_bytes)
