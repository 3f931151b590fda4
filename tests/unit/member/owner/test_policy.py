import math
import random
from dataclasses import replace
from itertools import groupby

import pytest

from meshd.config.owner import DAY, OwnerSettings
from meshd.member.owner.policy import OwnerPolicy, SensorReadings, Verdict
from meshd.member.owner.sensors import PERIOD
from meshd_protocol.fleet import Device
from meshd_protocol.messages import Availability

GIB = 1 << 30
CALM = SensorReadings(0, 0, 0, 12 * GIB, 16 * GIB, (), math.inf, on_battery=False)
TAKEN = Device(backend="cuda", memory=24 * GIB, share=0, others_memory=24 * GIB)
WORST = {"others_cpu": 1, "cpu_pressure": 1, "memory_pressure": 1, "memory_available": 0, "devices": (TAKEN,)}


class Machine:
    def __init__(self, **settings: object) -> None:
        self.policy = OwnerPolicy(OwnerSettings(**settings))
        self.now = 0.0
        self.verdicts: list[Verdict] = []

    def feel(self, seconds: float = PERIOD, **readings: object) -> Verdict:
        for _ in range(round(seconds / PERIOD)):
            self.now += PERIOD
            self.policy.observe(replace(CALM, **readings), self.now)
            self.verdicts.append(self.policy.verdict(self.now))
            why = self.verdicts[-1].availability.unavailable or ""
            assert "memory" in why or bool(why) == (self.verdicts[-1].action != "run")
        return self.verdicts[-1]

    def busy(self, seconds: float = PERIOD, **readings: object) -> str | None:
        return self.feel(seconds, **readings).availability.busy


@pytest.mark.parametrize(
    ("readings", "reason"),
    [
        ({"others_cpu": 0.5}, "others' cpu 0.50"),
        ({"others_cpu": 0.2, "cpu_pressure": 0.4}, "cpu pressure 0.40"),
        ({"others_cpu": 0.2, "memory_pressure": 0.2}, "memory pressure 0.20"),
        ({"login_idle": 170}, "active login"),
    ],
)
def test_each_signal_makes_a_workstation_busy_fast_and_calm_slowly_and_leaves_a_server_alone(
    readings, reason
):
    machine = Machine()
    assert machine.feel(2, **readings) == Verdict(Availability(busy=reason), "run", 30)
    assert machine.busy(10) == reason
    assert machine.busy(0.5) is None
    assert Machine(policy="server").busy(60, **readings) is None


def test_a_server_is_busy_when_others_use_most_of_it():
    assert Machine(policy="server").busy(2, others_cpu=0.8) == "others' cpu 0.80"


def test_a_brief_spike_is_not_load():
    machine = Machine()
    for _ in range(10):
        assert machine.busy(1.5, others_cpu=1) is None
        machine.feel(1)


def test_pressure_from_our_own_items_does_not_count():
    readings = {"others_cpu": 0.05, "cpu_pressure": 1, "memory_pressure": 1}
    assert Machine().busy(60, **readings) is None
    load = replace(CALM, **readings).load
    assert (load.cpu_pressure, load.memory_pressure) == (0, 0)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("threshold", "pressure"), [(0.25, 0), (0.15, 1)])
def test_an_hour_of_load_that_swings_around_a_threshold_is_one_change(seed, threshold, pressure):
    machine, chance = Machine(), random.Random(seed)
    while machine.now < 3600:
        share = threshold * chance.uniform(0.65, 1.35)
        machine.feel(chance.choice([0.5, 2, 15]), others_cpu=share, cpu_pressure=pressure)
    assert len(list(groupby(machine.verdicts))) == 2


def test_short_lulls_do_not_end_a_busy_spell():
    machine = Machine()
    for _ in range(10):
        machine.feel(2, others_cpu=0.9)
        assert machine.busy(9)


def test_unknown_sensors_count_as_calm_and_end_a_busy_spell():
    machine = Machine()
    machine.feel(5, **WORST, on_battery=True, login_idle=0)
    assert machine.feel(11, **vars(SensorReadings())) == Verdict(Availability(), "run", 30)


def test_off_heeds_only_a_pause():
    machine = Machine(policy="off", on_busy="evict", hours=["Sun"])
    assert machine.feel(60, **WORST, on_battery=True, login_idle=0).availability == Availability()
    machine.policy.paused_until = machine.now + 5
    assert machine.feel(4.5) == Verdict(Availability(unavailable="paused by its owner"), "evict", 30)
    assert machine.feel().action == "run"


def test_every_signal_can_be_turned_off():
    limits = dict.fromkeys(["others_cpu", "cpu_pressure", "memory_pressure", "others_gpu"], 1)
    machine = Machine(**limits, others_vram=0, min_memory=0, idle_after=0, run_on_battery=True)
    assert machine.feel(60, **WORST, on_battery=True, login_idle=0).availability == Availability()


@pytest.mark.parametrize("action", ["freeze", "evict"])
def test_on_busy_stops_items_until_calm(action):
    machine = Machine(on_busy=action, max_grace="2s")
    expected = Availability(busy="active login", unavailable="in use by its owner (active login)")
    assert machine.feel(login_idle=0) == Verdict(expected, action, 2)
    assert machine.feel(10).action == action
    assert machine.feel().action == "run"


def test_frozen_items_are_handed_back_at_the_limit_which_each_spell_starts_anew():
    machine = Machine(on_busy="freeze", freeze_limit="1m")
    for _ in range(2):
        assert machine.feel(60, login_idle=0).action == "freeze"
        assert machine.feel(login_idle=0).action == "evict"
        assert machine.feel(11).action == "run"


@pytest.mark.parametrize("need", [{"memory_available": GIB}, {"memory_pressure": 0.5}])
def test_frozen_items_are_evicted_when_the_owner_needs_what_they_hold_and_are_not_frozen_again(need):
    machine = Machine(on_busy="freeze")
    assert machine.feel(5, others_cpu=0.5).action == "freeze"
    assert machine.feel(2, others_cpu=0.5, **need).action == "evict"
    assert machine.feel(30, others_cpu=0.5).action == "evict"


@pytest.mark.parametrize("policy", ["workstation", "server"])
def test_a_memory_shortage_sheds_items_at_once_with_little_grace_until_there_is_room_to_spare(policy):
    machine = Machine(policy=policy, min_memory="4GiB")
    expected = Verdict(Availability(unavailable="short of memory (3 GiB available)"), "run", 5, 5 * GIB)
    assert machine.feel(memory_available=3 * GIB) == expected
    assert machine.feel(60, memory_available=4 * GIB + 1) == expected
    assert machine.feel(memory_available=5 * GIB).memory_floor is None
    assert not machine.feel(11, memory_available=5 * GIB).availability.unavailable


def test_nothing_runs_on_a_workstations_battery():
    assert Machine().feel(on_battery=True) == Verdict(Availability(unavailable="on battery"), "evict", 30)
    assert Machine(policy="server").feel(on_battery=True).action == "run"


def test_items_are_evicted_when_the_allowed_hours_end():
    machine = Machine(hours="Mon-Fri 18:00-08:00")
    assert machine.feel(minute=DAY + 8 * 60 - 1).action == "run"
    assert machine.feel(minute=DAY + 8 * 60).availability.unavailable == "outside its allowed hours"
    assert machine.feel(minute=DAY + 18 * 60).action == "run"


def test_a_pause_evicts_frozen_items_without_waiting_for_a_reading():
    machine = Machine(on_busy="freeze")
    machine.feel(login_idle=0)
    machine.policy.paused_until = math.inf
    assert machine.policy.verdict(machine.now).action == "evict"


def cards(memory: int | None = 24 * GIB, **first: object) -> tuple[Device, ...]:
    """Two cards, of which the second is idle."""
    return Device(backend="cuda", memory=memory, **first), Device(backend="cuda", index=1, share=1)


@pytest.mark.parametrize("on_busy", ["share", "freeze", "evict"])
@pytest.mark.parametrize(
    ("use", "reason"),
    [
        (cards(share=0.1), "others' gpu 0.90"),
        (cards(others_memory=4 * GIB), "others' vram 4 GiB"),
        (cards(memory=6 * GIB, others_memory=2 * GIB), "others' vram 2 GiB"),
        (cards(memory=None, others_memory=4 * GIB), "others' vram 4 GiB"),
    ],
)
def test_a_workstation_gives_up_the_card_that_its_owner_uses_and_nothing_else(on_busy, use, reason):
    machine = Machine(on_busy=on_busy)
    taken = Availability(devices={"cuda:0": f"in use by its owner ({reason})"})
    assert machine.feel(1.5, devices=use).availability == Availability()
    assert machine.feel(devices=use) == Verdict(taken, "run", 30)
    desktop = cards(memory=12 * GIB, share=0.79, others_memory=5 * GIB // 2)
    assert machine.feel(10, devices=desktop).availability == taken
    assert machine.feel(devices=desktop).availability == Availability()
    assert Machine(policy="server").feel(60, devices=use).availability == Availability()


@pytest.mark.parametrize(
    "devices",
    [
        cards(share=0.7, others_memory=2 * GIB),
        cards(utilization=1, memory_used=24 * GIB),
        cards(unified=True, share=0.5, others_memory=12 * GIB),
    ],
    ids=["a desktop", "use that may be our own", "unified memory"],
)
def test_this_is_not_the_owners_use_of_a_card(devices):
    assert Machine().feel(60, devices=devices).availability == Availability()


def test_a_cards_use_that_swings_around_the_threshold_is_one_change():
    machine = Machine()
    for _ in range(20):
        machine.feel(3, devices=cards(share=0.65))
        machine.feel(15, devices=cards(share=0.78))
    assert len(list(groupby(machine.verdicts))) == 2


@pytest.mark.parametrize("policy", ["workstation", "server", "off"])
def test_a_cards_pause_holds_under_every_policy_until_it_ends(policy):
    machine = Machine(policy=policy)
    machine.policy.devices_paused_until["cuda:1"] = 5
    assert machine.feel(4.5).availability == Availability(devices={"cuda:1": "paused by its owner"})
    assert machine.feel().availability == Availability()
