import pytest

from meshd.base.effects import Tick
from meshd.member.core.events import Leave, Progress, Sensed, Stop
from meshd_protocol.messages import Availability, Beacon, Epoch, Load
from meshd_protocol.ranges import Ranges
from meshd_protocol.resources import Claim, Part
from tests.unit.member.talk import BATCH, ME, actions, granting, listed, orders, sent, started

CLAIM = Claim(millicpus=2000, port=20000)
PART = granting(1, gang=2, holding={"claim": CLAIM, "part": Part(gang="g", rank=0, size=2), "waiting": True})
REPLICA = granting(1, replicas=1, holding={"claim": CLAIM.model_copy(update={"millicpus": 100})})
START = orders(2, start=["e-1"])
NEW_LEADER = Beacon(epoch=Epoch(number=3, token="f"), leader=ME, sent=0)
EVICT, FREEZE = (Sensed(Availability(unavailable="owner"), Load(), [], each) for each in ("evict", "freeze"))


def withdrawn(effects):
    return [each.gang for each in sent(effects)["heartbeat"].evictions]


def test_a_part_holds_its_claim_at_once_and_runs_once_when_it_is_started(member):
    effects = member.handle(PART, 0)
    assert (actions(effects), sent(effects)["heartbeat"].leases[0].waiting) == ([], True)
    assert listed(member.handle(granting(2), 0)) == ["e-1"]
    assert listed(member.handle(granting(3, slot="s1", holding={"claim": CLAIM}), 0)) == ["e-1"]
    effects = member.handle(orders(4, start=["e-1", "e-9"]), 0)
    assert (started(effects), sent(effects)["heartbeat"].leases[0].waiting) == (["e-1"], False)
    assert member.handle(orders(5, start=["e-1"]), 0) == []


@pytest.mark.parametrize("event", [EVICT, FREEZE, NEW_LEADER, Leave()])
def test_a_waiting_part_is_withdrawn_and_never_starts(member, event):
    member.handle(PART, 0)
    effects = member.handle(event, 0)
    assert (listed(effects), withdrawn(effects)) == ([], ["g"])
    assert started(member.handle(START, 0)) == []


def test_a_part_whose_start_never_comes_gives_its_claim_back(member):
    member.handle(PART, 0)
    while member.holdings.leases:
        member.handle(Tick(), now := member.wake_at)
    assert now == 8
    assert started(member.handle(granting(2), now)) == ["e-2"]


def test_a_start_that_waited_through_a_sleep_starts_nothing(member):
    member.handle(PART, 0)
    assert started(member.handle(START, 60)) == []


def test_a_running_part_outlasts_its_leader(member):
    member.handle(PART, 0)
    member.handle(START, 0)
    effects = member.handle(NEW_LEADER, 60)
    assert (actions(effects), listed(effects), withdrawn(effects)) == ([], ["e-1"], [])


@pytest.mark.parametrize("event", [EVICT, FREEZE, Leave()])
def test_an_evicted_part_is_reported_at_once_and_for_as_long_as_the_leader_could_have_missed_it(
    member, event
):
    member.handle(PART, 0)
    member.handle(START, 0)
    effects = member.handle(event, 0)
    assert (actions(effects), withdrawn(effects)) == ([Stop("e-1", 10)], ["g"])
    assert withdrawn(member.handle(Tick(), 9)) == ["g"]
    assert withdrawn(member.handle(Progress("e-1", ended=True, evicted=Ranges.of([1])), 10)) == ["g"]
    assert withdrawn(member.handle(Tick(), 14)) == ["g"]
    assert withdrawn(member.handle(Tick(), 16)) == []


def test_a_part_that_its_slot_hands_back_unrun_is_withdrawn(member):
    member.handle(PART, 0)
    member.handle(START, 0)
    assert withdrawn(member.handle(Progress("e-1", ended=True), 0)) == ["g"]


def test_a_part_that_was_revoked_first_is_not_withdrawn(member):
    member.handle(PART, 0)
    member.handle(START, 0)
    member.handle(orders(3, revoke=["e-1"]), 0)
    member.handle(EVICT, 0)
    assert withdrawn(member.handle(Progress("e-1", ended=True, evicted=Ranges.of([1])), 0)) == []


def test_a_part_that_ends_by_itself_is_not_withdrawn(member):
    member.handle(PART, 0)
    member.handle(START, 0)
    assert withdrawn(member.handle(Progress("e-1", (BATCH,), ended=True), 1)) == []


def test_a_revocation_outranks_a_start_in_the_same_orders(member):
    member.handle(PART, 0)
    effects = member.handle(orders(2, start=["e-1"], revoke=["e-1"]), 0)
    assert (actions(effects), listed(effects), withdrawn(effects)) == ([], [], [])


@pytest.mark.parametrize("event", [FREEZE, orders(2, revoke=["e-1"]), Progress("e-1", (BATCH,), ended=True)])
def test_a_replica_is_ready_from_when_its_port_answers_until_it_is_stopped_or_ends(member, event):
    member.handle(REPLICA, 0)
    assert sent(member.handle(Progress("e-1", ready=True), 0))["heartbeat"].leases[0].ready
    assert not sent(member.handle(event, 0))["heartbeat"].leases[0].ready


def test_a_replica_is_evicted_where_an_item_is_frozen_and_is_not_ready_again(member):
    member.handle(REPLICA, 0)
    assert actions(member.handle(FREEZE, 0)) == [Stop("e-1", 10)]
    assert not sent(member.handle(Progress("e-1", ready=True), 1))["heartbeat"].leases[0].ready


def test_two_slots_never_share_a_port(member):
    member.handle(REPLICA, 0)
    twin = granting(2, replicas=1, holding={"claim": REPLICA.grants[0].lease.claim})
    assert listed(member.handle(twin, 0)) == ["e-1"]
