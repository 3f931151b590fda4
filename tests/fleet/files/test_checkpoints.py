import asyncio
import io
import os

import pytest
import structlog

from meshd.bus.link import Link
from meshd.config.bus import BusSettings
from meshd.member.scratch.checkpoints import Checkpoint
from meshd.member.scratch.sent_files import ContentCache
from meshd.member.scratch.transfers import JobTransfers, TransferTracker
from meshd.store.streams import Store, erase
from meshd_protocol.messages import Epoch, Holding
from meshd_protocol.ranges import Ranges
from meshd_protocol.subjects import Subjects
from tests.fleet.files.objects import overwrite, stored
from tests.fleet.files.trees import plant
from tests.fleet.harness import wait_until

# Each saves its state only as it is told to stop, so a save that came too early would miss it.
COMMAND = """#!/bin/sh
cd "$MESHD_CHECKPOINT"
if [ -e latest/step ]; then cat latest/step; exit; fi
trap 'mkdir 1; echo "from $MESHD_MEMBER" > 1/step; ln -s "$PWD/1" latest; exit 143' TERM
touch "$1/$MESHD_MEMBER"
while :; do sleep 0.05; done
"""
FUNCTION = """
import os, pathlib, time
def train(started):
    state, member = pathlib.Path(os.environ["MESHD_CHECKPOINT"], "state"), os.environ["MESHD_MEMBER"]
    if state.exists():
        return state.read_text()
    state.write_text(f"from {member}\\n")
    pathlib.Path(started, member).touch()
    time.sleep(600)
"""


@pytest.mark.parametrize("program", [{"command": ["./train.sh", "{}"]}, {"function": "train:train"}], ids=min)
def test_an_evicted_item_resumes_on_another_member(lab, client, tmp_path, program):
    plant(tmp_path, {"train.sh": COMMAND.encode(), "train.py": FUNCTION.encode(), "started/": None})
    job = client.submit(program, inputs=[tmp_path / "started"], checkpoint=True, attempts=1)
    (first,) = wait_until(lambda: os.listdir("started"), "the item to start")
    client.drain(first, timeout=0)
    (record,) = job.results()
    assert record.get("stdout", record.get("value")) == f"from {first}\n"
    assert record["member"] != first
    wait_until(lambda: not stored(lab, "*.checkpoint.*"), "the checkpoint to go")


def test_a_retry_resumes_each_item_from_its_own_and_forgetting_removes_them(lab, client):
    script = 'cd "$MESHD_CHECKPOINT"; printf {}$MESHD_ATTEMPT, >> log; cat log; [ -n "$FIXED" -o {} = 5 ]'
    first = client.submit(command=["sh", "-c", script], array="5-7", checkpoint=True, attempts=2)
    assert first.wait().failed == 2
    assert len(stored(lab, "*.checkpoint.*")) == 2
    second = first.retry(env={"FIXED": "1"})
    first.forget()
    assert [record["stdout"] for record in second.results()] == ["51,", "61,62,61,", "71,72,71,"]
    second.forget()
    wait_until(lambda: not stored(lab, "*.checkpoint.*"), "the checkpoints to go")


def test_a_checkpoint_over_the_limit_leaves_the_last_good_one(client):
    script = 'cd "$MESHD_CHECKPOINT"; ls; touch $MESHD_ATTEMPT; [ -e 2 ] && truncate -s 3M big; false'
    (record,) = client.submit(command=["sh", "-c", script], checkpoint=True).results()
    assert (record["attempt"], record["stdout"]) == (3, "1\n")


def test_each_part_of_a_gang_has_its_own(client, tmp_path):
    script = (
        'cd "$MESHD_CHECKPOINT"; if [ -e rank ]; then grep -qx $MESHD_RANK rank && echo resumed; exit; fi;'
        'echo $MESHD_RANK > rank; touch "$0/$MESHD_RANK"; sleep 600'
    )
    first = client.submit(command=["sh", "-c", script, tmp_path], gang=2, checkpoint=True, attempts=1)
    wait_until(lambda: len(os.listdir(tmp_path)) == 2, "both parts to start")
    first.cancel()
    first.wait()
    (record,) = first.retry().results()
    assert (record["ok"], record["stdout"]) == (True, "resumed\n")


def test_a_stale_or_torn_save_never_replaces_a_good_one(lab, tmp_path):
    async def pieces(*parts):
        for part in parts:
            if isinstance(part, BaseException):
                raise part
            yield part

    async def saves(transfers):
        cache = ContentCache(tmp_path, 0)

        def under(epoch, number):
            epoch = Epoch(number=epoch, token=f"e{epoch}")
            lease = Holding(epoch=epoch, number=number, job=1, token="job", slot="s", items=Ranges.span(0, 1))
            return Checkpoint(transfers, lease, 0)

        async def latest():
            saved = await under(9, 9).latest([], cache, structlog.get_logger())
            with saved.file if saved else io.BytesIO() as file:
                return file.read()

        await under(1, 5).save(pieces(b"first"), 0)
        await under(2, 1).save(pieces(b"go", b"od"), 0)
        await under(1, 6).save(pieces(b"stale"), 0)
        assert await latest() == b"good"
        (kept,) = {name.split(".")[1] for name in stored(lab, "job.>")} - {"checkpoint"}
        with pytest.raises(asyncio.CancelledError):
            await under(2, 2).save(pieces(b"torn", asyncio.CancelledError()), 0)
        assert await latest() == b"good"
        overwrite(lab, f"job.{kept}.0", b"??")
        assert await latest() == b""

    async def connected():
        link = Link(BusSettings(servers=[lab.url]))
        await link.open()
        store = Store(link, Subjects(), link)
        try:
            await saves(JobTransfers(TransferTracker(store), 1))
        finally:
            await erase(store.objects, store.subjects.object("job", ">"))
            await link.close()

    asyncio.run(connected())
