"""`jobs`, `items`, `usage`, and what `status` says of a claim."""

import csv
import io
import json
import sys

import pytest

from tests.fleet.faults import streams
from tests.fleet.harness import wait_until

BURN = "import sys, time\nheld = bytearray(int(sys.argv[1]) << 20)\nwhile time.process_time() < 0.6: pass"


def usage(fleet, *options, by="user"):
    return {row[by]: row for row in fleet.cli("usage", "--json", "--by", by, *options).json()}


def test_each_item_has_its_own_time_and_memory_and_status_suggests_a_claim(fleet):
    fleet.start("a", cpus=4)
    needs = {"cpus": 4, "memory": "2GiB"}
    job = fleet.wait(fleet.submit(command=[sys.executable, "-c", BURN, "{}"], inputs=[1, 100], needs=needs))[
        "id"
    ]
    small, large = fleet.cli("items", job, "--json").json()
    assert (small["member"], small["input"], large["state"], large["exit_code"]) == ("a", "1", "succeeded", 0)
    assert small["peak_memory"] < 100 << 20 < large["peak_memory"] < 200 << 20
    assert all(0.6 <= each["cpu_seconds"] <= each["seconds"] + 0.05 for each in (small, large))
    shown = fleet.cli("status", job).text
    assert "cpus 4, memory 2 GiB" in shown
    assert "--cpus 1 --memory 192MiB would fit better" in shown

    slept = fleet.wait(fleet.submit(command=["sleep", "{}"], inputs=[0] * 30 + [0.5], results="none"))["id"]
    *_, last = fleet.cli("items", slept, "--json").json()
    assert last["cpu_seconds"] < 0.25 < 0.5 <= last["seconds"]
    assert fleet.status(slept)["use"]["advice"] is None


def test_quick_calls_are_counted_by_the_batch_and_listed_across_pages(team):
    job = team.wait(team.submit(function="math:isqrt", array="10-5009"))["id"]
    rows = team.cli("items", job, "--json").json()
    assert [each["index"] for each in rows] == list(range(10, 5010))
    assert {(each["state"], each["runs"]) for each in rows} == {("succeeded", 1)}
    assert sum(each["seconds"] for each in rows) == pytest.approx(team.status(job)["use"]["seconds"])
    assert min(each["peak_memory"] for each in rows) > 1 << 20
    assert len(team.cli("items", job).text.splitlines()) == 5001


def test_no_text_in_the_csv_can_become_a_formula(team):
    texts = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1", "\t=1", "a;=1", 'a,"b"\n=c', "-5", "ünï"]
    job = team.wait(team.submit(command=["sh", "-c", "exit 3", "{}"], inputs=texts, attempts=1))["id"]
    rows = list(csv.DictReader(io.StringIO(team.cli("items", job, "--csv").text, newline="")))
    wanted = ["'=1+1", "'+A1", "'-A1", "'@SUM(A1)", "' =1", "'\t'=1", "a;'=1", 'a,"b"\n\'=c', "-5", "ünï"]
    assert [row["input"] for row in rows] == wanted
    assert {(row["state"], row["exit_code"]) for row in rows} == {("failed", "3")}
    assert [row["input"] for row in team.cli("items", job, "--json").json()] == texts


def test_jobs_shows_the_recent_ones_and_filters_the_rest(fleet):
    fleet.start("a")
    waiting = fleet.submit(command=["true"], members=["absent"], user="ann")
    failed = fleet.wait(fleet.submit(command=["false"], attempts=1, user="bob"))["id"]
    done = [fleet.wait(fleet.submit(command=["true"], user="ann"))["id"] for _ in range(21)]

    def listed(*options):
        return [int(line.split()[0]) for line in fleet.cli("jobs", *options).text.splitlines()[1:]]

    assert listed() == [waiting, *done[1:]]
    assert "2 ended before these" in fleet.cli("jobs").stderr
    assert (
        listed("--all")
        == listed("--since", "1h")
        == [each["id"] for each in fleet.cli("jobs", "--json").json()]
    )
    assert listed("--user", "bob") == listed("--state", "unsuccessful") == [failed]
    assert listed("--user", "ann", "--state", "done") == done
    assert listed("--since", "2999-01-01") == listed("--state", "running,waiting") == [waiting]
    assert "choose from" in fleet.cli("jobs", "--state", "asleep", code=2).stderr
    assert "nor a date" in fleet.cli("jobs", "--since", "2027-13-01", code=2).stderr
    assert fleet.cli("top").text.count(" done ") == 3


@pytest.mark.thorough
def test_usage_is_the_sum_over_items_through_evictions_a_lost_leader_and_forget(fleet, gate):
    fleet.start("a", "b", "c", cpus=2)
    job = fleet.submit(command=gate.command, count=6, needs={"cpus": 2}, user="ann")
    gate.wait_for(3)
    running = wait_until(lambda: usage(fleet).get("ann"), "running items to count")
    assert (running["runs"], running["cpu_seconds"] > 0) == (0, True)
    assert "ann" in fleet.cli("top").text.split("JOB")[0]

    leader = fleet.leader()
    paused = next(each for each in fleet.daemons.values() if each is not leader)
    fleet.cli("pause", "--config", paused.config_file)
    wait_until(lambda: usage(fleet)["ann"]["evictions"], "the eviction")
    streams.force_snapshot(fleet, leader.name)
    leader.kill()
    wait_until(lambda: not fleet.members()[leader.name]["up"], "the leader to be lost")
    gate.open()
    fleet.wait(job)

    items, by_user = fleet.cli("items", job, "--json").json(), usage(fleet)["ann"]
    assert by_user["cpu_seconds"] == pytest.approx(2 * sum(each["seconds"] for each in items), abs=0.01)
    assert by_user["runs"] == sum(each["runs"] for each in items) == 8
    assert by_user["evictions"] == sum(each["evictions"] for each in items) == 1
    assert by_user["stored_bytes"] > 0
    members = usage(fleet, by="member")
    assert members[paused.name]["evicted_cpu_seconds"] == members[paused.name]["cpu_seconds"] > 0
    assert members[leader.name]["cpu_seconds"] > 0
    for rows in (members, usage(fleet, by="day")):
        assert sum(each["cpu_seconds"] for each in rows.values()) == pytest.approx(by_user["cpu_seconds"])
    endings = {(each["member"], each["ending"]) for each in fleet.api("timeline", job=job)["spans"]}
    assert endings >= {(paused.name, "evicted"), (leader.name, "lost")}

    fleet.api("forget", job=job)
    fleet.leader().kill()
    assert wait_until(lambda: fleet.ask("usage"), "a leader")["rows"] == [by_user | {"stored_bytes": 0}]
    assert json.loads(fleet.cli("usage", "--json", "--since", "2999-01-01").text) == []
    assert fleet.cli("usage", "--csv").text.splitlines()[1].startswith("ann,8,")


@pytest.mark.thorough
def test_a_run_that_outlasts_the_loss_of_its_member_and_a_repeated_batch_count_once(fleet, gate):
    fleet.start("head", cpus=0.01)
    (member,) = fleet.start("a", election={"eligible": False})
    job = fleet.submit(command=gate.command, count=2, max_parallel=1, user="ann")
    gate.wait_for(1)
    fleet.api("hold", job=job)
    member.freeze()
    wait_until(lambda: not fleet.members()["a"]["up"], "the loss")
    with fleet.connect() as connection:
        connection.subscribe("meshd.store.results.*")
        gate.open()
        member.thaw()
        subject, batch = connection.receive()
        wait_until(lambda: fleet.status(job)["succeeded"], "its result")
        connection.request(subject, batch)
    fleet.api("release", job=job)
    fleet.wait(job)
    items, row = fleet.cli("items", job, "--json").json(), usage(fleet)["ann"]
    assert row["runs"] == sum(each["runs"] for each in items)
    assert row["cpu_seconds"] == pytest.approx(sum(each["seconds"] for each in items), abs=0.01)
