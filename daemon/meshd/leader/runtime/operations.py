"""Performs the leader's operations on the real store. `events.py` says what each one gives."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable

from meshd.base.logs import Logger
from meshd.bus.link import BusError
from meshd.bus.stream import (
    FENCE,
    MESSAGE_ID,
    REQUEST_ID,
    JetStreamError,
    Reader,
    StoredMessage,
    Stream,
    StreamFullError,
)
from meshd.leader import events
from meshd.leader.log.replay import JournalMessage
from meshd.leader.log.writer import Append, Inspect, JournalTail
from meshd.leader.loop import Replayed, replay_store
from meshd.leader.runtime.results import batch_in
from meshd.store import objects
from meshd.store.streams import Store, erase
from meshd_protocol import codec
from meshd_protocol.errors import ErrorCode, MeshdError, invalid, over_limit
from meshd_protocol.files import OwnFiles
from meshd_protocol.limits import MIB
from meshd_protocol.models import validate

# On a stored submission, the job that it retries.
RETRIES = "Meshd-Retries"
_LOOKUPS_AT_ONCE = 64


async def perform(store: Store, log: Logger, operation: events.Operation) -> object:  # noqa: C901
    """Performs any operation that needs nothing but the store."""
    match operation:
        case Append():
            return await _append(store, operation)
        case Inspect():
            return await _inspect(store)
        case events.StoreSubmission():
            return await _store_submission(store, operation)
        case events.NewPassword():
            return secrets.token_hex(24)
        case events.StoreInputs():
            return await _store_inputs(store, operation)
        case events.StoreChunks():
            await _store_chunks(store, operation)
            return None
        case events.FindUploads():
            return await _find_uploads(store, operation)
        case events.ReadOwnFiles():
            return await _read_own_files(store, operation)
        case events.SaveSnapshot():
            return await _save_snapshot(store, log, operation)
        case events.ListStore():
            return await _tokens_in(store.results), await _tokens_in(store.objects)
        case events.ReadJournal():
            return await _read_journal(store)
        case events.ReadSnapshot():
            return await _read_snapshot(store, operation)
        case events.ReadResults(after, fold):
            return await _read(store.results, after, lambda each: fold(each.seq, batch_in(each.data)))
        case events.CountSubmissions():
            return await store.submissions.last_seq()
    raise AssertionError(operation)


async def replayed(store: Store, log: Logger) -> Replayed:
    """Rebuilds the ledger from the store, outside a campaign."""
    steps, result = replay_store(), None
    try:
        while True:
            result = await perform(store, log, steps.send(result))
    except StopIteration as end:
        whole: Replayed = end.value
        return whole


async def compact(store: Store, operation: events.Compact | events.Trim) -> None:
    subjects = store.subjects
    if isinstance(operation, events.Compact):
        # An entry from before an election must not outlast that election's.
        await erase(store.journal, below=operation.journal, in_order=True)
        await erase(store.submissions, below=operation.submissions)
        for name in operation.snapshots:
            await erase(store.snapshots, f"{subjects.snapshot(name)}.*")
    else:
        await erase(store.results, subjects.results(operation.token), below=operation.through_seq + 1)
        for name in operation.objects:
            await erase(store.objects, subjects.object(operation.token, name, ">"))


async def _append(store: Store, entry: Append) -> bool:
    try:
        ack = await store.journal.append(store.subjects.journal, entry.data, id=entry.id, after=entry.after)
    except BusError:
        return False
    return ack.seq == entry.after + 1 and not ack.duplicate


async def _inspect(store: Store) -> JournalTail | None:
    try:
        last = await store.journal.last_on(store.subjects.journal)
    except BusError:
        return None
    return JournalTail(last.seq, last.headers.get(MESSAGE_ID, "")) if last else JournalTail(0, "")


async def _store_submission(store: Store, submission: events.StoreSubmission) -> int:
    subjects, message_id = store.subjects, submission.message_id
    headers = {RETRIES: submission.retry_of} if submission.retry_of else {}
    if submission.caller:
        subjects = subjects.sent_by(submission.caller)
        # The stream would take one person's message id for another's. The leader tells them apart.
        headers, message_id = headers | ({REQUEST_ID: message_id} if message_id else {}), None
    return (
        await store.submissions.append(subjects.submit, submission.data, id=message_id, headers=headers)
    ).seq


async def _store_inputs(store: Store, operation: events.StoreInputs) -> str:
    upload = secrets.token_hex(8)
    try:
        for chunk in operation.chunks:
            await store.blobs.put(store.inputs_subject(upload, chunk.start, chunk.stop), chunk.data)
    except StreamFullError as error:
        # As `unavailable`, it would be tried again, and hold up every later job.
        raise over_limit(error.message) from None
    return upload


async def _store_chunks(store: Store, operation: events.StoreChunks) -> None:
    try:
        for name, data in operation.named.items():
            await store.blobs.put(store.subjects.object(operation.token, name, "0"), data)
    except StreamFullError as error:
        raise over_limit(error.message) from None


async def _find_uploads(store: Store, operation: events.FindUploads) -> tuple[dict[str, int], list[str]]:
    sizes: dict[str, int] = {}
    for start in range(0, len(operation.contents), _LOOKUPS_AT_ONCE):
        tokens = operation.contents[start : start + _LOOKUPS_AT_ONCE]
        found = await asyncio.gather(*(objects.size_of(store, token) for token in tokens))
        sizes |= {token: size for token, size in zip(tokens, found, strict=True) if size is not None}
    if not operation.upload:
        return sizes, []
    subjects = await store.objects.subjects(store.subjects.object(operation.upload, "*"))
    return sizes, [subject.rpartition(".")[2] for subject in subjects]


async def _read_own_files(store: Store, operation: events.ReadOwnFiles) -> dict[str, str]:
    data = bytearray()
    while len(data) < operation.size:
        data += await store.blobs.get(objects.piece_subject(store, operation.token, len(data)))
    try:
        listed = await asyncio.to_thread(lambda: validate(OwnFiles, codec.load(bytes(data))))
    except MeshdError as error:
        raise invalid(f"send_each: {error}") from None
    every = (entry for entries in listed.files.values() for entry in entries)
    return {entry.sha256: f"send_each: the content of {entry.path[:200]!r}" for entry in every}


async def _save_snapshot(store: Store, log: Logger, snapshot: events.SaveSnapshot) -> events.SnapshotOutcome:
    whole, refused, present = False, False, frozenset[str]()
    try:
        await store.widen(store.snapshots, sum(map(len, snapshot.blobs.values())) + MIB)
        for name, data in snapshot.blobs.items():
            await store.snapshot_blobs.put_whole(store.subjects.snapshot(name), data)
        whole = True
    except BusError as error:
        refused = isinstance(error, StreamFullError | JetStreamError)
        log.warning("could not save a snapshot", why=error.message)
    with contextlib.suppress(BusError):
        present = await _tokens_in(store.snapshots)
    return events.SnapshotOutcome(whole, refused, present)


async def _tokens_in(stream: Stream) -> frozenset[str]:
    """Lists the tokens after `<fleet>.store.<kind>`, less any wildcard, which would purge everyone's."""
    return frozenset(subject.split(".")[3] for subject in await stream.subjects(stream.subject)) - {"*", ">"}


async def _read_journal(store: Store) -> tuple[list[JournalMessage], int]:
    stored: list[StoredMessage] = []
    last = await _read(store.journal, 0, stored.append)
    read = [JournalMessage(m.seq, m.headers.get(MESSAGE_ID, ""), FENCE in m.headers, m.data) for m in stored]
    return read, last


async def _read_snapshot(store: Store, operation: events.ReadSnapshot) -> list[bytes]:
    snapshot = operation.snapshot
    named = [(snapshot.name, snapshot.chunks), *((part.name, part.chunks) for part in snapshot.parts)]
    try:
        read, subject = store.snapshot_blobs.get_whole, store.subjects.snapshot
        return [await read(subject(name), chunks) for name, chunks in named]
    except MeshdError as error:
        # If the journal has moved, a leader has replaced the snapshot meanwhile.
        if error.code != ErrorCode.RESULTS_LOST or await store.journal.last_seq() != operation.journal_seq:
            raise
        # Never done unasked: a replica that is only behind would then cost the fleet all of its jobs.
        raise MeshdError(
            error.code,
            f"the job table is missing: {error}. Restore the bus's storage, or give up the earlier jobs "
            f"with `nats stream rm {store.journal.name}` while the daemons are stopped",
        ) from None


async def _read(stream: Stream, after: int, handle: Callable[[StoredMessage], None]) -> int:
    """Hands over what the stream holds after `after`, and returns its last sequence."""

    async def awaitable(message: StoredMessage) -> None:
        handle(message)

    if (last := await stream.last_seq()) <= after:
        return last
    reader = Reader(stream, after, awaitable)
    try:
        async with asyncio.TaskGroup() as tasks:
            reading = tasks.create_task(reader.run())
            last = await reader.catch_up()
            reading.cancel()
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
    return max(last, reader.position)
