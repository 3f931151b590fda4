"""Removes messages from a stream."""

import asyncio
import contextlib
import json
import secrets
from collections.abc import Iterable

from meshd.bus.link import BusError, BusMessage
from meshd.bus.reader import parse_delivery
from meshd.bus.stream import JetStreamError, Stream

_DELETES_IN_FLIGHT, _MAX_LISTED = 8, 256
_ALREADY_GONE = (10043, 10057)
_LISTING_SECONDS = 5


async def erase(
    stream: Stream, pattern: str | None = None, *, below: int | None = None, in_order: bool = False
) -> None:
    """Delete the messages whose subject matches `pattern` and whose sequence is under `below`.

    If it fails, some are gone: with `in_order`, the oldest.
    """
    # To the server, a purge below 1 is a purge of everything.
    if below is not None and below <= 1:
        return
    if not stream.link.clustered:
        request = {"filter": pattern, "seq": below}
        await stream.call("STREAM.PURGE", {key: value for key, value in request.items() if value}, timeout=10)
        return
    # A cluster's messages are deleted one by one. A server before 2.9.21 that restarts replays a purge from
    # its log as a purge of all that the stream then held, and no client can tell a cluster's versions.
    state = (await stream.info(pattern and {"subjects_filter": pattern}))["state"]
    first, stop = max(state["first_seq"], 1), min(below or 2**63, state["last_seq"] + 1)
    concurrency = 1 if in_order else _DELETES_IN_FLIGHT
    if pattern is None:
        await _delete(stream, range(first, stop), concurrency)
    elif state.get("subjects"):
        while seqs := [seq for seq in await _list_sequences(stream, pattern, first) if seq < stop]:
            await _delete(stream, seqs, concurrency)
            first = seqs[-1] + 1


async def _delete(stream: Stream, seqs: Iterable[int], concurrency: int) -> None:
    waiting = iter(seqs)

    async def delete_some() -> None:
        for seq in waiting:
            try:
                await stream.call("STREAM.MSG.DELETE", {"seq": seq, "no_erase": True})
            except JetStreamError as error:
                if error.number not in _ALREADY_GONE:
                    raise

    outcomes = await asyncio.gather(*(delete_some() for _ in range(concurrency)), return_exceptions=True)
    if error := next(filter(None, outcomes), None):
        raise error


async def _list_sequences(stream: Stream, pattern: str, first: int) -> list[int]:
    """List some matching sequences from `first` on. Only a consumer gives them without their data."""
    link, name, inbox = stream.link, secrets.token_hex(8), stream.link.new_inbox()
    consumer = await stream.make_consumer(name, first, filter_subject=pattern, headers_only=True)
    seqs: list[int] = []
    count, done = min(consumer["num_pending"], _MAX_LISTED), asyncio.Event()

    def add(message: BusMessage) -> None:
        if message.reply:
            seqs.append(parse_delivery(message)[1].seq)
        if len(seqs) == count or not message.reply:
            done.set()

    with contextlib.ExitStack() as stack:
        stack.callback(stream.drop_consumer, name)
        stack.callback(link.subscribe(inbox, add))
        if count:
            stream.pull(name, json.dumps({"batch": count, "no_wait": True}).encode(), inbox)
            try:
                await asyncio.wait_for(done.wait(), _LISTING_SECONDS)
            except TimeoutError:
                raise BusError(f"the {stream.role} stream did not list its messages") from None
    return seqs
