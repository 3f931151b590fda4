"""Which devices a slot gets, and that the claims on one never exceed it."""

import pytest

from meshd_protocol.limits import GIB
from tests.unit.leader.rig import Rig


def cards(count, **fields):
    return [{"backend": "cuda", "index": at, "memory": 24 * GIB} | fields for at in range(count)]


def rig_with(devices, cpus=16):
    rig = Rig({"a": cpus})
    rig.probe("a", devices)
    return rig


def indexes(rig):
    return [[int(key.split(":")[1]) for key in keys] for keys in rig.claims("a")]


@pytest.mark.parametrize(
    ("fields", "claimed"),
    [
        ({"needs": {"gpus": 1}}, [[0], [1], [2]]),
        ({"needs": {"backends": ["cuda"]}}, [[0], [1], [2]]),
        ({"needs": {"gpus": 2}}, [[0, 1]]),
        ({"needs": {"gpus": 0.5}}, [[0], [1], [2], [0], [1], [2]]),
        ({"needs": {"gpus": 0.5}, "strategy": "binpack"}, [[0], [0], [1], [1], [2], [2]]),
        ({"needs": {"gpus": 1 / 3, "devices": ["a:cuda:1"]}}, [[1], [1], [1]]),
        ({"needs": {"vram": "10G"}}, [[0], [1], [2], [0], [1], [2]]),
        ({"needs": {"gpus": 1, "vram": "1G"}}, [[0], [1], [2]]),
        ({"needs": {"gpus": 0.1, "vram": "13G"}}, [[0], [1], [2]]),
        ({"needs": {"devices": ["a:cuda:0", "a:cuda:2", "b:cuda:1"]}}, [[0, 2]]),
        ({"needs": {"gpus": 1, "devices": ["a:cuda:0", "a:cuda:2"]}}, [[0], [2]]),
        ({"count": 2}, [[], []]),
    ],
)
def test_slots_get_what_their_job_needs_until_the_devices_are_full(fields, claimed):
    rig = rig_with(cards(3))
    rig.submit(**{"count": 100} | fields)
    assert indexes(rig) == claimed


@pytest.mark.parametrize("first", [{"gpus": 0.1}, {"vram": "1G"}, {"gpus": 1}])
def test_a_whole_device_shares_with_nothing_across_jobs_and_leaders(first):
    rig = rig_with(cards(1))
    holder = rig.submit(needs=first)
    rig.elect()
    whole = rig.submit(needs={"gpus": 1})
    rig.advance(1)
    assert rig.running("a") == [(holder, 0)]
    assert rig.leader.state.leases.granted == 0
    rig.finish("a")
    rig.submit(needs={"vram": "1M"})
    assert rig.running("a") == [(whole, 0)]


def test_a_slot_never_mixes_backends():
    rig = rig_with([*cards(1), *cards(1, backend="rocm")])
    job = rig.submit(needs={"gpus": 2})
    assert rig.status(job).reason == "no member can run it (a: devices 2: it has 1)"


def test_the_device_that_others_use_least_goes_first():
    rig = Rig({"a": 1})
    rig.probe("a", [card | {"share": share} for card, share in zip(cards(3), (0.2, 1, 0.6), strict=True)])
    rig.advance(1)
    rig.submit(needs={"gpus": 1})
    assert indexes(rig) == [[1]]


def test_stated_vram_waits_until_other_people_give_it_up():
    rig = rig_with(cards(1, others_memory=20 * GIB))
    rig.advance(1)
    job = rig.submit(needs={"vram": "8G"})
    assert rig.ask("explain", job=job)["reason"].endswith("memory that other people hold")
    rig.probe("a", cards(1, others_memory=GIB))
    rig.advance(1)
    assert indexes(rig) == [[0]]


def test_what_an_idle_driver_holds_bars_no_claim():
    rig = rig_with(cards(1, others_memory=300 << 20))
    rig.advance(1)
    rig.submit(count=9, needs={"vram": "6G"})
    assert len(rig.runs) == 4


def test_named_tpu_chips_are_taken_as_named_but_never_by_three():
    rig = rig_with(cards(4, backend="tpu"))
    three = rig.submit(needs={"devices": ["a:tpu:0", "a:tpu:1", "a:tpu:2"]})
    rig.submit(needs={"devices": ["a:tpu:1", "a:tpu:2"]})
    assert (indexes(rig), "go by 1, 2, 4 or 8" in rig.status(three).reason) == ([[1, 2]], True)


def test_a_reserve_is_not_for_claims():
    rig = rig_with(cards(1, reserved=10 * GIB))
    job = rig.submit(needs={"vram": "20G"})
    assert "devices 1 with 20 GiB: it has 0 (the largest has 14 GiB)" in rig.status(job).reason
    rig.submit(count=9, needs={"vram": "5G"})
    assert indexes(rig) == [[0], [0]]


def test_vram_on_a_unified_device_is_ram_too():
    rig = rig_with(cards(1, backend="mps", unified=True))
    rig.submit(count=9, needs={"vram": "3G"})
    assert len(rig.runs) == 2


def test_tpu_chips_go_in_aligned_blocks_and_never_by_three():
    rig = rig_with(cards(4, backend="tpu"))
    rig.submit(needs={"gpus": 1})
    rig.submit(needs={"gpus": 2})
    assert indexes(rig) == [[0], [2, 3]]
    assert "TPU chips go by 1, 2, 4 or 8" in rig.status(rig.submit(needs={"gpus": 3})).reason


def test_only_the_item_on_a_broken_device_moves_and_it_is_not_charged():
    rig = rig_with(devices := cards(3))
    job = rig.submit(count=2, attempts=1, needs={"gpus": 1})
    devices[0] |= {"healthy": False, "problem": "Xid 79"}
    rig.probe("a", devices)
    rig.obey_stops()
    assert (rig.running("a"), indexes(rig)) == ([(job, 1), (job, 0)], [[1], [2]])
    assert rig.grants("a")[1].attempt == 1


def test_a_job_waits_for_a_device_that_is_out_and_says_why():
    rig = rig_with(cards(1))
    rig.sense("a", devices={"cuda:0": "paused by its owner"})
    job = rig.submit(needs={"gpus": 1})
    assert "for now it has 0 (cuda:0: paused by its owner)" in rig.status(job).reason
    rig.sense("a")
    assert rig.running("a") == [(job, 0)]


@pytest.mark.parametrize("scarce", [{"gpus": 1}, {"memory": 8 * GIB}], ids=["devices", "memory"])
def test_work_of_lower_priority_gets_the_cpus_that_a_waiting_job_cannot_use(scarce):
    rig = rig_with(cards(1), cpus=2)
    for _ in range(2):
        rig.submit(count=9, needs=scarce, priority=5)
    plain = rig.submit(count=9)
    for _ in range(8):
        rig.advance(2)
        assert rig.finish("a", which=1).job == plain


def test_fractions_cannot_starve_a_job_that_needs_the_whole_device():
    rig = rig_with(cards(1))
    rig.submit(count=1000, needs={"gpus": 0.25})
    whole = rig.submit(needs={"gpus": 1})
    rig.advance(4)
    assert [rig.finish("a").job for _ in range(5)][-1] == whole
