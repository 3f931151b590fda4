"""Work that meets a full store waits for room, and is neither repeated nor dropped."""

import pytest

from meshd import Client, MeshdError
from tests.fleet.conftest import PATIENT
from tests.fleet.harness import wait_until
from tests.fleet.programs import shell

pytestmark = pytest.mark.thorough

MIB = 1 << 20


@pytest.fixture
def small(make_fleet):
    return make_fleet(timings=PATIENT, bus={"objects_bytes": "32MiB", "results_bytes": "32MiB"})


def used(fleet):
    return sum(
        each["used"] for each in fleet.api("store")["streams"] if each["stream"] in ("objects", "results")
    )


def fill(fleet, mib):
    return fleet.wait(fleet.submit(**shell(f"head -c {mib}M /dev/zero > out"), collect=["out"]))["id"]


def wait_for_full(fleet, job):
    wait_until(lambda: "objects stream is full" in (fleet.status(job)["reason"] or ""), "the reason")


def test_a_long_output_goes_on_after_the_first_forget(small):
    small.start("a")
    earlier = fill(small, 24)
    job = small.submit(**shell('echo >> "$0/starts"; yes | head -c 20M', small.folder))
    wait_for_full(small, job)

    small.api("forget", job=earlier)

    assert small.wait(job)["state"] == "done"
    assert small.cli("results", job).stdout == b"y\n" * (10 * MIB)
    assert (small.folder / "starts").read_text() == "\n"
    assert used(small) < 21 * MIB


def test_collected_files_and_a_drained_items_checkpoint_are_held_until_there_is_room(small):
    small.start("a", "b")
    saves = """
        cd "$MESHD_CHECKPOINT"; [ -e state ] && exec wc -c state
        head -c 4M /dev/zero > state; touch "$0/saved"; sleep 600
    """
    drained = small.submit(**shell(saves, small.folder), checkpoint=True, members=["b"])
    wait_until((small.folder / "saved").exists, "the item to write its state")
    earlier = fill(small, 31)
    collects = small.submit(
        **shell('echo >> "$0/starts"; head -c 4M /dev/zero > out', small.folder),
        collect=["out"],
        members=["a"],
    )
    small.api("drain", member="b", timeout=0)
    for job in (collects, drained):
        wait_for_full(small, job)
    assert "NEARLY FULL" in small.cli("top").text

    small.api("forget", job=earlier)
    small.api("uncordon", member="b")

    assert small.records(drained)[0]["stdout"] == f"{4 * MIB} state\n"
    small.cli("fetch", collects, "fetched")
    assert (small.folder / "fetched/0/out").stat().st_size == 4 * MIB
    assert (small.folder / "starts").read_text() == "\n"


def test_a_job_that_waits_for_room_can_be_cancelled_and_leaves_nothing(small):
    small.start("a")
    fill(small, 28)
    before = used(small)
    job = small.submit(**shell("head -c 8M /dev/zero > out"), collect=["out"])
    wait_for_full(small, job)

    small.api("cancel", job=job)

    assert small.wait(job)["state"] == "cancelled"
    wait_until(lambda: used(small) < before + MIB // 4, "its chunks to go")


def test_maps_that_are_read_to_their_end_never_fill_the_store(small):
    small.start("a")
    with Client(small.url) as client:
        for _ in range(4):
            assert sum(map(len, client.map(bytes, [MIB] * 20))) == 20 * MIB
        wait_until(lambda: used(small) < MIB, "the values to go")
        status = client.jobs()[-1]
        assert (status.state, status.succeeded) == ("done", 20)
        with pytest.raises(MeshdError, match="were deleted"):
            list(client.job(status.id).results())

        next(iter(client.map(bytes, [MIB] * 2)))
        assert len(next(client.job(client.jobs()[-1].id).results())["value"]) == MIB
