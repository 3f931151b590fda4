"""Compaction, and stores that other versions wrote."""

import json
from pathlib import Path
from typing import get_args

import pytest

from meshd_protocol import codec
from meshd_protocol.journal import STORE_VERSION, Change, Entry
from meshd_protocol.messages import Heartbeat
from tests.fleet.faults import streams
from tests.fleet.faults.make_store import script
from tests.fleet.faults.streams import JOURNAL, force_snapshot, stored_messages, stream_of
from tests.fleet.harness import wait_until

STORES = Path(__file__).with_name("stores")


@pytest.mark.thorough
def test_compaction_bounds_the_store_and_the_next_leader_loses_nothing(fleet, hold):
    (daemon,) = fleet.start("a")
    finished = fleet.submit(command=["test", "{}", "!=", "2"], count=4)
    records = fleet.records(finished)
    work = hold(fleet, 10, ungated=4)
    wait_until(lambda: fleet.status(work.job)["succeeded"] == 4, "the ungated items to be recorded")

    for _ in range(2):
        force_snapshot(fleet, "a")

    assert stored_messages(fleet, JOURNAL) < stream_of(fleet, JOURNAL)["state"]["last_seq"] / 4
    wait_until(lambda: stored_messages(fleet, "meshd.submit") == 0, "old submissions to go")
    wait_until(lambda: stored_messages(fleet, "meshd.store.snapshot.x.0") == 2, "one snapshot and its part")
    daemon.kill()
    daemon.start()
    assert fleet.records(finished) == records
    work.finish()
    assert work.repeated().isdisjoint(range(4))


@pytest.mark.thorough
def test_deleted_objects_and_snapshots_are_made_anew_in_time_for_the_next_leader(fleet):
    (daemon,) = fleet.start("a")
    first = fleet.submit(command=["test", "{}", "=", "0"], count=2, attempts=1)
    fleet.wait(first)
    retry = fleet.api("retry", job=first, options={"command": ["echo", "mended"]})["job"]
    records = fleet.records(retry)
    fleet.api("forget", job=first)
    force_snapshot(fleet, "a")
    journalled = stream_of(fleet, JOURNAL)["state"]["first_seq"]

    for name in ("OBJECTS", "SNAPSHOTS"):
        assert streams.jetstream(fleet, f"STREAM.DELETE.meshd_{name}")["success"]

    assert fleet.run(command=["true"], inputs=["x" * 5000])[0]["ok"]
    wait_until(lambda: stream_of(fleet, JOURNAL)["state"]["first_seq"] > journalled, "a new snapshot")
    assert "stepped down" not in daemon.log()
    daemon.kill()
    daemon.start()
    assert fleet.records(retry) == records
    assert [(each["ok"], each["stdout"]) for each in records] == [(True, ""), (True, "mended\n")]


@pytest.mark.thorough
def test_a_snapshot_lost_with_no_leader_is_told_with_a_way_out(fleet):
    (daemon,) = fleet.start("a")
    earlier = fleet.submit(command=["true"])
    fleet.wait(earlier)
    force_snapshot(fleet, "a")
    wait_until(lambda: stored_messages(fleet, "meshd.submit") == 0, "old submissions to go")
    later = fleet.submit(command=["echo", "again"])
    daemon.kill()
    assert streams.jetstream(fleet, "STREAM.PURGE.meshd_SNAPSHOTS")["success"]

    daemon.start()
    wait_until(lambda: "`nats stream rm meshd_JOURNAL`" in daemon.log(), "the daemon to say what to do")
    daemon.kill()
    assert streams.jetstream(fleet, "STREAM.DELETE.meshd_JOURNAL")["success"]
    daemon.start()

    assert [each["stdout"] for each in fleet.records(later)] == ["again\n"]
    assert [each["id"] for each in fleet.api("jobs")["jobs"]] == [later]


def test_a_daemon_that_meets_a_newer_journal_says_so_and_does_not_lead(fleet):
    (daemon,) = fleet.start("a")
    daemon.stop()
    last = stream_of(fleet, JOURNAL)["state"]["last_seq"]
    headers = {"Nats-Expected-Last-Sequence": str(last), "Nats-Msg-Id": f"newer-{last + 1}"}
    streams.append(fleet, JOURNAL, codec.pack({"v": STORE_VERSION + 1}), headers)

    daemon.start()

    wait_until(lambda: f"format version {STORE_VERSION + 1}" in daemon.log(), "the daemon to say why")
    assert fleet.ask("jobs", timeout=1) is None
    assert stream_of(fleet, JOURNAL)["state"]["last_seq"] == last + 1
    assert daemon.running


def test_this_versions_fixture_holds_every_kind_of_journal_record():
    store = json.loads((STORES / f"v{STORE_VERSION}.json").read_text())
    messages = [
        each for stream in store["streams"] for each in stream["messages"] if each["subject"] == JOURNAL
    ]
    entries = [codec.decode(Entry, streams.data_of(each)) for each in messages]
    assert {type(record.change) for entry in entries for record in entry.records} == set(get_args(Change))


@pytest.mark.parametrize("version", range(1, STORE_VERSION + 1))
def test_a_store_of_every_version_so_far_opens_and_its_jobs_finish(fleet, version):
    store = json.loads((STORES / f"v{version}.json").read_text())
    jobs = store["jobs"]
    streams.load(fleet, store["streams"])
    state_dir = fleet.folder / "kept.state"
    state_dir.mkdir(mode=0o700)
    for name, text in store["state_dir"].items():
        (state_dir / name).write_text(text)

    programs = {"p": script("echo new $0"), "saving": script('cat "$MESHD_CHECKPOINT/state" sent.txt')}
    fleet.start("a", state_dir=state_dir, programs=programs)

    assert {name: fleet.records(jobs[name]) for name in store["records"]} == store["records"]
    assert fleet.api("logs", job=jobs["finished"], index=1, attempt=1)["entries"][0]["stderr"] == "why\n"
    assert fleet.api("logs", job=jobs["service"])["entries"][0]["stdout"] == "crashed\n"
    assert fleet.records(jobs["saving"])[0]["stdout"] == "saved\nsent\n"
    assert fleet.api("status", job=jobs["saving"], index=0)["runs"][0]["ending"] == "evicted"
    assert fleet.cli("results", jobs["files"]).stdout == bytes(600_000)
    fleet.cli("fetch", jobs["files"], "fetched")
    assert (fleet.folder / "fetched/0/out.txt").read_text() == "sent\n"
    later = fleet.submit(command=["cat", "out.txt"], after_each=jobs["files"])
    assert fleet.records(later)[0]["stdout"] == "sent\n"
    assert fleet.status(jobs["finished"])["state"] == "done-with-failures"
    assert fleet.status(fleet.submit(program="p", idempotency_key="kept"))["id"] == jobs["finished"]
    assert fleet.status(jobs["rejected"])["state"] == "rejected"
    outputs = [record["stdout"] for record in fleet.records(jobs["open"])]
    assert outputs == ["old x\n", "old y\n", "new block\n", "new z\n"]
    assert [record["stdout"] for record in fleet.records(jobs["unread"])] == ["new 0\n"]
    if version >= 2:
        assert fleet.cli("results", jobs["long"]).stdout == b"y\n" * 550_000
        assert "its client is silent" in fleet.status(jobs["unattended"])["reason"]
        held = fleet.status(jobs["held"])
        assert (held["held"], held["priority"], held["failed"]) == (True, 1, 1)
        assert f"wait for those of job {jobs['held']}" in fleet.api("explain", job=jobs["stage"])["reason"]
        with fleet.connect() as connection:
            ann = connection.request("meshd.from.ann.api.whoami", {})
            assert (ann["max_cpus"], ann["stored_bytes"] > 600_000) == (1, True)
            assert connection.request("meshd.from.ann.api.results", {"job": jobs["anns"]})["final"]
    else:
        with fleet.connect() as connection:
            assert connection.request("meshd.from.submitter.api.results", {"job": jobs["finished"]})["final"]
    assert fleet.members()["gone"]["cordoned"]
    me = streams.next_message(fleet, "meshd.heartbeat.a", Heartbeat).member
    assert (me.id, me.start) == (store["member"]["id"], store["member"]["start"] + 1)
