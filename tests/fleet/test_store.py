"""The store's streams against real servers."""

import asyncio
import os

import pytest

from meshd.bus.link import BusError, Link
from meshd.config.bus import BusSettings
from meshd.store.copies import deliver_chunk
from meshd.store.streams import Store
from meshd_protocol.errors import MeshdError
from meshd_protocol.subjects import Subjects
from tests.fleet.harness import PATIENCE, Fleet


async def patiently(attempt):
    async with asyncio.timeout(PATIENCE):
        while True:
            try:
                return await attempt()
            except BusError:
                await asyncio.sleep(0.1)


def test_objects_are_read_directly_from_one_replica_and_never_from_several(tmp_path):
    data = os.urandom(1_200_000)

    async def check(urls):
        link = Link(BusSettings(servers=urls))
        await patiently(link.open)
        store = Store(link, Subjects(), link)
        objects, prefix = store.objects, store.subjects.object("t", "o")
        try:
            for replicas in (1, 3):
                settings = BusSettings(replicas=replicas)
                await patiently(lambda settings=settings: store.ensure(settings, only=objects))
                config = (await patiently(lambda: objects.call("STREAM.INFO")))["config"]
                assert (config["num_replicas"], config["allow_direct"]) == (replicas, replicas == 1)
                if replicas == 1:
                    await patiently(lambda: store.blobs.put_whole(prefix, data))
                    await patiently(lambda: objects.append(f"{prefix}.empty", b""))
                assert await patiently(lambda: store.blobs.get_whole(prefix, 3)) == data
                assert await patiently(lambda: store.blobs.get(f"{prefix}.empty")) == b""
                with pytest.raises(MeshdError, match="no longer holds"):
                    await patiently(lambda: store.blobs.get(f"{prefix}.3"))
        finally:
            await link.close()

    with Fleet(tmp_path, servers=3) as fleet:
        asyncio.run(check(fleet.url.split(",")))


def test_a_restores_chunk_waits_for_a_listener_that_is_not_known_yet(fleet):
    async def check():
        link = Link(BusSettings(servers=[fleet.url]))
        await patiently(link.open)
        try:
            delivery = asyncio.create_task(deliver_chunk(link, "restore", b"chunk"))
            # By the second refusal, the chunk has had its own.
            for _ in range(2):
                with pytest.raises(BusError, match="nothing answers"):
                    await link.request("restore", b"", timeout=PATIENCE)
            link.subscribe("restore", lambda message: link.publish(message.reply, message.data.upper()))
            return await delivery
        finally:
            await link.close()

    assert asyncio.run(check()) == b"CHUNK"
