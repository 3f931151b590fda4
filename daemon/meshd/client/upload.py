"""Uploads content to the store under its hash, a piece at a time, and only as far as the store lacks it."""

import asyncio
import hashlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from meshd.client.connection import Connection
from meshd_protocol.errors import ErrorCode, MeshdError, invalid
from meshd_protocol.files import PIECE_BYTES, FileProgress
from meshd_protocol.limits import KIB, MIB
from meshd_protocol.models import validate
from meshd_protocol.units import format_size

_NOTIFY_BYTES = 100 * MIB
# How often a file is read from its start again, as it is when a new leader first checks the stored pieces.
_MAX_RESTARTS = 20
_PIECE_SECONDS, _MIN_PIECE_BYTES = 1.0, 8 * KIB


@dataclass(frozen=True, eq=False)
class Content:
    """One entry of `send`, without its hash. Its pieces can be read any number of times."""

    entry: dict[str, Any]
    pieces: Callable[[], Iterator[bytes]]


class Blob(NamedTuple):
    """Bytes to upload for a job's calls. One that is `kept` stays for as long as the job does."""

    sha256: str
    data: bytes
    kept: bool = False


async def upload_blob(connection: Connection, blob: Blob) -> None:
    await upload(connection, in_memory("an object", blob.data), blob.sha256, len(blob.data))


def in_memory(name: str, data: bytes) -> Content:
    starts = range(0, len(data), PIECE_BYTES)
    return Content({"path": name}, lambda: (data[at : at + PIECE_BYTES] for at in starts))


async def hash_of(content: Content) -> tuple[str, int]:
    digest, size, pieces = hashlib.sha256(), 0, content.pieces()
    while piece := await asyncio.to_thread(next, pieces, b""):
        digest.update(piece)
        size += len(piece)
    return digest.hexdigest(), size


def _next_piece_bytes(size: int, seconds: float) -> int:
    """The next piece's size. One that takes the link much longer would be taken for a dead connection."""
    if seconds > _PIECE_SECONDS:
        return max(size // 2, _MIN_PIECE_BYTES)
    return min(4 * size, PIECE_BYTES) if seconds < _PIECE_SECONDS / 8 else size


async def upload(connection: Connection, content: Content, sha256: str, size: int) -> bool:
    """Uploads one object, and returns whether the store lacked it. The leader names each next byte."""
    name = repr(content.entry["path"][:200])

    async def offer(**piece: object) -> FileProgress:
        try:
            request = {"sha256": sha256, "size": size, **piece}
            answer = await connection.call("upload", request, following=True)
        except MeshdError as error:
            cause = "it changed while it was being sent; " if error.code == ErrorCode.INVALID else ""
            raise MeshdError(error.code, f"send: {name}: {cause}{error}") from None
        return validate(FileProgress, answer)

    progress = await (offer() if size else offer(data=b""))
    if progress.stored:
        return False
    if size - progress.offset >= _NOTIFY_BYTES:
        connection.notify(f"uploading {name} ({format_size(size)})")
    for _ in range(_MAX_RESTARTS):
        start, pieces = 0, content.pieces()
        while not progress.stored and progress.offset >= start:
            piece = await asyncio.to_thread(next, pieces, b"")
            if not piece:
                raise invalid(f"send: {name}: it changed while it was being sent")
            while not progress.stored and start <= progress.offset < start + len(piece):
                at, began = progress.offset - start, time.monotonic()
                progress = await offer(offset=progress.offset, data=piece[at : at + connection.piece_bytes])
                connection.piece_bytes = _next_piece_bytes(connection.piece_bytes, time.monotonic() - began)
            start += len(piece)
        if progress.stored:
            return True
    raise MeshdError(ErrorCode.UNAVAILABLE, f"send: {name}: the upload was cut short {_MAX_RESTARTS} times")
