"""Work stops when nobody is left to want it."""

import signal
import sys

import pytest

from meshd import Client
from tests.fleet.conftest import PATIENT
from tests.fleet.harness import PATIENCE, wait_until

MAP = "from meshd import Client; list(Client().map('time:sleep', [0.05] * 10**4))"


@pytest.mark.parametrize("read", [0, 1])
def test_closing_a_map_cancels_its_job_whether_or_not_it_was_read(desk, client, read):
    values = client.map("builtins:abs", range(10**9))
    assert [next(values) for _ in range(read)] == [0] * read
    values.close()
    assert desk.wait(desk.only_job())["state"] == "cancelled"


def held(fleet, job):
    def status():
        now = fleet.status(job)
        return "its client is silent" in (now["reason"] or "") and not now["running"] and now

    return wait_until(status, "the job to be held")


def started(fleet):
    return wait_until(lambda: [job for job in fleet.api("jobs")["jobs"] if job["succeeded"]], "a result")[0][
        "id"
    ]


@pytest.mark.parametrize("kind", ["run", "map"])
@pytest.mark.thorough
def test_a_killed_clients_job_starts_no_more_items_and_is_cancelled_in_the_end(fleet, kind):
    fleet.start("a", timings=PATIENT | {"client_silence": 2, "client_patience": 4})
    command = ("run", "--count", 10**4, "--", "sleep", 0.05)
    child = fleet.start_cli(*command) if kind == "run" else fleet.spawn(sys.executable, "-c", MAP)
    job = started(fleet)

    child.kill()

    succeeded = held(fleet, job)["succeeded"]
    final = fleet.wait(job)
    assert (final["state"], final["succeeded"]) == ("cancelled", succeeded)
    assert "its client went silent" in final["reason"]


@pytest.mark.thorough
def test_it_stays_held_under_a_new_leader_and_resumes_when_the_client_wakes(fleet, tmp_path):
    (daemon,) = fleet.start("a", timings=PATIENT | {"client_silence": 2})
    script = f"[ -e {tmp_path}/hurry ] || sleep 0.5; echo {{}}"
    child = fleet.start_cli("run", "--count", 200, "--", "sh", "-c", script)
    job = started(fleet)

    child.send_signal(signal.SIGSTOP)
    succeeded = held(fleet, job)["succeeded"]
    daemon.stop()
    daemon.start()
    (tmp_path / "hurry").touch()
    assert fleet.run(command=["true"])[0]["ok"]
    assert held(fleet, job)["succeeded"] == succeeded
    child.send_signal(signal.SIGCONT)

    assert child.communicate(timeout=PATIENCE)[0].split() == [b"%d" % n for n in range(200)]
    assert child.returncode == 0


def test_a_client_that_is_there_need_not_read(fleet):
    fleet.start("a", timings=PATIENT | {"client_silence": 2})
    with Client(fleet.url) as client:
        values = client.map("time:sleep", [0.5] * 8)
        assert fleet.wait(fleet.only_job())["state"] == "done"
        assert list(values) == [None] * 8
