"""Splits a long input list into chunks that each fit a message."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from meshd_protocol import codec, limits
from meshd_protocol.errors import invalid, over_limit
from meshd_protocol.units import format_size

_TARGET_BYTES = 256 * limits.KIB
_MAX_CHUNK_INPUTS = 32_768


class Chunk(NamedTuple):
    start: int
    stop: int
    data: bytes


class AppendedChunk(NamedTuple):
    """Some inputs of a job that is `open`. They are one object under the job's token, or else `data`."""

    start: int
    stop: int
    name: str
    size: int
    # The tokens of the uploads that they name.
    contents: tuple[str, ...] = ()
    data: bytes = b""


def chunk_name(start: int, stop: int) -> str:
    return f"{start}-{stop}"


def cut(inputs: Iterable[Any], start: int = 0) -> Iterator[Chunk]:
    """Pack `inputs` a chunk at a time, so that a long generator is never held whole."""
    rest, count = iter(inputs), 64
    while True:
        taken, data = codec.pack_as_read(islice(rest, count))
        if not taken:
            return
        if len(data) <= limits.INPUT_BYTES:
            yield Chunk(start, start + taken, data)
        else:
            yield from fitted(codec.unpack(data), start)
        start += taken
        count = max(1, min(_MAX_CHUNK_INPUTS, taken * _TARGET_BYTES // len(data)))


def fitted(values: list[Any], start: int) -> Iterator[Chunk]:
    data = codec.pack(values)
    if len(data) <= limits.INPUT_BYTES:
        yield Chunk(start, start + len(values), data)
    elif len(values) == 1:
        size, limit = format_size(len(data)), format_size(limits.INPUT_BYTES)
        raise over_limit(f"input {start} is {size}, over the limit of {limit}")
    else:
        half = len(values) // 2
        yield from fitted(values[:half], start)
        yield from fitted(values[half:], start + half)


def bounds_of(names: Iterable[str]) -> list[int]:
    """Return where an upload's chunks begin and end, from their names. They must be contiguous from 0."""
    pairs = (name.partition("-")[::2] for name in names)
    bounds = [0]
    for start, stop in sorted((int(a), int(b)) for a, b in pairs if a.isdecimal() and b.isdecimal()):
        if start != bounds[-1]:
            raise invalid(f"upload: a chunk ends at input {bounds[-1]} and the next begins at {start}")
        bounds.append(stop)
    if len(bounds) == 1:
        raise invalid("upload: no inputs were uploaded under that id, or they have expired")
    if len(bounds) - 1 > limits.INPUT_CHUNKS:
        raise over_limit(f"upload: the inputs take more than the limit of {limits.INPUT_CHUNKS:,} chunks")
    return bounds
