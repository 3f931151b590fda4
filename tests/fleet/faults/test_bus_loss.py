"""The bus dies, loses its store, loses one server in three, or goes silent for one daemon."""

import shutil
import time
from contextlib import suppress

import pytest

from tests.fleet.faults.proxy import BlackHoleProxy
from tests.fleet.faults.streams import JOURNAL, force_snapshot, jetstream, stored_messages, stream_of
from tests.fleet.faults.workload import TIMINGS, wait_down
from tests.fleet.files.objects import overwrite, stored
from tests.fleet.harness import wait_until

pytestmark = pytest.mark.thorough


def test_members_work_on_and_hold_their_results_while_the_bus_is_dead(fleet, hold):
    daemons = fleet.start("a", "b")
    work = hold(fleet, 10)
    work.wait_starts(2)

    fleet.bus.kill()
    work.release()
    wait_until(lambda: len(work.lines("ends")) == 2, "the running items to finish")
    # Longer than every timeout: the leader steps down, and everyone has been silent for too long.
    time.sleep(TIMINGS["lease"] + 0.5)
    fleet.bus.start()

    work.finish()
    assert work.repeated() == set()
    assert all(daemon.running for daemon in daemons)


def test_a_job_acknowledged_just_before_the_bus_is_killed_runs(fleet):
    (daemon,) = fleet.start("a")
    daemon.stop()
    with fleet.connect() as connection:
        job = connection.request("meshd.submit", {"command": ["echo", "kept"]})["seq"]
    fleet.bus.kill()

    fleet.bus.start()
    daemon.start()

    wait_until(lambda: fleet.api("jobs")["jobs"], "the job to be admitted")
    assert [record["stdout"] for record in fleet.records(job)] == ["kept\n"]


@pytest.mark.parametrize("loss", ["wiped", "rolled back"])
def test_a_job_that_reuses_an_id_after_the_store_is_lost_gets_only_its_own_results(fleet, hold, loss):
    fleet.start("a", "b")
    backup = fleet.folder / "backup"
    backup.mkdir()
    if loss == "rolled back":
        kept = fleet.submit(command=["echo", "kept"])
        fleet.wait(kept)
        fleet.bus.stop()
        shutil.copytree(fleet.bus.store, backup, dirs_exist_ok=True)
        fleet.bus.start()
    old = hold(fleet, 6, ungated=2)
    wait_until(lambda: fleet.status(old.job)["succeeded"] == 2, "the old job to have results")

    fleet.bus.kill()
    shutil.rmtree(fleet.bus.store)
    backup.rename(fleet.bus.store)
    old.release()
    fleet.bus.start()

    new = hold(fleet, 6)
    assert new.job == old.job
    assert {start.member for start in new.wait_starts(2)} == {"a", "b"}
    new.finish()
    if loss == "rolled back":
        assert [record["stdout"] for record in fleet.records(kept)] == ["kept\n"]


def test_a_stream_that_is_deleted_under_a_live_leader_is_made_again(fleet):
    fleet.start("a")
    assert fleet.run(command=["true"])[0]["ok"]

    for subject in ("meshd.store.results.any", "meshd.submit", JOURNAL):
        name = stream_of(fleet, subject)["config"]["name"]
        assert jetstream(fleet, f"STREAM.DELETE.{name}")["success"]

        assert [record["stdout"] for record in fleet.run(command=["echo", name])] == [f"{name}\n"]


def test_a_job_finishes_when_the_server_that_leads_the_journal_dies(make_fleet, hold):
    # The default patience is what outlasts a JetStream election.
    fleet = make_fleet(servers=3, timings=TIMINGS | {"journal_patience": 10})
    fleet.start("a", "b")
    work = hold(fleet, 20)
    work.wait_starts(2)
    journal = stream_of(fleet, JOURNAL)
    assert journal["config"]["num_replicas"] == 3

    next(server for server in fleet.servers if server.name == journal["cluster"]["leader"]).kill()

    work.finish()
    assert fleet.run(command=["true"])[0]["ok"]


def test_a_cluster_that_restarts_keeps_what_was_stored_before_a_forget_and_a_snapshot(make_fleet):
    fleet = make_fleet(servers=3, timings=TIMINGS | {"journal_patience": 10})
    fleet.start("a")
    job = {"command": ["sh", "-c", "yes | head -c 1M; echo {} > out"], "collect": ["out"], "count": 2}
    kept, forgotten = fleet.submit(**job), fleet.submit(**job)
    records = fleet.records(kept)
    fleet.wait(forgotten)
    before = stored_messages(fleet, "meshd.store.object.any")
    fleet.api("forget", job=forgotten)
    wait_until(lambda: stored_messages(fleet, "meshd.store.object.any") == before // 2, "its objects to go")
    force_snapshot(fleet, "a")

    for server in fleet.servers:
        server.kill()
    for server in fleet.servers:
        server.start()

    assert fleet.records(kept) == records
    assert fleet.cli("results", kept).stdout == b"y\n" * (1 << 20)


def test_what_a_replica_kept_of_a_forgotten_job_goes_once_that_replica_answers(make_fleet):
    """A server that was away during a deletion can keep the messages. Here they are stored again by hand."""
    fleet = make_fleet(servers=3, timings=TIMINGS | {"journal_patience": 10})
    (daemon,) = fleet.start("a")
    job = fleet.submit(command=["touch", "out"], collect=["out"])
    fleet.wait(job)
    (subject,) = stored(fleet)
    fleet.api("forget", job=job)
    wait_until(lambda: not stored(fleet), "its objects to go")
    force_snapshot(fleet, "a")

    daemon.kill()
    overwrite(fleet, subject, b"kept")
    daemon.start()
    wait_until(lambda: not stored(fleet), "the next leader to delete it")

    def gone():
        # Nobody answers during the election.
        with suppress(TimeoutError), fleet.connect() as bus:
            info = bus.request("$JS.API.STREAM.INFO.meshd_OBJECTS", b"", timeout=2) or {}
            return info.get("state", {}).get("messages") == 0

    overwrite(fleet, subject, b"kept")
    assert jetstream(fleet, "STREAM.LEADER.STEPDOWN.meshd_OBJECTS")["success"]
    wait_until(gone, "it to go after the stream's election")


def test_a_cut_off_no_overlap_item_stops_before_it_moves_and_its_member_comes_back(fleet, hold):
    with BlackHoleProxy(fleet.bus.port) as proxy:
        fleet.start("near")
        fleet.start("far", bus={"servers": [proxy.url]})
        fleet.api("cordon", member="near")
        work = hold(fleet, 1, no_overlap=True, prelude="trap '' TERM")
        work.wait_starts(1)
        fleet.api("uncordon", member="near")

        proxy.go_silent()

        assert [start.member for start in work.wait_starts(2)] == ["far", "near"]
        assert work.lines("overlaps") == []
        proxy.recover()
        assert fleet.run(command=["true"], members=["far"])[0]["ok"]
        work.finish()


def test_a_cut_off_leader_is_replaced_and_keeps_its_older_run_when_it_returns(fleet, hold):
    with BlackHoleProxy(fleet.bus.port) as proxy:
        fleet.start("far", bus={"servers": [proxy.url]})
        work = hold(fleet, 1)
        work.wait_starts(1)
        (near,) = fleet.start("near")

        proxy.go_silent()
        wait_down(fleet, "far")
        assert [start.member for start in work.wait_starts(2)] == ["far", "near"]
        proxy.recover()

        wait_until(lambda: fleet.members()["near"]["slots"] == 0, "the younger run to be stopped")
        assert work.finish()[0]["member"] == "far"
        assert fleet.leader() is near
