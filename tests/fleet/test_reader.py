"""The stream reader against a real server."""

import asyncio

import pytest

from meshd.bus.link import Link
from meshd.bus.stream import Reader
from meshd.config.bus import BusSettings
from meshd.store.streams import Store, erase
from meshd_protocol.subjects import Subjects


@pytest.mark.parametrize("followed", [False, True], ids=["the last result", "one that another follows"])
def test_no_result_is_missed_while_another_job_is_being_forgotten(fleet, followed):
    """On nats-server 2.9, a consumer now and then passes over a message that is appended during a purge."""
    settings, subjects = BusSettings(servers=[fleet.url]), Subjects()
    stored, read = [], []

    async def keep(message):
        read.append(message.seq)

    async def race():
        links = [Link(settings), Link(settings)]
        for link in links:
            await link.open()
        member, leader = (Store(link, subjects, link) for link in links)
        await leader.ensure(settings)
        reader = Reader(leader.results, 0, keep)
        reading = asyncio.create_task(reader.run())

        async def append(job):
            stored.append((await member.results.append(subjects.results(str(job)), b"result")).seq)

        try:
            for job in range(300):
                await asyncio.gather(erase(leader.results, subjects.results(str(job - 1))), append(job))
                if followed:
                    await append(job)
                await asyncio.wait_for(reader.reach(stored[-1]), 20)
        finally:
            reading.cancel()
            for link in links:
                await link.close()

    asyncio.run(race())
    assert read == stored
