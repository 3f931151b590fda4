"""nats-server 2.9 miscounts after a restart if a replicated stream has refused a message. So none may."""

import asyncio
import json
import re
from contextlib import asynccontextmanager, suppress

import pytest

from meshd.bus.link import BulkLink, BusError, Link
from meshd.bus.stream import StreamFullError
from meshd.config.bus import BusSettings
from meshd.store.blobs import pieces_of
from meshd.store.streams import Store, erase
from meshd_protocol.subjects import Subjects
from tests.fleet.faults.workload import TIMINGS

pytestmark = pytest.mark.thorough


@asynccontextmanager
async def store_of(fleet):
    settings = BusSettings(servers=fleet.url.split(","), replicas=3)
    await (link := Link(settings)).open()
    store = Store(link, Subjects(), BulkLink(settings, link))
    try:
        await store.blobs.repeated(lambda: store.ensure(settings))
        yield store
    finally:
        await store.bulk.close()
        await link.close()


async def end_after_a_restart(fleet, store, stream):
    """The stream's last sequence, before and after every server is killed."""
    before = await stream.last_seq()
    for server in fleet.servers:
        server.kill()
    for server in fleet.servers:
        server.start()
    # It is applied after all that the servers replay.
    ack = await store.blobs.repeated(lambda: stream.append(re.sub("[*>]", "x", stream.listens_on[0]), b""))
    return before, ack.seq - 1


def test_a_chunk_whose_answer_is_lost_is_stored_once_and_stays_deleted(make_fleet):
    fleet = make_fleet(servers=3)

    async def scenario():
        async with store_of(fleet) as store:
            exchange, lost = store.bulk.exchange, []

            async def lossy(subject, *rest, **options):
                answer = await exchange(subject, *rest, **options)
                if subject.endswith("blob.0") and not lost:
                    lost.append(subject)
                    raise BusError("the answer was lost")
                return answer

            await store.objects.append(store.subjects.object("first"), b"")
            store.bulk.exchange = lossy
            await store.blobs.write(store.subjects.object("blob"), pieces_of(b"data"), lambda _: None)
            await store.objects.append(store.subjects.object("last"), b"")
            await erase(store.objects)
            return len(lost), await end_after_a_restart(fleet, store, store.objects)

    assert asyncio.run(scenario()) == (1, (3, 3))


def test_a_full_stream_keeps_its_numbers(make_fleet):
    fleet = make_fleet(servers=3)

    async def scenario():
        async with store_of(fleet) as store:
            config = (await store.results.info())["config"]
            await store.results.call("STREAM.UPDATE", config | {"max_bytes": 1 << 20})
            for _ in range(15):
                with suppress(StreamFullError):
                    await store.results.append(store.subjects.results("job"), bytes(100_000))
            await erase(store.results)
            return await end_after_a_restart(fleet, store, store.results)

    before, after = asyncio.run(scenario())
    assert 8 <= before == after <= 10


def test_a_repeated_submission_is_one_job_and_takes_no_other_jobs_id(make_fleet):
    fleet = make_fleet(servers=3, timings=TIMINGS | {"journal_patience": 10})
    fleet.start("a")

    async def scenario():
        async with store_of(fleet) as store:

            async def submit(name):
                data, headers = json.dumps({"command": ["true"], "name": name}), {"Nats-Msg-Id": name}
                answer = await store.link.request("meshd.api.submit", data.encode(), headers=headers)
                return json.loads(answer)["job"]

            ids = [await submit(name) for name in ("one", "two", "two", "three")]
            await erase(store.submissions)
            return ids, await end_after_a_restart(fleet, store, store.submissions)

    (one, two, again, three), (before, after) = asyncio.run(scenario())
    assert (two, before) == (again, after)
    assert [fleet.status(job)["name"] for job in (one, two, three)] == ["one", "two", "three"]
