"""Receives uploads and writes them to the store. `handlers/objects.py` decides how long they stay."""

import asyncio
import hashlib
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from cachetools import LRUCache

from meshd.base.clock import now
from meshd.bus.stream import StreamFullError
from meshd.leader.events import BeginUpload, UploadEnded
from meshd.store import objects
from meshd.store.streams import Store, erase
from meshd_protocol import chunks, codec
from meshd_protocol.api import UploadRequest
from meshd_protocol.errors import ErrorCode, MeshdError, invalid, over_limit
from meshd_protocol.files import FileProgress, FileUpload
from meshd_protocol.models import validate
from meshd_protocol.people import content_token, inputs_token

_MAX_PARTIAL_FILES = 1000
_SHA256_LENGTH = 64
_RESUMING_SECONDS = 0.5


@dataclass
class _PartialFile:
    size: int
    offset: int = 0
    # The store may hold its next piece already, from an upload under an earlier leader.
    resuming: bool = True
    digest: "hashlib._Hash" = field(default_factory=hashlib.sha256)

    def take(self, piece: bytes) -> None:
        self.digest.update(piece)
        self.offset += len(piece)


@dataclass(eq=False)
class Uploads:
    _store: Store
    _ask: Callable[[BeginUpload, None, str | None], Awaitable[object]]
    _feed: Callable[[UploadEnded], None]

    def __post_init__(self) -> None:
        self._partial = LRUCache[str, _PartialFile](_MAX_PARTIAL_FILES)
        # Two clients can send the same file at once.
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def receive(self, data: bytes, message_id: str | None, caller: str | None) -> dict[str, Any]:
        request = codec.load(data)
        try:
            if isinstance(request, dict) and request.keys() & {"inputs", "upload"}:
                return await self._receive_inputs(validate(UploadRequest, request), len(data), caller)
            return (await self._receive_file(validate(FileUpload, request), message_id, caller)).model_dump()
        except StreamFullError as error:
            # As `unavailable`, it would be repeated in vain.
            raise over_limit(error.message) from None

    async def delete(self, token: str) -> None:
        self._partial.pop(token, None)
        if len(token) == _SHA256_LENGTH:
            # First, so that a deletion that is cut short leaves nothing that looks whole.
            await objects.unseal(self._store, token)
        await erase(self._store.objects, self._store.subjects.object(token, ">"))

    async def _receive_inputs(self, request: UploadRequest, size: int, caller: str | None) -> dict[str, Any]:
        if request.upload and "offset" not in request.model_fields_set:
            # As 0, it would silently replace the first piece.
            raise invalid("offset: give the number of inputs in this upload's earlier pieces")
        store, upload = self._store, request.upload or secrets.token_hex(8)
        token = inputs_token(caller, upload)
        await self._ask(BeginUpload(token, added=size), None, caller)
        try:
            for chunk in list(chunks.fitted(request.inputs, request.offset)):
                await store.blobs.put(store.inputs_subject(token, chunk.start, chunk.stop), chunk.data)
        finally:
            self._feed(UploadEnded(token))
        return {"upload": upload}

    async def _receive_file(
        self, request: FileUpload, message_id: str | None, caller: str | None
    ) -> FileProgress:
        data, stored = request.data, None
        sha256 = request.sha256 or hashlib.sha256(data or b"").hexdigest()
        size = len(data or b"") if request.size is None else request.size
        token = content_token(caller, sha256)
        await self._ask(BeginUpload(token, size), None, caller)
        try:
            async with self._locks.setdefault(token, asyncio.Lock()):
                stored = None if token in self._partial else await objects.size_of(self._store, token)
                if stored is None and data is not None:
                    stored = await self._add_piece(token, sha256, size, request.offset, data)
        finally:
            self._feed(UploadEnded(token, stored is not None, message_id))
        if stored is not None:
            return FileProgress(sha256=sha256, offset=stored, stored=True)
        file = self._partial.get(token)
        return FileProgress(sha256=sha256, offset=file.offset if file else 0, stored=False)

    async def _add_piece(self, token: str, sha256: str, size: int, offset: int, data: bytes) -> int | None:
        """Stores a piece, unless it is out of turn. Returns the size once the content is whole."""
        if offset + len(data) > size:
            raise invalid(f"the piece ends at byte {offset + len(data):,}, and size is {size:,}")
        file = self._partial.pop(token, None)
        if file is None or file.size != size:
            file = _PartialFile(size)
        try:
            await self._resume(token, file)
            if not file.resuming and offset == file.offset and data:
                await self._store.blobs.put(objects.piece_subject(self._store, token, offset), data)
                file.take(data)
            if file.offset < size:
                return None
            if file.offset > size or file.digest.hexdigest() != sha256:
                raise invalid(f"the content has the SHA-256 {file.digest.hexdigest()}, not {sha256}")
            await objects.seal(self._store, token, size)
            return size
        except MeshdError as error:
            # The piece may have been stored although its answer was lost.
            file.resuming = True
            if isinstance(error, StreamFullError) or error.code == ErrorCode.INVALID:
                file.offset = size
                await self.delete(token)
            raise
        finally:
            if file.offset < size:
                self._partial[token] = file

    async def _resume(self, token: str, file: _PartialFile) -> None:
        """Hashes the pieces that are stored already, for a moment. The next request goes on from there."""
        until = now() + _RESUMING_SECONDS
        while file.resuming and now() < until:
            if piece := await self._store.blobs.find(objects.piece_subject(self._store, token, file.offset)):
                file.take(piece)
            else:
                file.resuming = False
