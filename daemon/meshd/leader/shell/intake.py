"""Turns a stored submission into the record that admits or rejects it."""

import secrets
from functools import lru_cache

from meshd.bus.link import BusError
from meshd.bus.stream import StoredMessage, StreamFullError
from meshd.leader.shell.uploads import Uploads
from meshd.store.streams import Store
from meshd_protocol import chunks, codec
from meshd_protocol.errors import MeshdError
from meshd_protocol.job import JobDocument, parse_job
from meshd_protocol.journal import Admitted
from meshd_protocol.limits import KIB

# Longer inputs go to the object store, since the document travels in every lease.
_INLINE_BYTES = 4 * KIB


@lru_cache(maxsize=1)
def submitted_job(data: bytes) -> JobDocument:
    """What `api.submit` has just checked is the next thing to come from the stream."""
    return parse_job(codec.load(data))


async def admission(store: Store, uploads: Uploads, message: StoredMessage) -> Admitted:
    """Raises BusError when the store is out of reach, which is no fault of the job's."""
    base = Admitted(job=message.seq, token=secrets.token_hex(8), submitted_at=message.time)
    try:
        document = submitted_job(message.data)
        with uploads.admitting(document):
            bounds = await uploads.check(document)
            if len(codec.pack(document.inputs)) > _INLINE_BYTES:
                document, bounds = await _with_inputs_stored(store, document)
    except MeshdError as error:
        if isinstance(error, BusError) and not isinstance(error, StreamFullError):
            raise
        return base.model_copy(update={"rejected": error.message})
    return base.model_copy(
        update={
            "spec": document.packed(),
            "total": bounds[-1] if bounds else document.total,
            "upload": document.upload,
            "chunks": bounds,
            "sent": sorted(document.contents),
            "key": document.idempotency_key,
        }
    )


async def _with_inputs_stored(store: Store, document: JobDocument) -> tuple[JobDocument, list[int]]:
    upload, pieces = secrets.token_hex(8), list(chunks.cut(document.inputs or ()))
    for chunk in pieces:
        await store.blobs.put(store.inputs_subject(upload, chunk.start, chunk.stop), chunk.data)
    bounds = [0, *(chunk.stop for chunk in pieces)]
    return document.model_copy(update={"inputs": None, "upload": upload}), bounds
