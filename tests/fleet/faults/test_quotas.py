"""The limits that an operator sets, and what happens at each."""

import pytest

from meshd_protocol import codec
from meshd_protocol.job import JobState
from meshd_protocol.ranges import Ranges
from meshd_protocol.results import Body, ResultBatch
from tests.fleet.faults.streams import stored_messages
from tests.fleet.harness import wait_until

pytestmark = pytest.mark.thorough

PRINT_50_KB = ["head", "-c", "50000", "/dev/zero"]


def job_ids(fleet):
    return [job["id"] for job in fleet.api("jobs")["jobs"]]


def test_retention_removes_a_finished_job_and_its_results_but_no_open_job(fleet):
    fleet.start("a", limits={"retention": 1})
    waiting = fleet.submit(command=["true"], members=["absent"])
    fleet.submit(command=["echo", "brief"])

    wait_until(lambda: job_ids(fleet) == [waiting], "the finished job to expire")

    wait_until(lambda: stored_messages(fleet, "meshd.store.results.any") == 0, "its results to be purged")


def test_only_the_newest_finished_jobs_are_kept(fleet):
    fleet.start("a", limits={"finished_jobs": 2})

    ids = [fleet.wait(fleet.submit(command=["true"]))["id"] for _ in range(4)]

    assert job_ids(fleet) == ids[2:]


def test_later_jobs_push_out_a_job_only_once_its_results_have_been_read(fleet):
    fleet.start("a", limits={"finished_jobs": 1})
    unread, read = (fleet.wait(fleet.submit(command=["echo", "mine"]))["id"] for _ in range(2))
    fleet.records(read)

    def pushed_out():
        fleet.wait(fleet.submit(command=["true"]))
        return read not in job_ids(fleet)

    wait_until(pushed_out, "the job that was read to go")
    assert fleet.records(unread)[0]["stdout"] == "mine\n"


def test_a_job_beyond_the_open_job_limit_is_refused_until_one_ends(fleet):
    fleet.start("a", limits={"open_jobs": 1})
    waiting = fleet.submit(command=["true"], members=["absent"])

    error = wait_until(lambda: fleet.ask("submit", {"command": ["true"]}), "an answer")["error"]

    assert (error["code"], "limit of 1 open jobs" in error["message"]) == ("limit", True)
    fleet.api("cancel", job=waiting)
    assert fleet.run(command=["true"])[0]["ok"]


def test_a_job_over_its_byte_quota_fails_says_so_and_keeps_what_it_has(fleet):
    fleet.start("a", limits={"job_bytes": "200KiB"})

    status = fleet.wait(job := fleet.submit(command=PRINT_50_KB, count=10_000))

    assert status["state"] == "failed"
    assert "over the quota of 200 KiB" in status["reason"]
    assert 4 <= len(fleet.records(job)) == status["succeeded"] < 10_000


def test_a_full_results_stream_drops_nothing_says_why_and_is_cleared_by_forget(fleet, hold):
    fleet.start("a", bus={"results_bytes": "1MiB"})
    first = fleet.submit(command=PRINT_50_KB, count=16)
    fleet.wait(first)

    second = hold(fleet, 10, ungated=10, prelude="head -c 50000 /dev/zero >&2")

    wait_until(lambda: "stream is full" in (fleet.status(second.job)["reason"] or ""), "the reason")
    assert [len(record["stdout"]) for record in fleet.records(first)] == [50_000] * 16
    fleet.api("forget", job=first)
    second.finish()
    assert second.repeated() == set()


def test_the_job_that_filled_the_results_stream_can_be_cancelled_and_forgotten(fleet):
    fleet.start("a", bus={"results_bytes": "1MiB"})
    job = fleet.submit(command=PRINT_50_KB, count=1000)
    wait_until(lambda: "stream is full" in (fleet.status(job)["reason"] or ""), "the stream to fill")

    fleet.api("cancel", job=job)

    assert fleet.wait(job)["state"] == "cancelled"
    fleet.api("forget", job=job)
    assert fleet.run(command=PRINT_50_KB)[0]["ok"]


def test_a_service_in_a_crash_loop_outlives_the_quota_and_keeps_only_its_latest_output(fleet):
    fleet.start("a", limits={"job_bytes": "200KiB"})
    job = fleet.submit(command=["true"], replicas=1, members=["absent"])
    token = fleet.api("results", job=job, batches=True)["token"]
    exits = [
        ResultBatch(
            job=job,
            token=token,
            lease=f"lease-{n}",
            member="absent",
            attempt=n,
            items=Ranges.span(0, 1),
            seconds=0,
            body=Body(details={0: {"stdout": b"%d\n" % n, "stderr": bytes(1000)}}).packed(),
        )
        for n in range(1, 601)
    ]

    # Stored directly, since the back-off would spread this many real crashes over ten hours.
    with fleet.connect() as bus:
        for batch in exits:
            bus.request(f"meshd.store.results.{token}", codec.encode(batch))

    wait_until(lambda: stored_messages(fleet, "meshd.store.results.any") < 300, "old exits to be trimmed")
    assert not JobState(fleet.status(job)["state"]).final
    wait_until(lambda: fleet.api("status", job=job, index=0)["runs"][-1]["attempt"] == 600, "the last exit")
    assert [each["stdout"] for each in fleet.api("logs", job=job, index=0)["entries"]] == ["600\n"]
    assert int(fleet.api("logs", job=job)["entries"][0]["stdout"]) > 300
