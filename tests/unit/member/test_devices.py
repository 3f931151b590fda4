import pytest

from meshd.base.effects import Tick
from meshd.config.fleet import Timings
from meshd.member.core.events import Addressed, Freeze, Probed, Progress, Sensed, Stop, Vacate
from meshd.member.core.machine import MemberMachine
from meshd.member.devices.survey import Survey
from meshd_protocol.fleet import Device
from meshd_protocol.limits import GIB
from meshd_protocol.messages import Availability, Beacon, DeviceLoad, Load
from meshd_protocol.resources import WHOLE, Claim, DeviceClaim
from meshd_protocol.subjects import Subjects
from tests.unit.leader.rig import offer
from tests.unit.member.talk import BATCH, EPOCH, ME, actions, granting, listed, sent, started


def card(index, **more):
    return Device(**{"backend": "cuda", "index": index, "uuid": f"GPU-{index}", "memory": 8 * GIB} | more)


def probed(*devices, **more):
    return Probed(Survey(list(devices), **more))


def on(number, *indexes, millis=WHOLE, memory=0, **more):
    devices = [DeviceClaim(backend="cuda", index=each, millis=millis, memory=memory) for each in indexes]
    return granting(number, holding={"claim": Claim(millicpus=100, devices=devices)}, **more)


def owner_uses(*keys, action="run"):
    return Sensed(Availability(devices=dict.fromkeys(keys, "in use by its owner")), Load(), [], action, 7)


@pytest.fixture
def member():
    """It has two cards."""
    configured = offer(cpus=2, labels={"room": "lab"}, engines=["llama.cpp"], allow_adhoc=True)
    member = MemberMachine(ME, configured, Subjects(), Timings())
    member.handle(probed(card(0), card(1)), 0)
    member.handle(Beacon(epoch=EPOCH, leader=ME, sent=0), 0)
    return member


@pytest.fixture
def working(member):
    """Lease e-1 holds card 0, e-2 holds card 1, and e-3 no card."""
    for each in (on(1, 0), on(2, 1), granting(3)):
        assert started(member.handle(each, 0))
    return member


def test_moving_figures_go_in_the_next_heartbeat_and_make_no_new_inventory(member):
    digest = member.stock.offer.digest
    assert member.handle(probed(card(0, share=0.5, memory_used=GIB), card(1)), 0) == []
    heartbeat = sent(member.handle(Tick(), 1))["heartbeat"]
    assert heartbeat.inventory == digest
    assert heartbeat.device_loads["cuda:0"] == DeviceLoad(share=0.5, memory_used=GIB)


@pytest.mark.parametrize(
    "event",
    [
        probed(card(0), card(1, healthy=False)),
        probed(card(0)),
        probed(card(0), card(1), errors={"rocm": "timed out"}),
        probed(card(0), card(1), labels={"slice": "s"}),
        Addressed("10.0.0.5"),
    ],
)
def test_a_changed_fact_is_announced_at_once_and_only_once(member, event):
    digest = member.stock.offer.digest
    messages = sent(member.handle(event, 0))
    assert messages["heartbeat"].inventory == messages["inventory"].offer.digest != digest
    assert member.handle(event, 0) == []


def test_configured_labels_outrank_and_outlast_a_probes(member):
    member.handle(probed(labels={"room": "cloud", "slice": "s"}), 0)
    assert member.stock.offer.labels == {"room": "lab", "slice": "s"}
    member.handle(probed(), 0)
    assert member.stock.offer.labels == {"room": "lab"}


def test_a_slot_is_told_its_own_devices_and_all_that_are_present(member):
    (run,) = actions(member.handle(on(1, 1), 0))
    assert (run.devices, run.present) == ((card(1),), (card(0), card(1)))


@pytest.mark.parametrize(
    "second",
    [
        on(2, 0),
        on(2, 0, millis=501),
        on(2, 0, millis=0, memory=5 * GIB),
        on(2, 7),
        on(2, 1, 1),
        on(2, 1, slot="s1"),
    ],
    ids=["whole", "fraction", "memory", "no such card", "one card twice", "another claim in the same slot"],
)
def test_it_refuses_a_claim_that_exceeds_a_device(member, second):
    member.handle(on(1, 0, millis=500, memory=4 * GIB), 0)
    assert listed(member.handle(second, 0)) == ["e-1"]
    assert started(member.handle(on(3, 0, millis=500, memory=4 * GIB), 0)) == ["e-3"]


def test_a_device_stays_claimed_until_its_slots_processes_are_gone(member):
    member.handle(on(1, 0), 0)
    member.handle(on(2, 0, slot="s1"), 0)
    member.handle(Progress("e-1", (BATCH,), ended=True), 0)
    assert started(member.handle(on(3, 0), 0)) == []
    member.handle(Progress("e-2", ended=True), 0)
    assert started(member.handle(on(4, 0), 0)) == ["e-4"]


@pytest.mark.parametrize(
    ("event", "grace"),
    [
        (probed(card(0, healthy=False), card(1)), 1),
        (probed(card(1)), 1),
        (owner_uses("cuda:0"), 7),
    ],
    ids=["unhealthy", "vanished", "the owner's"],
)
def test_only_what_holds_a_lost_device_is_evicted_and_nothing_new_goes_there(working, event, grace):
    working.handle(on(4, 0, slot="s1"), 0)
    effects = working.handle(event, 0)
    assert actions(effects) == [Stop("e-1", grace), Vacate(frozenset(["cuda:0"]))]
    assert listed(effects) == ["e-1", "e-2", "e-3"]
    assert working.handle(event, 0.5) == []
    assert "e-5" not in listed(working.handle(on(5, 0, slot="s1"), 0.5))
    working.handle(Progress("e-1", ended=True), 0.5)
    assert listed(working.handle(on(6, 0), 0.5)) == ["e-2", "e-3"]

    working.handle(probed(card(0), card(1)), 0.5)
    working.handle(owner_uses(), 0.5)
    assert started(working.handle(on(7, 0), 0.5)) == ["e-7"]


def test_an_item_that_hangs_in_a_broken_devices_driver_is_handed_back_all_the_same(working):
    working.handle(probed(card(1)), 0)
    while "e-1" in working.holdings.leases:
        effects = working.handle(Tick(), now := working.wake_at)
    assert (now, listed(effects)) == (3, ["e-2", "e-3"])
    assert [each.items for each in sent(effects)["heartbeat"].evictions] == [BATCH.items]
    assert actions(working.handle(Progress("e-1", (BATCH,), ended=True), 60)) == []


def test_a_lease_that_queued_behind_a_hung_item_is_handed_back_with_it(working):
    working.handle(probed(card(1)), 0)
    working.handle(probed(card(0), card(1)), 1)
    working.handle(on(4, 0, slot="s1"), 1)
    assert "e-4" in working.holdings.leases
    assert listed(working.handle(Tick(), 3)) == ["e-2", "e-3"]
    working.holdings.validate()


def test_a_no_overlap_item_that_hangs_there_is_held_until_it_is_gone(member):
    member.handle(on(1, 0, answers=1, no_overlap=True), 0)
    member.handle(probed(card(1)), 0)
    assert listed(member.handle(Tick(), 60)) == ["e-1"]


def test_a_degraded_device_is_still_used(working):
    assert actions(working.handle(probed(card(0, problem="enps0 is down"), card(1)), 0)) == []


def test_another_card_under_a_claimed_index_evicts(working):
    effects = working.handle(probed(card(0, uuid="GPU-1")), 0)
    assert [each.lease for each in actions(effects) if isinstance(each, Stop)] == ["e-1", "e-2"]


def test_a_fault_cuts_a_longer_grace_short(working):
    working.handle(owner_uses("cuda:0"), 0)
    assert actions(working.handle(probed(card(1)), 1)) == [Stop("e-1", 1)]


def test_the_owners_card_is_cleared_while_the_rest_is_frozen(working):
    assert actions(working.handle(owner_uses("cuda:1", action="freeze"), 0)) == [
        Stop("e-2", 7),
        Vacate(frozenset(["cuda:1"])),
        Freeze("e-1", frozen=True),
        Freeze("e-3", frozen=True),
    ]


def test_taking_the_machine_back_clears_warm_runners_from_every_card(member):
    assert actions(member.handle(owner_uses(action="evict"), 0)) == [Vacate(frozenset(["cuda:0", "cuda:1"]))]


def test_a_models_placement_overrides_its_needs(member):
    needs = {"gpus": 4, "devices": ["a:cuda:0", "b:cuda:0"]}
    assert started(member.handle(on(1, 0, needs=needs), 0)) == []
    model = {"program": None, "model": {"engine": "llama.cpp", "path": "/m.gguf"}}
    assert started(member.handle(on(2, 0, needs=needs, **model), 0)) == ["e-2"]
