"""One try at becoming the leader: replay the store, then append an epoch behind the fence."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import islice

from meshd.base.clock import now
from meshd.base.garbage import building
from meshd.base.logs import Logger
from meshd.bus.link import BusError
from meshd.bus.reader import Reader
from meshd.bus.stream import FENCE, MESSAGE_ID, StoredMessage, Stream
from meshd.leader.durable.replay import JournalMessage, Replay, UnreadableStoreError, won
from meshd.leader.events import Append, Tail
from meshd.leader.machine import Leader
from meshd.leader.term import Setting
from meshd.store.streams import Store
from meshd_protocol import codec
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.journal import Snapshotted
from meshd_protocol.results import ResultBatch

_DECODED_AT_ONCE = 500


@dataclass(frozen=True)
class Reading:
    """The store as far as it has been replayed. It holds for as long as the journal ends in `tail`."""

    replay: Replay
    journal_seq: int
    tail: Tail

    def fold(self, message: StoredMessage) -> None:
        self.replay.fold(message.seq, batch_in(message.data))


async def read_ahead(store: Store) -> Reading | None:
    """Does the slow part of a campaign while the leader may yet speak. It changes nothing in the store."""
    try:
        reading = await _read_journal(store)
        await _read(store.results, reading.replay.start_of_results(), reading.fold)
        records = iter(list(reading.replay.ledger.open.values()))
        while some := list(islice(records, _DECODED_AT_ONCE)):
            with building():
                for record in some:
                    _ = record.document
            await asyncio.sleep(0)
    except (MeshdError, UnreadableStoreError):
        # The campaign meets the same fault, and reports it.
        return None
    return reading


async def campaign(
    store: Store,
    setting: Setting,
    log: Logger,
    *,
    reading: Reading | None,
    silent_for: float,
    above: int,
    rival_heard: Callable[[], bool],
) -> Leader | None:
    if reading is None or await inspect(store) != reading.tail:
        reading = await _read_journal(store)
    replay, journal_seq, fold = reading.replay, reading.journal_seq, reading.fold
    if replay.skipped:
        log.warning("skipped journal messages that no leader wrote", count=len(replay.skipped))
    results = await _read(store.results, replay.start_of_results(), fold)
    submissions = await store.submissions.last_seq()
    if rival_heard():
        return None
    epoch, bid = replay.bid(
        setting.me,
        secrets.token_hex(6),
        above=above,
        journal_seq=journal_seq,
        results=results,
        submissions=submissions,
    )
    if not await append(store, bid) and not won(bid, await inspect(store)):
        return None
    # The last leader may have shown clients any result that was stored before it was deposed.
    await _read(store.results, replay.ledger.results_seq, fold)
    tail = Tail(bid.after + 1, bid.id)
    with building():
        return Leader(setting, epoch, replay.ledger, tail, now(), silent_for=silent_for, debt=replay.debt)


async def append(store: Store, entry: Append) -> bool:
    try:
        ack = await store.journal.append(store.subjects.journal, entry.data, id=entry.id, after=entry.after)
    except BusError:
        return False
    return ack.seq == entry.after + 1 and not ack.duplicate


async def inspect(store: Store) -> Tail | None:
    try:
        last = await store.journal.last_on(store.subjects.journal)
    except BusError:
        return None
    return Tail(last.seq, last.headers.get(MESSAGE_ID, "")) if last else Tail(0, "")


def batch_in(data: bytes) -> ResultBatch | None:
    try:
        return codec.decode(ResultBatch, data)
    except MeshdError:
        return None


async def _read_journal(store: Store) -> Reading:
    stored: list[StoredMessage] = []
    journal_seq = await _read(store.journal, 0, stored.append)
    messages = [
        JournalMessage(m.seq, m.headers.get(MESSAGE_ID, ""), FENCE in m.headers, m.data) for m in stored
    ]
    replay = Replay(messages)
    if snapshot := replay.snapshot:
        data, *parts = await _read_snapshot(store, snapshot, journal_seq)
        with building():
            replay.restore(data, parts)
    return Reading(replay, journal_seq, Tail(journal_seq, messages[-1].id if messages else ""))


async def _read_snapshot(store: Store, snapshot: Snapshotted, journal_seq: int) -> list[bytes]:
    named = [(snapshot.name, snapshot.chunks), *((part.name, part.chunks) for part in snapshot.parts)]
    try:
        return [
            await store.snapshot_blobs.get_whole(store.subjects.snapshot(name), chunks)
            for name, chunks in named
        ]
    except MeshdError as error:
        # If the journal has moved, a leader has replaced the snapshot meanwhile.
        if error.code != ErrorCode.RESULTS_LOST or await store.journal.last_seq() != journal_seq:
            raise
        # Never done unasked: a replica that is only behind would then cost the fleet all of its jobs.
        raise UnreadableStoreError(
            f"the job table is missing: {error}. Restore the bus's storage, or give up the earlier jobs "
            f"with `nats stream rm {store.journal.name}` while the daemons are stopped"
        ) from None


async def _read(stream: Stream, after: int, handle: Callable[[StoredMessage], None]) -> int:
    """Hands over what the stream holds after `after`, and returns its last sequence."""

    async def awaitable(message: StoredMessage) -> None:
        handle(message)

    if (last := await stream.last_seq()) <= after:
        return last
    reader = Reader(stream, after, awaitable)
    return max(await _alongside(reader.run(), reader.catch_up()), reader.position)


async def _alongside(background: Awaitable[None], work: Awaitable[int]) -> int:
    endless, task = asyncio.ensure_future(background), asyncio.ensure_future(work)
    try:
        await asyncio.wait([endless, task], return_when=asyncio.FIRST_COMPLETED)
        if endless.done():
            endless.result()
        return task.result()
    finally:
        endless.cancel()
        task.cancel()
