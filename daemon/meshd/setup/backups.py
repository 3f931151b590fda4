"""`meshd backup` and `meshd restore`.

A backup is what a new leader would find if the last had died as the journal was copied. Each stream is copied
after those that name its messages, and the leader deletes nothing meanwhile.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Callable
from pathlib import Path

from meshd.base.logs import make_logger
from meshd.client.connection import Connection, Patience
from meshd.client.discovery import Address
from meshd.leader.handlers.backups import HOLD_SECONDS
from meshd.leader.log.replay import UnreadableStoreError
from meshd.leader.log.writer import Append, entry_id
from meshd.leader.loop import Replayed
from meshd.leader.runtime import operations
from meshd.setup import backup_file
from meshd.setup.access import await_leader, open_store
from meshd.store.streams import Store, listen_on
from meshd_protocol import codec
from meshd_protocol.errors import ErrorCode, MeshdError, forbidden, invalid
from meshd_protocol.journal import Change, Entry, PersonChanged, Record, Restored
from meshd_protocol.membership import MemberLogins
from meshd_protocol.messages import Incarnation
from meshd_protocol.models import WireModel
from meshd_protocol.people import Person

Say = Callable[[str], None]
_RESTORE = "meshd restore"
_BACKUP_TRIES = 3


class _HoldLostError(Exception):
    """The leader has changed, so something may have been deleted."""


class _Kept(WireModel):
    """What a fleet keeps of its own when a backup is restored into it."""

    logins: MemberLogins
    people: list[Person]
    replicas: int


async def back_up(address: Address, path: Path, say: Say) -> None:
    backup_file.check_new(path)
    leader = Connection(address, Patience(first_contact=30), say)
    try:
        await leader.open()
        for _ in range(_BACKUP_TRIES):
            with contextlib.suppress(_HoldLostError):
                return await _copy(address, leader, path)
            say("the leader changed during the backup; starting again")
    finally:
        await leader.close()
    raise MeshdError(ErrorCode.UNAVAILABLE, "the leader keeps changing; see `meshd doctor`, and try again")


async def _copy(address: Address, leader: Connection, path: Path) -> None:
    request = {"backup": secrets.token_hex(8), "keep": "everything"}
    await leader.call("backup", request)
    broken = False

    async def renew() -> None:
        nonlocal broken
        broken |= not (await leader.call("backup", request))["renewed"]

    async def keep_renewing() -> None:
        while True:
            await asyncio.sleep(HOLD_SECONDS / 6)
            with contextlib.suppress(MeshdError):
                await renew()

    renewing = asyncio.create_task(keep_renewing())
    try:
        async with open_store(address) as store:
            with backup_file.writing(path, address.fleet) as backup:
                for stream in store.streams:
                    await backup.add(stream)
                    if stream is store.snapshots:
                        request["keep"] = "data"
                    await renew()
                    if broken:
                        raise _HoldLostError
    finally:
        renewing.cancel()
        # The hold also ends by itself.
        with contextlib.suppress(MeshdError, TimeoutError):
            await asyncio.wait_for(leader.call("backup", request | {"keep": "nothing"}), 2)


async def restore(address: Address, path: Path, say: Say) -> int:
    """Puts a backup into a fleet that has no jobs. Returns how many it has then."""
    await _require_daemons_login(address, say)
    async with open_store(address) as store:
        manifest = backup_file.verified(path, store)
        kept = await _close_empty(store, address)
        try:
            await backup_file.replace_streams(store, path, manifest, kept.replicas)
            count = await _reopen_with(store, kept)
        except MeshdError as error:
            # If this fails too, the store stays closed, and the next try carries on.
            with contextlib.suppress(MeshdError):
                await store.make_streams(kept.replicas)
                await _reopen_with(store, kept)
            raise MeshdError(error.code, f"nothing was restored: {error.message}") from None
    await await_leader(address)
    return count


async def _require_daemons_login(address: Address, say: Say) -> None:
    """A person's requests to the store would only time out. Nobody may lead, if a restore was cut short."""
    leader, person = Connection(address, Patience(first_contact=0), say), None
    with contextlib.suppress(MeshdError):
        person = (await leader.call("whoami", {}))["user"]
    await leader.close()
    if person:
        raise forbidden("restore needs a member's own login; use sudo on a member")


async def _close_empty(store: Store, address: Address) -> _Kept:
    """Closes the store, if it has no jobs, and notes in it what has to outlive its streams."""
    if (command := await store.closed_for()) not in (None, _RESTORE):
        raise invalid(f"the store is closed for `{command}`; finish that first")
    if command and (note := await store.notice.last_on(store.notice.subject)):
        return codec.decode(_Kept, note.data)
    if not command:
        await store.ensure(address.bus)
        await _kept_if_empty(store, address)
    await store.close(_RESTORE)
    try:
        # Again, now that no job can come.
        kept = await _kept_if_empty(store, address)
    except MeshdError:
        await store.reopen()
        raise
    await store.notice.append(store.notice.subject, codec.encode(kept))
    return kept


async def _kept_if_empty(store: Store, address: Address) -> _Kept:
    ledger = (await _replay(store)).replay.complete()
    if count := len(ledger.ids) + max(0, await store.submissions.last_seq() - ledger.submissions_seq):
        jobs = f"this fleet has {count:,} job{'s' if count > 1 else ''}, which a restore would replace"
        raise invalid(f"{jobs}; restore into a new fleet, or `meshd forget` them first")
    # Invitations expire by a clock that is about to be replaced.
    logins = ledger.member_logins.model_copy(update={"invitations": {}})
    return _Kept(
        logins=logins, people=list(ledger.people.values()), replicas=await store.replicas(address.bus)
    )


async def _reopen_with(store: Store, kept: _Kept) -> int:
    """Leads for one epoch, to record what is kept. Returns the number of jobs."""
    replayed = await _replay(store)
    ledger, me = replayed.replay.ledger, Incarnation(name=_RESTORE, id=secrets.token_hex(8), start=1)
    ends = {"results": replayed.results_seq, "submissions": await store.submissions.last_seq()}
    epoch, elected = replayed.replay.bid(me, me.id, above=0, journal_seq=replayed.tail.seq, **ends)
    changes: list[Change] = [Restored(logins=kept.logins)]
    changes += (PersonChanged(person=each) for each in kept.people if each.name not in ledger.people)
    records = [Record(at=ledger.results_seq, clock=ledger.clock, change=each) for each in changes]
    seq = elected.tail.seq
    entry = Append(seq, entry_id(epoch, seq + 1), codec.encode(Entry(epoch=epoch, records=records)))
    await listen_on(store.journal, store.journal.listens_on)
    for each in (elected, entry):
        await store.journal.append(store.subjects.journal, each.data, id=each.id, after=each.after)
    await store.reopen()
    return len(ledger.ids)


async def _replay(store: Store) -> Replayed:
    try:
        return await operations.replayed(store, make_logger("error", "text"))
    except UnreadableStoreError as error:
        raise invalid(str(error)) from None
