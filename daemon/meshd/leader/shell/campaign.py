"""One try at becoming the leader: replay the store, then append an epoch behind the fence."""

import asyncio
import contextlib
import gc
import secrets
from collections.abc import Awaitable, Callable, Iterator

from meshd.bus.link import BusError
from meshd.bus.reader import Reader
from meshd.bus.store import Store, read_chunks
from meshd.bus.stream import FENCE, MESSAGE_ID, StoredMessage, Stream
from meshd.collector import uncollected
from meshd.leader.events import Append, Tail
from meshd.leader.machine import Leader
from meshd.leader.replay import JournalMessage, Replay, won
from meshd.leader.term import Setting
from meshd.logs import Logger
from meshd.runner.channel import now
from meshd_protocol import codec
from meshd_protocol.errors import MeshdError
from meshd_protocol.results import ResultBatch


async def campaign(
    store: Store,
    setting: Setting,
    log: Logger,
    *,
    silent_for: float,
    above: int,
    rival_heard: Callable[[], bool],
) -> Leader | None:
    messages: list[StoredMessage] = []
    journal_seq = await _read(store.journal, 0, messages.append)
    replay = Replay(
        JournalMessage(m.seq, m.headers.get(MESSAGE_ID, ""), FENCE in m.headers, m.data) for m in messages
    )
    if replay.skipped:
        log.warning("skipped journal messages that no leader wrote", count=len(replay.skipped))
    if snapshot := replay.snapshot:
        data = await read_chunks(store.snapshots, store.subjects.snapshot(snapshot.name), snapshot.chunks)
        with _building():
            replay.restore(data)

    def fold(message: StoredMessage) -> None:
        replay.fold(message.seq, batch_in(message))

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
    with _building():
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


def batch_in(message: StoredMessage) -> ResultBatch | None:
    try:
        return codec.decode(ResultBatch, message.data)
    except MeshdError:
        return None


@contextlib.contextmanager
def _building() -> Iterator[None]:
    """What is built lasts for the term, so it goes straight to the oldest generation, unscanned."""
    with uncollected():
        yield
        gc.freeze()
        gc.unfreeze()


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
