import pytest

from meshd.member.core.events import (
    Exit,
    Extend,
    Leave,
    NotStored,
    Progress,
    Sensed,
    Stop,
    StoreBatch,
    Stored,
    Tick,
)
from meshd_protocol.messages import Availability, Beacon, Epoch, Incarnation, Load
from meshd_protocol.ranges import NOTHING
from tests.unit.member.talk import BATCH, ME, actions, granting, listed, orders, sent, started


def test_it_reports_everything_to_a_new_leader_and_then_only_heartbeats(member):
    member.handle(granting(1), 0)
    effects = member.handle(Beacon(epoch=Epoch(number=3, token="f"), leader=ME, sent=0), 0)
    assert list(sent(effects)) == ["busy", "inventory", "perf", "heartbeat"]
    assert listed(effects) == ["e-1"]
    assert list(sent(member.handle(Tick(), member.wake_at))) == ["heartbeat"]


@pytest.mark.parametrize(
    "job",
    [
        {"needs": {"cpus": 2}},
        {"needs": {"memory": "8G"}},
        {"program": "other"},
        {"program": None, "command": ["true"]},
        {"no_overlap": True},
    ],
    ids=["cpus in use", "memory in use", "not offered", "ad hoc", "no_overlap with no answered heartbeat"],
)
def test_it_refuses_a_lease_that_it_should_not_run_and_says_so_at_once(member, job):
    assert started(member.handle(granting(1, needs={"memory": "1G"}), 0)) == ["e-1"]
    effects = member.handle(granting(2, **job), 0)
    assert (started(effects), listed(effects)) == ([], ["e-1"])


def test_it_takes_no_lease_while_unavailable(member):
    member.handle(Sensed(Availability(unavailable="paused by its owner"), Load(), []), 0)
    assert listed(member.handle(granting(1), 0)) == []


@pytest.mark.parametrize(
    "change",
    [
        {"serial": 1},
        {"epoch": Epoch(number=1, token="old")},
        {"epoch": Epoch(number=2, token="twin")},
        {"to": Incarnation(name="a", id="a", start=0)},
    ],
    ids=["repeated", "older epoch", "same number from another store", "for an earlier start"],
)
def test_stale_orders_are_ignored(member, change):
    member.handle(granting(1), 0)
    assert member.handle(granting(2).model_copy(update=change), 0) == []


def test_a_lease_is_held_until_its_result_is_acknowledged(member):
    member.handle(granting(1), 0)
    assert actions(member.handle(Progress("e-1", (BATCH,), ended=True), 0)) == [StoreBatch(BATCH)]
    assert actions(member.handle(NotStored(), 0)) == []
    effects = member.handle(Tick(), 1)
    assert (actions(effects), listed(effects)) == ([StoreBatch(BATCH)], ["e-1"])
    heartbeat = sent(member.handle(Stored(41), 2))["heartbeat"]
    assert (heartbeat.leases, heartbeat.results_seq) == ([], 41)


def test_a_full_results_stream_makes_it_unavailable_until_the_result_is_stored(member):
    member.handle(granting(1), 0)
    member.handle(Progress("e-1", (BATCH,), ended=True), 0)
    effects = member.handle(NotStored(full="results"), 0)
    assert "results stream is full" in sent(effects)["busy"].availability.unavailable
    member.handle(Tick(), 1)
    assert sent(member.handle(Stored(1), 1))["busy"].availability == Availability()


@pytest.mark.parametrize("answer", [Stored(1), NotStored(full="results")])
def test_a_stopped_item_is_handed_back_once_its_output_is_stored_or_finds_no_room(member, answer):
    output = BATCH.model_copy(update={"items": NOTHING, "stopped": BATCH.items})
    member.handle(granting(1), 0)
    effects = member.handle(Progress("e-1", (output,), ended=True, evicted=BATCH.items), 0)
    assert (actions(effects), listed(effects)) == ([StoreBatch(output)], ["e-1"])
    assert listed(member.handle(answer, 0)) == []
    assert member.availability == Availability()


def test_a_queued_lease_starts_when_the_one_before_it_ends(member):
    member.handle(granting(1), 0)
    assert started(member.handle(granting(2, slot="s1"), 0)) == []
    assert started(member.handle(Progress("e-1", (BATCH,), ended=True), 0)) == ["e-2"]


@pytest.mark.parametrize(
    "event",
    [Progress("e-1", overran=True), Sensed(Availability(busy="cpu"), Load(), []), orders(3, revoke=["e-2"])],
    ids=["overrun", "turned busy", "revoked"],
)
def test_a_queued_lease_is_handed_back(member, event):
    member.handle(granting(1), 0)
    member.handle(granting(2, slot="s1"), 0)
    assert listed(member.handle(event, 0)) == ["e-1"]


def test_a_revoked_lease_is_listed_until_its_processes_are_gone(member):
    member.handle(granting(1, grace=7), 0)
    effects = member.handle(orders(2, revoke=["e-1"]), 1)
    assert (actions(effects), listed(effects)) == ([Stop("e-1", 7)], ["e-1"])
    assert listed(member.handle(Progress("e-1", ended=True), 1)) == []


def test_a_no_overlap_lease_runs_from_when_the_answered_heartbeat_was_sent(member):
    (run,) = actions(member.handle(granting(1, answers=1, no_overlap=True), 0.5))
    assert run.expires == 15
    beat = sent(member.handle(Tick(), 3))["heartbeat"].beat
    assert actions(member.handle(orders(2, answers=beat, renew=["e-1"]), 9)) == [Extend("e-1", 18)]


def test_an_answer_that_waited_through_a_sleep_does_not_revive_a_lease(member):
    member.handle(granting(1, answers=1, no_overlap=True), 0)
    beat = sent(member.handle(Tick(), 10))["heartbeat"].beat
    assert [type(each) for each in actions(member.handle(orders(2, answers=beat, renew=["e-1"]), 16))] == [
        Stop
    ]


def test_it_leaves_only_after_its_last_result_is_stored(member):
    member.handle(granting(1, grace=3600), 0)
    assert actions(member.handle(Leave(), 0)) == [Stop("e-1", 10)]
    assert actions(member.handle(Progress("e-1", (BATCH,), ended=True), 0)) == [StoreBatch(BATCH)]
    effects = member.handle(Stored(1), 0)
    assert (actions(effects), sent(effects)["heartbeat"].leaving) == ([Exit()], True)


def test_it_exits_when_another_daemon_has_its_name(member):
    (effect,) = actions(member.handle(orders(0, name_taken=True), 0))
    assert "named 'a'" in effect.error
