"""What stops, merges and removes jobs. These tests share one daemon, and leave it idle."""

import pytest

from meshd_protocol import limits
from meshd_protocol.messages import Beacon
from tests.fleet.faults.streams import next_message, stored_messages
from tests.fleet.faults.workload import TIMINGS
from tests.fleet.harness import Fleet, is_running, wait_until

RESULTS, OBJECTS = "meshd.store.results.any", "meshd.store.object.any.any"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet"), timings=TIMINGS) as fleet:
        fleet.start("a")
        yield fleet


def test_a_deadline_stops_the_running_item_and_expires_the_job(fleet, hold):
    work = hold(fleet, 3, deadline=2)

    status = fleet.wait(work.job)

    assert (status["state"], status["reason"]) == ("expired", "its deadline of 2 s passed")
    assert not any(is_running(start.pid) for start in work.starts())


def test_max_failures_stops_a_job_early_only_once_it_is_exceeded(fleet):
    document = {"command": ["test", "{}", "-ge", "3"], "attempts": 1}

    within = fleet.wait(fleet.submit(**document, count=10, max_failures=3))
    over = fleet.wait(fleet.submit(**document, count=10**6, max_failures=2))

    assert (within["state"], within["succeeded"]) == ("done-with-failures", 7)
    assert (over["state"], over["reason"]) == ("failed", "3 items failed, more than max_failures (2)")


@pytest.mark.parametrize(("fields", "runs"), [({}, 10), ({"idempotency_key": "once"}, 1)])
def test_ten_identical_jobs_are_ten_runs_unless_they_share_a_key(fleet, tmp_path, fields, runs):
    document = {"command": ["sh", "-c", "echo ran >> runs"], "cwd": str(tmp_path)} | fields
    with fleet.connect() as connection:
        ids = [connection.request("meshd.submit", document)["seq"] for _ in range(9)]
    ids.append(fleet.api("submit", **document)["job"])

    assert len({fleet.wait(job)["id"] for job in ids}) == runs
    assert (tmp_path / "runs").read_text() == "ran\n" * runs


def test_forget_refuses_an_open_job_and_frees_a_finished_jobs_store(fleet, hold):
    def stored():
        return stored_messages(fleet, RESULTS), stored_messages(fleet, OBJECTS)

    before = stored()
    work = hold(fleet, 1, prelude="head -c 3000000 /dev/zero")
    assert "has not ended" in fleet.cli("forget", work.job, code=2).stderr
    work.release()
    fleet.wait(work.job)
    assert all(now > then for now, then in zip(stored(), before, strict=True))

    fleet.cli("forget", work.job)

    assert fleet.ask("status", {"job": work.job})["error"]["message"].endswith("it was forgotten")
    wait_until(lambda: stored() == before, "the job's results to be purged")


@pytest.mark.parametrize("count", [10**6, 10**9, limits.ITEMS])
def test_a_vast_job_is_submitted_inspected_and_cancelled_under_one_leader(fleet, count):
    def epoch():
        return next_message(fleet, "meshd.leader", Beacon).epoch

    before = epoch()
    job = fleet.submit(command=["true"], count=count)
    wait_until(lambda: fleet.api("results", job=job, wait=1)["records"], "the first results")
    status = fleet.status(job)
    assert status["succeeded"] + status["running"] + status["queued"] == status["total"] == count

    fleet.api("cancel", job=job)

    assert fleet.wait(job)["state"] == "cancelled"
    assert epoch() == before


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"count": limits.ITEMS + 1}, "limit of 1,000,000,000,000"),
        ({"setup": "x" * limits.SPEC_BYTES}, "limit of 256 KiB"),
        ({"setup": nested(limits.NESTING)}, "deeper than the limit of 64"),
        ({"inputs": ["x" * limits.INPUT_BYTES]}, "limit of 512 KiB"),
        ({"array": ",".join(str(2 * n) for n in range(limits.ARRAY_RANGES + 1))}, "10,000"),
    ],
    ids=["items", "document", "nesting", "input", "ranges"],
)
def test_a_job_over_a_limit_is_refused_with_that_limit_on_either_subject(fleet, fields, cause):
    document = {"command": ["true"]} | fields
    with fleet.connect() as connection:
        refusal = connection.request("meshd.api.submit", document)
        job = connection.request("meshd.submit", document)["seq"]

    assert cause in refusal["error"]["message"]
    status = wait_until(
        lambda: (reply := fleet.ask("status", {"job": job})) and "id" in reply and reply, "it"
    )
    assert status["state"] == "rejected"
    assert cause in status["reason"]
