from dataclasses import replace

from meshd.config.member import DeviceSettings
from meshd.member.devices.probes.reading import ProbeReading, Sample
from meshd.member.devices.survey import AdapterFault, DeviceTracker, OwnUse
from meshd_protocol.fleet import Device

A, B = (
    Sample(name, n, n, uuid=name, memory=1000, memory_used=100, processes=[]) for n, name in enumerate("ab")
)
FAILED = ProbeReading.failed("no answer")


class Clocked:
    def __init__(self, **settings: object) -> None:
        self.tracker = DeviceTracker("rocm", DeviceSettings(stable_after=10, lost_after=60, **settings))
        self.first = self.see(0, A, B)

    def take(self, now: float, reading: ProbeReading, faults: dict | None = None) -> list[Device]:
        self.tracker.observe(reading, OwnUse(), now)
        return self.tracker.devices(faults or {}, now)

    def see(self, now: float, *samples: Sample) -> list[Device]:
        return self.take(now, ProbeReading(list(samples)))


def health(devices: list[Device]) -> list[bool]:
    return [device.healthy for device in devices]


def test_a_faulty_device_leaves_at_once_and_returns_after_a_whole_stable_period():
    rig, broken = Clocked(), replace(A, fault="Xid 79")
    assert health(rig.see(1, broken, B)) == [False, True]
    assert health(rig.see(8, broken, B)) == [False, True]
    assert rig.see(17, A, B)[0].problem == "waiting to be stable after: Xid 79"
    assert rig.see(18, A, B) == rig.first


def test_a_probe_that_fails_makes_figures_unknown_and_evicts_nothing_until_it_is_lost():
    rig = Clocked()
    # However long ago the last reading was: the machine may have slept.
    for now in (500, 520, 559):
        devices = rig.take(now, FAILED)
        assert [(each.healthy, each.memory, each.memory_used, each.share) for each in devices] == [
            (True, 1000, None, None)
        ] * 2
    assert rig.tracker.note == "no answer"
    assert health(rig.take(560, FAILED)) == [False, False]
    assert rig.see(570, A, B) == rig.first


def test_silence_is_no_recovery():
    rig = Clocked()
    rig.take(1, ProbeReading([A, B]), {0: AdapterFault("adapters down", fatal=True)})
    assert health(rig.take(30, FAILED)) == [False, True]
    assert health(rig.see(31, A, B)) == [False, True]


def test_a_degraded_device_is_still_used():
    devices = Clocked().take(
        1, ProbeReading([replace(A, warning="hot"), B]), {1: AdapterFault("one down", fatal=False)}
    )
    assert [(each.healthy, each.problem) for each in devices] == [(True, "hot"), (True, "one down")]


def test_when_a_card_vanishes_the_next_keeps_its_index_and_gets_a_new_number_in_the_mask():
    rig, moved = Clocked(), replace(B, index=0, ordinal=0)
    assert health(rig.see(1, moved)) == [True, True]
    gone, left = rig.see(2, moved)
    assert (gone.healthy, gone.problem) == (False, "it has vanished")
    assert (left.healthy, left.index, left.ordinal, left.uuid) == (True, 1, 0, "b")
    assert rig.see(12, A, B) == rig.first


def test_one_reading_that_lacks_a_card_changes_nothing():
    rig = Clocked()
    for now in range(1, 9, 2):
        assert health(rig.see(now, A)) == [True, True]
        assert rig.see(now + 1, A, B) == rig.first


def test_a_device_in_anothers_place_starts_unhealthy_so_that_old_claims_end():
    rig, new = Clocked(), replace(A, identity="c", uuid="c")
    assert [each.uuid for each in rig.see(1, new, B)] == ["a", "b"]
    assert [(each.uuid, each.healthy) for each in rig.see(2, new, B)] == [("c", False), ("b", True)]
    assert health(rig.see(12, new, B)) == [True, True]


def test_a_new_card_takes_no_index_that_is_in_use():
    devices = Clocked().see(
        1, replace(A, identity="c", uuid="c"), replace(A, ordinal=1), replace(B, ordinal=2)
    )
    assert [(each.uuid, each.ordinal, each.healthy) for each in devices] == [
        ("a", 1, True),
        ("b", 2, True),
        ("c", 0, True),
    ]


def test_a_known_size_outlasts_a_garbled_reading():
    assert Clocked().see(1, replace(A, memory=None, memory_used=None), B)[0].memory == 1000


def test_the_most_specific_reserve_holds_and_is_at_most_the_device():
    assert [each.reserved for each in Clocked(reserve={"rocm": 10, "rocm:1": "1GiB"}).first] == [10, 1000]
    assert [each.reserved for each in Clocked(reserve=7).first] == [7, 7]


def test_a_reason_that_differs_only_in_its_numbers_is_no_news():
    rig, notes = Clocked(), []
    for why in ("failed at 12:00:09", "failed at 12:00:10", "crashed"):
        rig.take(1, ProbeReading.failed(why))
        notes.append(rig.tracker.note)
    assert notes == ["failed at 12:00:09", "failed at 12:00:09", "crashed"]


def test_after_a_fatal_event_a_device_stays_out_until_it_is_resumed():
    rig = Clocked()
    rig.see(1, replace(A, fatal_event="Xid 119"), B)
    assert rig.see(5000, A, B)[0].problem == "Xid 119; reset it, and run `meshd resume`"
    assert rig.tracker.broken == ["a"]
    rig.tracker.resume(["rocm:1"])
    assert health(rig.see(6000, A, B)) == [False, True]
    rig.tracker.resume(["rocm:0"])
    assert rig.see(6010, A, B) == rig.first


def test_a_reset_that_the_driver_shows_brings_the_device_back():
    rig, asks = Clocked(), replace(A, fault="it needs a reset")
    rig.see(1, replace(asks, fatal_event="Xid 48"), B)
    assert health(rig.see(100, asks, B)) == [False, True]
    assert rig.see(110, A, B) == rig.first


def test_built_in_graphics_is_offered_only_where_it_is_named_and_keeps_its_place_in_the_mask():
    graphics = replace(A, built_in=True)
    assert [(each.index, each.ordinal) for each in Clocked().see(1, graphics, B)] == [(1, 1)]
    assert len(Clocked(include=["rocm:0"]).see(1, graphics, B)) == 2
