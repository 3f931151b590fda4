"""Checkpoints that are saved while their item runs."""

import sys

import pytest

from tests.fleet.faults.workload import TIMINGS
from tests.fleet.files.objects import stored
from tests.fleet.harness import wait_until
from tests.fleet.programs import shell

pytestmark = pytest.mark.thorough

OFTEN = {"checkpoint": True, "checkpoint_every": 0.05}
# It rewrites its file in place, slowly and without a rest, so a plain copy would nearly always be torn.
REWRITER = """
import itertools, os, time
for step in itertools.count():
    with open(os.environ["MESHD_CHECKPOINT"] + "/state", "wb", buffering=0) as file:
        for _ in range(8):
            file.write(bytes([step % 256]) * 50_000)
            time.sleep(0.002)
    time.sleep(0.01)
"""


@pytest.fixture
def fleet(make_fleet):
    return make_fleet(timings=TIMINGS)


def saved(fleet, job):
    """The file `state` of item 0's latest save."""
    fleet.cli("fetch", "--checkpoint", job, "saved")
    path = fleet.folder / "saved/0/state"
    return path.read_bytes() if path.exists() else None


def test_an_item_whose_daemon_is_killed_again_and_again_resumes_from_its_last_save(fleet):
    (daemon,) = fleet.start("a")
    script = 'cd "$MESHD_CHECKPOINT"; printf x >> state; [ "$(cat state)" = xxxx ] || sleep 600; cat state'
    job = fleet.submit(**shell(script), attempts=1, **OFTEN)
    for step in (1, 2, 3):
        wait_until(lambda step=step: saved(fleet, job) == b"x" * step, f"save {step}")
        daemon.kill()
        daemon.start()

    assert fleet.records(job)[0]["stdout"] == "xxxx"
    wait_until(lambda: not stored(fleet), "the checkpoint to go")


def test_no_save_has_a_half_written_file(fleet):
    fleet.start("a")
    job = fleet.submit(command=[sys.executable, "-c", REWRITER], **OFTEN)
    steps = set()

    def five_whole_saves():
        if (state := saved(fleet, job)) is not None:
            assert state == state[:1] * 400_000 != b""
            steps.add(state[0])
        return len(steps) >= 5

    wait_until(five_whole_saves, "five saves")


def test_a_file_that_is_open_when_its_item_is_stopped_does_not_replace_a_good_save(fleet):
    fleet.start("a")
    script = """
        cd "$MESHD_CHECKPOINT"; [ -e state ] && exec cat state
        echo whole > state; until [ -e "$0/go" ]; do sleep 0.05; done
        exec > state; printf ha; touch "$0/writing"; sleep 600
    """
    job = fleet.submit(**shell(script, fleet.folder), **OFTEN)
    wait_until(lambda: saved(fleet, job) == b"whole\n", "the first save")
    (fleet.folder / "go").touch()
    wait_until((fleet.folder / "writing").exists, "the item to begin its next")

    fleet.api("drain", member="a", timeout=0)

    assert "'state'" in wait_until(lambda: fleet.status(job)["warning"], "the warning")
    fleet.api("uncordon", member="a")
    assert fleet.records(job)[0]["stdout"] == "whole\n"


def test_a_save_that_fails_shows_in_status_and_in_run(fleet):
    fleet.start("a", limits={"job_bytes": "1MiB"})
    script = 'truncate -s 2M "$MESHD_CHECKPOINT/state"; until [ -e "$0/go" ]; do sleep 0.05; done'
    options = ("--checkpoint", "--checkpoint-every", "0.1")
    run = fleet.start_cli("run", *options, "--", "sh", "-c", script, fleet.folder)

    said = next(line for line in run.stderr if b"checkpoint" in line).decode()

    assert "the checkpoint of item 0 was not saved" in said
    assert "quota" in said
    assert "was not saved" in fleet.cli("status", fleet.only_job()).text
    (fleet.folder / "go").touch()
    assert run.wait() == 0


def test_a_checkpoint_stays_until_its_items_result_is_stored(fleet):
    (daemon,) = fleet.start("a", bus={"results_bytes": "1MiB"})
    earlier = fleet.submit(command=["head", "-c", "50000", "/dev/zero"], count=18)
    fleet.wait(earlier)
    script = """
        cd "$MESHD_CHECKPOINT"; [ -e state ] && exec cat state
        echo kept > state; until [ -e "$0/go" ]; do sleep 0.05; done; head -c 200000 /dev/zero
    """
    job = fleet.submit(**shell(script, fleet.folder), **OFTEN)
    wait_until(lambda: saved(fleet, job), "a save")
    (fleet.folder / "go").touch()
    wait_until(lambda: "is full" in (fleet.status(job)["reason"] or ""), "its result to be held")

    daemon.kill()
    daemon.start()

    assert fleet.records(job)[0]["stdout"] == "kept\n"


@pytest.mark.timeout(360)
def test_a_checkpoint_over_a_gibibyte_is_saved(fleet):
    fleet.start("a")
    script = 'cd "$MESHD_CHECKPOINT"; [ -e state ] && exec wc -c state; truncate -s 1100M state; exit 1'
    job = fleet.submit(**shell(script), checkpoint=True, attempts=2)
    fleet.wait(job, timeout=300)
    assert fleet.records(job)[0]["stdout"] == f"{1100 << 20} state\n"
    fleet.api("forget", job=job)
    wait_until(lambda: not stored(fleet), "the disk to be freed")
