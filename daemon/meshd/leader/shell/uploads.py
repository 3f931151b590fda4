"""Takes in uploads, and decides when one may be removed.

Several jobs can use one object. It is spared while the ledger counts a job that uses it, while a job that
names it is being admitted, and from when a client is told that the store has it until that client's job
comes. A new leader does not know what clients were told: a job that then comes too late is refused with
`unknown_upload`, and is never admitted without its files.
"""

import asyncio
import contextlib
import hashlib
import secrets
from collections import Counter, OrderedDict, deque
from collections.abc import Awaitable, Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from meshd.base.clock import now
from meshd.bus.reader import Reader
from meshd.bus.stream import StreamFullError
from meshd.leader.term import Term
from meshd.store import content
from meshd.store.erasing import erase
from meshd.store.streams import Store
from meshd_protocol import chunks
from meshd_protocol.api import UploadRequest
from meshd_protocol.errors import ErrorCode, MeshdError, invalid, over_limit
from meshd_protocol.files import FileProgress, FileUpload
from meshd_protocol.job import JobDocument
from meshd_protocol.models import validate
from meshd_protocol.units import format_size

_PROMISE_SECONDS = 3600.0
_MOST_PROMISES = 50_000
_MOST_ARRIVING = 1000
_SHA256_LENGTH = 64
_RESUMING_SECONDS = 0.5


@dataclass
class _Arrival:
    size: int
    offset: int = 0
    # The store may hold its next piece already, from an upload under an earlier leader.
    resuming: bool = True
    digest: "hashlib._Hash" = field(default_factory=hashlib.sha256)

    def take(self, piece: bytes) -> None:
        self.digest.update(piece)
        self.offset += len(piece)


class Uploads:
    def __init__(
        self, store: Store, term: Term, submissions: Reader, confirm: Callable[[], Awaitable[object]]
    ) -> None:
        """`confirm` returns after a fenced append, which shows that this daemon still leads."""
        self._store = store
        self._term = term
        self._submissions = submissions
        self._confirm = confirm
        self._arriving: OrderedDict[str, _Arrival] = OrderedDict()
        # By object, how many jobs are expected to name it, and until when.
        self._promises: OrderedDict[str, tuple[int, float]] = OrderedDict()
        self._answered: deque[str] = deque(maxlen=_MOST_ARRIVING)
        self._admitting: Counter[str] = Counter()
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def receive(self, request: object, message_id: str | None) -> dict[str, Any]:
        try:
            if isinstance(request, dict) and request.keys() & {"inputs", "upload"}:
                return await self._receive_inputs(validate(UploadRequest, request))
            return (await self._receive_file(validate(FileUpload, request), message_id)).model_dump()
        except StreamFullError as error:
            # As `unavailable`, it would be repeated in vain.
            raise over_limit(error.message) from None

    async def check(self, document: JobDocument) -> list[int]:
        """Raises unless the store has all that the document names. Returns its input chunks' bounds."""
        sizes: dict[str, int] = {}
        for sha256, place in document.contents.items():
            async with self._lock(sha256):
                size = await content.size_of(self._store, sha256)
            if size is None:
                raise MeshdError(
                    ErrorCode.UNKNOWN_UPLOAD,
                    f"{place} ({sha256[:12]}) was not uploaded, or it has expired; upload it with api.upload",
                )
            sizes[sha256] = size
        self._check_size("send: the files are", sum(sizes.values()))
        if not document.upload:
            return []
        async with self._lock(document.upload):
            subjects = await self._store.objects.subjects(self._store.subjects.object(document.upload, "*"))
        return chunks.bounds_of(subject.rpartition(".")[2] for subject in subjects)

    @contextlib.contextmanager
    def admitting(self, document: JobDocument) -> Iterator[None]:
        """The job has to reach the ledger with no `await` after this ends."""
        named = Counter({*document.contents, *filter(None, [document.upload])})
        self._admitting += named
        try:
            yield
        finally:
            self._admitting -= named
        for token in named:
            jobs, until = self._promises.pop(token, (0, 0))
            if jobs > 1:
                self._promises[token] = jobs - 1, until

    async def purge(self, tokens: Collection[str]) -> None:
        if any(len(token) == _SHA256_LENGTH for token in tokens):
            # A job that the stream has acknowledged may name this content, and so may a newer leader's.
            await self._submissions.catch_up()
            await self._confirm()
        for token in tokens:
            async with self._lock(token):
                promised = self._promises.get(token, (0, 0))[1] > now()
                if not (promised or token in self._admitting or self._term.ledger.owned(token)):
                    await self._remove(token)

    async def _receive_inputs(self, request: UploadRequest) -> dict[str, Any]:
        if request.upload and "offset" not in request.model_fields_set:
            # As 0, it would silently replace the first piece.
            raise invalid("offset: give the number of inputs in this upload's earlier pieces")
        upload = request.upload or secrets.token_hex(8)
        if self._term.ledger.owned(upload):
            raise invalid("upload: a job uses these inputs already, so they cannot change")
        self._promise(upload, jobs=0)
        for chunk in list(chunks.fitted(request.inputs, request.offset)):
            await self._store.blobs.put(
                self._store.inputs_subject(upload, chunk.start, chunk.stop), chunk.data
            )
        return {"upload": upload}

    async def _receive_file(self, request: FileUpload, message_id: str | None) -> FileProgress:
        data = request.data
        sha256 = request.sha256 or hashlib.sha256(data or b"").hexdigest()
        size = len(data or b"") if request.size is None else request.size
        self._check_size("it is", size)
        async with self._lock(sha256):
            stored = None if sha256 in self._arriving else await content.size_of(self._store, sha256)
            if stored is None and data is not None:
                stored = await self._add(sha256, size, request.offset, data)
            self._promise(sha256, jobs=stored is not None and self._is_new(message_id))
            if stored is not None:
                return FileProgress(sha256=sha256, offset=stored, stored=True)
            arrival = self._arriving.get(sha256)
            return FileProgress(sha256=sha256, offset=arrival.offset if arrival else 0, stored=False)

    async def _add(self, sha256: str, size: int, offset: int, data: bytes) -> int | None:
        """Returns the size once the content is whole. A piece out of turn is left out."""
        if offset + len(data) > size:
            raise invalid(f"the piece ends at byte {offset + len(data):,}, and size is {size:,}")
        arrival = self._arriving.pop(sha256, None)
        if arrival is None or arrival.size != size:
            arrival = _Arrival(size)
        try:
            await self._resume(sha256, arrival)
            if not arrival.resuming and offset == arrival.offset and data:
                await self._store.blobs.put(content.piece_subject(self._store, sha256, offset), data)
                arrival.take(data)
            if arrival.offset < size:
                return None
            if arrival.offset > size or arrival.digest.hexdigest() != sha256:
                raise invalid(f"the content has the SHA-256 {arrival.digest.hexdigest()}, not {sha256}")
            await content.seal(self._store, sha256, size)
            return size
        except MeshdError as error:
            # The piece may have been stored although its answer was lost.
            arrival.resuming = True
            if isinstance(error, StreamFullError) or error.code == ErrorCode.INVALID:
                arrival.offset = size
                await self._remove(sha256)
            raise
        finally:
            if arrival.offset < size:
                self._arriving[sha256] = arrival
                if len(self._arriving) > _MOST_ARRIVING:
                    self._arriving.popitem(last=False)

    async def _resume(self, sha256: str, arrival: _Arrival) -> None:
        """Hashes the pieces that are stored already, for a moment. The next request goes on from there."""
        until = now() + _RESUMING_SECONDS
        while arrival.resuming and now() < until:
            subject = content.piece_subject(self._store, sha256, arrival.offset)
            if piece := await self._store.blobs.find(subject):
                arrival.take(piece)
            else:
                arrival.resuming = False

    async def _remove(self, token: str) -> None:
        self._arriving.pop(token, None)
        if len(token) == _SHA256_LENGTH:
            # First, so that a removal that is cut short leaves nothing that looks whole.
            await content.unseal(self._store, token)
        await erase(self._store.objects, self._store.subjects.object(token, ">"))

    def _is_new(self, message_id: str | None) -> bool:
        """A request that is repeated because its answer was lost stands for no second job."""
        if message_id in self._answered:
            return False
        if message_id:
            self._answered.append(message_id)
        return True

    def _promise(self, token: str, *, jobs: int) -> None:
        earlier, until = self._promises.pop(token, (0, 0))
        self._promises[token] = jobs + (earlier if until > now() else 0), now() + _PROMISE_SECONDS
        if len(self._promises) > _MOST_PROMISES:
            self._promises.popitem(last=False)

    def _check_size(self, what: str, size: int) -> None:
        if size > (quota := self._term.job_bytes):
            limit = f"the quota of {format_size(quota)} a job ([limits] job_bytes)"
            raise over_limit(f"{what} {format_size(size)}, over {limit}")

    def _lock(self, token: str) -> asyncio.Lock:
        return self._locks.setdefault(token, asyncio.Lock())
