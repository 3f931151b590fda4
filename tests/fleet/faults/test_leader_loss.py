"""The leader is killed or frozen, or every daemon goes at once."""

import pytest

from meshd_protocol import codec
from meshd_protocol.job import JobDocument
from meshd_protocol.messages import Beacon, Grant, Heartbeat, Holding, Orders
from meshd_protocol.ranges import Ranges
from tests.fleet.faults.streams import next_message
from tests.fleet.faults.workload import followers, wait_down
from tests.fleet.harness import wait_until


@pytest.mark.thorough
def test_a_new_leader_adopts_running_items_and_reruns_only_the_dead_leaders(fleet, hold):
    fleet.start("a", "b", "c")
    work = hold(fleet, 12)
    work.wait_starts(3)
    leader = fleet.leader()

    leader.kill()
    wait_down(fleet, leader.name)

    work.finish()
    assert work.repeated() == work.started_on(leader) != set()


@pytest.mark.thorough
def test_work_goes_on_past_a_frozen_leader_whose_late_leases_are_refused(fleet, hold):
    fleet.start("a", "b")
    work = hold(fleet, 8)
    work.wait_starts(2)
    old, (new,) = fleet.leader(), followers(fleet)
    old_epoch = next_message(fleet, "meshd.leader", Beacon).epoch
    old.freeze()
    records = work.finish()

    lease = Holding(epoch=old_epoch, number=99, job=99, token="late", slot="late", items=Ranges.span(0, 1))
    late = Orders(
        epoch=old_epoch,
        to=next_message(fleet, f"meshd.heartbeat.{new.name}", Heartbeat).member,
        serial=10**6,
        grants=[Grant(lease=lease, attempt=1, start=1)],
        specs={"late": JobDocument(command=["touch", str(fleet.folder / "late")]).packed()},
    )
    with fleet.connect() as connection:
        connection.publish(f"meshd.lease.{new.name}", codec.encode(late))
        connection.flush()
    old.thaw()

    for daemon in (new, old):
        assert fleet.run(command=["true"], members=[daemon.name])[0]["ok"]
    assert not (fleet.folder / "late").exists()
    assert fleet.records(work.job) == records
    assert fleet.leader() is new


@pytest.mark.thorough
def test_a_job_survives_every_daemon_being_killed_and_keeps_its_finished_items(fleet, hold):
    daemons = fleet.start("a", "b", "c")
    work = hold(fleet, 20, ungated=8)
    wait_until(lambda: fleet.status(work.job)["succeeded"] == 8, "the ungated items to be recorded")

    for daemon in daemons:
        daemon.kill()
    for daemon in daemons:
        daemon.start()

    work.finish()
    assert work.repeated().isdisjoint(range(8))


@pytest.mark.thorough
def test_keys_cordons_and_deadlines_outlive_their_leader(fleet):
    fleet.start("a", "b")
    leader, (survivor,) = fleet.leader(), followers(fleet)
    fleet.api("cordon", member=survivor.name)
    document = {"command": ["true"], "members": [survivor.name]}
    keyed = fleet.submit(**document, idempotency_key="nightly")
    doomed = fleet.submit(**document, deadline=2)

    leader.kill()

    assert fleet.wait(doomed)["state"] == "expired"
    repeat = fleet.status(fleet.submit(**document, idempotency_key="nightly"))
    assert (repeat["id"], repeat["state"]) == (keyed, "waiting")
    fleet.api("uncordon", member=survivor.name)
    assert fleet.wait(keyed)["state"] == "done"
