"""Hold, release, update, the cancelling of one item, names, and memory that grows."""

import sys

import psutil
import pytest

from meshd import MeshdError
from tests.fleet.harness import is_running, wait_until


def test_a_held_job_finishes_what_runs_and_starts_nothing_until_it_is_released(pair, client, meshd, gate):
    job = client.submit(command=gate.command, count=9, max_parallel=2, name="sweep")
    gate.wait_for(2)
    meshd("hold", "sweep")
    gate.open()
    wait_until(lambda: job.status().succeeded == 2, "the running items")
    # Every slot has been offered since.
    client.submit(command=["true"], count=20, priority=-1).wait()
    assert (job.status().held, len(gate.started())) == (True, 2)
    meshd("release", "sweep")
    assert job.wait().succeeded == 9
    assert "had ended already" in meshd("hold", "sweep").stderr


def test_a_sweep_is_slowed_down_and_sped_up(client, meshd):
    job = client.submit(command=["sleep", "0.02"], count=100_000)
    wait_until(lambda: job.status().running == 4, "every slot")
    meshd("update", job.id, "-j", "1", "--priority", "-2")
    wait_until(lambda: job.status().running == 1, "one slot")
    assert (job.status().priority, job.status().max_parallel) == (-2, 1)
    meshd("update", job.id, "--max-parallel", "0")
    wait_until(lambda: job.status().running == 4, "every slot again")


def test_a_raised_priority_goes_first(client, gate, tmp_path):
    client.submit(command=gate.command, cpus=2, members=["a"])
    gate.wait_for()
    jobs = [
        client.submit(command=[f"echo {n} >> order"], shell=True, cpus=2, members=["a"]) for n in range(3)
    ]
    jobs[2].update(priority=1)
    gate.open()
    assert [job.wait().state for job in jobs] == ["done"] * 3
    assert (tmp_path / "order").read_text().split() == ["2", "0", "1"]


def test_a_cancelled_item_stops_alone_and_a_retry_runs_it(client, meshd, gate):
    job = client.submit(command=gate.command, array="10-13", max_parallel=2)
    gate.wait_for(2)
    doomed = psutil.Process(gate.started()[11])
    meshd("cancel", job.id, 13)
    meshd("cancel", job.id, 11)
    wait_until(lambda: not is_running(doomed), "the item to stop")
    gate.open()
    assert [each.get("error") for each in job.results()] == [
        None,
        "it was cancelled",
        None,
        "it was cancelled",
    ]
    assert 13 not in gate.started()
    assert "has no item 3" in meshd("cancel", job.id, 3, code=2).stderr
    assert [each["stdout"] for each in job.retry().results()] == ["10\n", "11\n", "12\n", "13\n"]


def test_a_job_ends_only_once_its_cancelled_item_has_stopped(client):
    job = client.submit(command=["trap 'echo bye; exit' TERM; echo hi; sleep 600 & wait"], shell=True)
    wait_until(lambda: list(job.logs()), "the item to start")
    job.cancel(0)
    assert job.wait().failed == 1
    assert b"".join(each.stdout for each in job.logs()) == b"hi\nbye\n"


def test_a_name_means_the_callers_latest_job_of_that_name(client, meshd):
    for word in ("old", "new"):
        client.submit(command=["echo", word], name="a b").wait()
    client.submit(command=["echo", "another's"], name="a b", user="someone")
    assert meshd("results", "a b").text == "new\n"
    assert meshd("run", "--after", "a b", "echo", "next").text == "next\n"
    assert "you have no job named 'absent'" in meshd("status", "absent", code=2).stderr


def test_an_item_that_outgrows_its_memory_runs_again_with_twice_as_much(client):
    hog = [sys.executable, "-S", "-c", "import time; held = b'x' * ({} << 20); time.sleep(1.5 * ({} > 1))"]
    job = client.submit(
        command=hog, inputs=[1, 190, 600], memory="64MiB", max_memory="300MiB", environment=False
    )
    found = [(each["attempt"], each.get("error")) for each in job.results()]
    assert found == [(1, None), (1, None), (1, "it used more memory than the 300 MiB of max_memory")]
    assert [len(job.item(index).runs) for index in range(3)] == [1, 3, 4]
    with pytest.raises(MeshdError, match=r"max_memory goes with a needs\.memory"):
        client.submit(command=["true"], max_memory="1GiB")


@pytest.mark.thorough
def test_a_hold_an_update_and_a_cancelled_item_outlast_the_leader(make_fleet):
    fleet = make_fleet()
    fleet.start("a", "b")
    job = fleet.submit(command=["true"], count=3, members=["late"])
    for verb, fields in (("hold", {}), ("update", {"max_parallel": 2}), ("cancel", {"index": 1})):
        fleet.api(verb, job=job, **fields)
    fleet.leader().kill()
    fleet.start("late")
    status = fleet.status(job)
    assert (status["held"], status["max_parallel"], status["failed"], status["succeeded"]) == (True, 2, 1, 0)
    fleet.api("release", job=job)
    assert [each["ok"] for each in fleet.records(job)] == [True, False, True]
