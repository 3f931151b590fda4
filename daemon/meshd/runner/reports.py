"""Turns a report into messages of a bounded size, whatever its items have returned.

A lease is sized by the items before it, so one whose values are suddenly large can hold gigabytes.
"""

from __future__ import annotations

from .channel import TooLargeError, frame
from .packing import blocks_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

# The daemon does nothing else while it stores one message, and it may be the leader.
_MESSAGE_BYTES = 8 << 20
# Several times what an item may store, since a pickle can be that much larger than msgpack.
_UNDIVIDED_BYTES = 128 << 20
_PARTS = 16


def messages(report: dict[str, Any], *, divisible: bool) -> Iterator[bytes]:
    count = len(report["values"])
    divisible = divisible and count > 1
    try:
        data = _framed(report, _MESSAGE_BYTES if divisible else _UNDIVIDED_BYTES)
    except TooLargeError:
        if divisible:
            step = -(-count // _PARTS)
            for start in range(0, count, step):
                yield from messages(_part(report, start, min(count, start + step)), divisible=True)
            return
        error = f"its value cannot be stored: the call returned over {_UNDIVIDED_BYTES >> 20} MiB"
        details = {at: {"error": error} for at in range(count)}
        data = _framed({**report, "values": [None] * count, "details": details}, _UNDIVIDED_BYTES)
    yield data


def _part(report: dict[str, Any], start: int, stop: int) -> dict[str, Any]:
    count = len(report["values"])
    return {
        **report,
        "first": report["first"] + start,
        "values": report["values"][start:stop],
        "details": {at - start: each for at, each in report["details"].items() if start <= at < stop},
        "seconds": report["seconds"] * (stop - start) / count,
        "done": report["done"] and stop == count,
    }


def _framed(report: dict[str, Any], most: int) -> bytes:
    values = report["values"]
    blocks = blocks_of(values, most)
    message = {**report, "count": len(values), "values": [] if blocks else values, "blocks": blocks}
    return frame(message, most)
