import pytest

from meshd.member.devices.probes.base import ProbeError
from meshd.member.devices.probes.child import VisibilityMask
from meshd.member.devices.probes.nvidia import NvidiaProbe
from meshd.member.devices.probes.reading import Process
from tests.hardware.machine import GIB, Machine, card

NOT_SUPPORTED, NO_PERMISSION, LOST, UNKNOWN = 3, 4, 15, 999


def probe(machine: Machine, *cards: dict, **state: object) -> NvidiaProbe:
    machine.nvidia(*cards, **state)
    return NvidiaProbe(machine.host(), machine.nvml())


def split(name: str, *slices: str | None, **changes: object) -> dict:
    cut = [each and {"uuid": f"MIG-{each}", "memory": 5 * GIB} for each in slices]
    return card(name, slices=cut, **changes)


def test_a_card_gives_its_identity_its_figures_and_its_processes(machine: Machine):
    processes = [{"pid": 7, "memory": GIB, "busy": 30}, {"pid": 8, "memory": None, "kind": "G"}]
    (sample,) = probe(machine, card("a", used=2 * GIB, busy=35, processes=processes)).read().samples
    assert (sample.uuid, sample.name, sample.compute_capability) == ("GPU-a", "Made-up 24G", "8.9")
    assert (sample.memory, sample.memory_used, sample.utilization) == (24 * GIB, 2 * GIB, 0.35)
    assert set(sample.processes) == {Process(7, GIB, 0.3), Process(8, None, 0, graphics=True)}
    assert (sample.fault, sample.warning, sample.unified) == (None, None, False)


def test_a_call_that_fails_costs_one_figure_and_not_the_card(machine: Machine):
    calls = ("UtilizationRates", "ComputeRunningProcesses", "CudaComputeCapability", "FieldValues", "Name")
    (sample,) = (
        probe(machine, card("a", errors={f"DeviceGet{call}": UNKNOWN for call in calls})).read().samples
    )
    assert (sample.utilization, sample.processes, sample.compute_capability) == (None, None, None)
    assert (sample.memory, sample.fault) == (24 * GIB, None)


def test_slices_are_offered_in_place_of_their_card_and_whole_cards_keep_their_numbers(machine: Machine):
    samples = probe(machine, split("a", "x", None, "y"), card("b"), split("c")).read().samples
    assert {each.index: each.uuid for each in samples} == {0: "MIG-x", 1: "GPU-b", 2: "MIG-y"}
    assert [(each.memory, each.compute_capability) for each in samples if each.parent] == [
        (5 * GIB, "8.9")
    ] * 2


def test_a_card_that_may_be_split_is_not_offered_whole(machine: Machine):
    reading = probe(machine, card("a", errors={"DeviceGetMigMode": NO_PERMISSION}), card("b")).read()
    assert [each.uuid for each in reading.samples] == ["GPU-b"]
    assert reading.partial
    assert "card 0" in reading.note


def test_only_not_supported_means_that_memory_is_unified(machine: Machine):
    machine.write("proc/meminfo", f"MemTotal:  {128 << 20} kB\n")
    cards = [card(str(code), errors={"DeviceGetMemoryInfo": code}) for code in (NOT_SUPPORTED, UNKNOWN)]
    shared, failed = probe(machine, *cards).read().samples
    assert (shared.unified, shared.memory, shared.memory_used) == (True, 128 * GIB, None)
    assert (failed.unified, failed.memory) == (False, None)
    assert "DeviceGetMemoryInfo failed" in failed.warning


@pytest.mark.parametrize(
    ("state", "fault"),
    [
        ({"ecc": 0, "recovery": 0}, None),
        ({"ecc": 3}, "uncorrected ECC errors: 3"),
        ({"recovery": 2}, "the driver says that it needs a reboot"),
        ({"errors": {"*": LOST}}, "it has fallen off the bus"),
        ({"errors": {"*": UNKNOWN}}, "NVML can no longer reach it"),
    ],
)
def test_a_cards_fault_is_also_that_of_its_slices(machine: Machine, state: dict, fault: str | None):
    nvidia = probe(machine, split("a", "x", "y"), card("b"))
    nvidia.read()
    machine.nvidia(split("a", "x", "y", **state), card("b"))
    faults = {each.uuid: each.fault for each in nvidia.read().samples}
    assert faults == {"MIG-x": fault, "MIG-y": fault, "GPU-b": None}


def test_only_a_fatal_xid_is_a_fault_and_only_of_its_own_card(machine: Machine):
    nvidia = probe(machine, card("a"), card("b"))
    nvidia.read()
    for xid in (13, 31, 43, 45, 68, 109):
        machine.xid("b", xid)
    assert [(each.fatal_event, each.warning) for each in nvidia.read().samples] == [(None, None)] * 2
    for xid in (48, 64, 74, 79, 95, 119):
        machine.xid("b", xid)
        sound, struck = nvidia.read().samples
        assert sound.fatal_event is None
        assert struck.fatal_event.startswith(f"Xid {xid}: ")
    machine.xid("a", 63)
    assert [(each.fatal_event, each.warning) for each in nvidia.read().samples] == [
        (None, "Xid 63"),
        (None, None),
    ]


def test_a_driver_that_does_not_start_is_named_and_tried_again(machine: Machine):
    nvidia = probe(machine, error=9)
    with pytest.raises(ProbeError, match="Driver Not Loaded"):
        nvidia.read()
    machine.nvidia(card("a"))
    assert len(nvidia.read().samples) == 1


@pytest.mark.parametrize(
    ("mask", "offered"),
    [
        ("", ""),
        ("-1", ""),
        ("2, 0", "GPU-a1 GPU-b"),
        ("0,9,2", "GPU-a1"),
        ("GPU-b", "GPU-b"),
        ("GPU-a", ""),
        ("1", "MIG-x MIG-y"),
        ("GPU-a2", "MIG-x MIG-y"),
        ("MIG-y,0", "GPU-a1 MIG-y"),
    ],
)
def test_the_daemons_own_mask_limits_what_it_offers(machine: Machine, mask: str, offered: str):
    samples = probe(machine, card("a1"), split("a2", "x", "y"), card("b")).read().samples
    assert [each.uuid for each in VisibilityMask(mask).apply(samples)] == offered.split()


def test_a_card_that_vanishes_does_not_let_a_masked_one_in(machine: Machine):
    nvidia, mask = probe(machine, card("a"), card("b")), VisibilityMask("0")
    assert [each.uuid for each in mask.apply(nvidia.read().samples)] == ["GPU-a"]
    machine.nvidia(card("b"))
    assert mask.apply(nvidia.read().samples) == []


@pytest.mark.parametrize(("old_driver", "used", "kept"), [(False, GIB, GIB // 2), (True, GIB + GIB // 2, 0)])
def test_the_drivers_reserve_is_nobodys_use_where_the_driver_tells_it_apart(machine, old_driver, used, kept):
    (sample,) = probe(machine, card("a", used=GIB, reserve=GIB // 2, old_driver=old_driver)).read().samples
    assert (sample.memory, sample.memory_used, sample.driver_memory) == (24 * GIB, used, kept)


def test_a_broken_card_is_closed_between_readings_and_the_others_are_still_watched(machine: Machine):
    nvidia = probe(machine, card("a"), card("b"))
    nvidia.read()
    assert {"GPU-a", "GPU-b"} == nvidia._nvml.OPEN
    nvidia.let_go_of(["GPU-a"])
    assert {"GPU-b"} == nvidia._nvml.OPEN
    machine.xid("b", 48)
    assert [bool(each.fatal_event) for each in nvidia.read().samples] == [False, True]
