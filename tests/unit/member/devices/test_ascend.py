import json

import pytest

from meshd.member.devices.probes.ascend import AscendProbe, NpuIds, parse_info, parse_mapping
from meshd.member.devices.probes.base import ProbeError
from meshd.member.devices.probes.reading import Process, Sample
from meshd.member.devices.watch import check_adapters
from tests.hardware import tables
from tests.hardware.machine import MIB, Machine

VENDOR_FILE = "user/mindx-dl/npu/npu-nic-mapping.json"


def test_cards_with_gaps_get_logic_ids_and_their_ports_are_asked_by_physical_id(machine: Machine):
    machine.ascend([2, 5], processes={5: (77, 9000)})
    machine.says("hccn_tool -i 2 -link -g", "link status: DOWN\n")
    machine.says("hccn_tool -i 2 -ip -g", "ipaddr:10.9.0.2")
    machine.says("hccn_tool -i 5 -link -g", "link status: UP\n")
    machine.says("hccn_tool -i 5 -ip -g", "ipaddr:10.9.0.25\nnetmask:255.255.255.0\n")
    reading = AscendProbe(machine.host()).read()
    first, second = reading.samples
    assert (reading.note, reading.partial) == (None, False)
    assert (first.index, first.address, first.processes) == (0, None, [])
    assert (first.fault, first.warning) == (None, "its RoCE link is down")
    assert (second.index, second.name, second.address, second.warning) == (1, "910B4", "10.9.0.25", None)
    assert (second.memory, second.memory_used, second.utilization) == (32768 * MIB, 11900 * MIB, 0.75)
    assert second.processes == [Process(77, 9000 * MIB)]


def test_a_warning_degrades_and_worse_health_is_a_fault(machine: Machine):
    machine.ascend(range(5), health={1: "Warning", 2: "Alarm", 3: "Critical", 4: "UNKNOWN"})
    samples = AscendProbe(machine.host()).read().samples
    assert [bool(each.fault) for each in samples] == [False, False, True, True, True]
    assert "Warning" in samples[1].warning


def test_a_mapping_may_have_a_column_of_physical_ids():
    text = "NPU ID  Chip ID  Chip Logic ID  Chip Phy-ID  Chip Name\n4 1 0 9 Ascend910\n4 2 - - Mcu\n"
    assert parse_mapping(text) == {(4, 1): NpuIds(logic=0, physical=9)}


def test_garbled_hbm_is_not_replaced_by_the_other_memory():
    text = tables.npu_info([0]).replace("0  / 0   2900 / 32768", "10 / 15000  29#0 / 32768")
    (chip,) = parse_info(text).chips.values()
    assert (chip.memory, chip.memory_used) == (None, None)


def test_without_a_mapping_chips_are_counted_but_only_if_none_was_missed(machine: Machine):
    machine.says("npu-smi info", tables.npu_info([4, 6]))
    reading = AscendProbe(machine.host()).read()
    assert [(each.index, each.physical) for each in reading.samples] == [(0, 4), (1, 6)]
    assert "numbered in order" in reading.note
    machine.says("npu-smi info", tables.npu_info([4, 6]).replace("| 4 ", "| ? "))
    with pytest.raises(ProbeError, match="ids are unknown"):
        AscendProbe(machine.host()).read()


def test_output_that_is_cut_at_a_border_is_no_proof_that_a_chip_has_gone(machine: Machine):
    machine.ascend([0, 1])
    ascend = AscendProbe(machine.host())
    ascend.read()
    machine.says("npu-smi info", tables.npu_info([0, 1]).partition("| 1  ")[0])
    assert ascend.read().partial
    machine.ascend([1])
    reading = ascend.read()
    assert ([each.physical for each in reading.samples], reading.partial) == ([1], False)


UB = {n: ["enps0", "enps2"] if n < 4 else ["enps1", "enps3"] for n in range(8)}
PCIE = {n: [f"eth{n + 1}"] for n in range(4)}
NPUS = {n: Sample(str(n), n, n, physical=n) for n in range(8)}


@pytest.mark.parametrize("from_vendor", [False, True])
@pytest.mark.parametrize(
    ("mapping", "down", "degraded", "unhealthy"),
    [
        (UB, ["enps0"], [0, 1, 2, 3], []),
        (UB, ["enps0", "enps2"], [], [0, 1, 2, 3]),
        (PCIE, [], [], []),
        (PCIE, ["eth1"], [], [0]),
        ({}, ["eth1"], [], []),
    ],
)
def test_an_npu_is_unhealthy_only_when_all_of_its_adapters_are_down(
    machine: Machine, mapping: dict, down: list, degraded: list, unhealthy: list, from_vendor: bool
):
    machine.adapters("up", *{name for names in mapping.values() for name in names})
    machine.adapters("down", *down)
    if from_vendor:
        entries = [{"npuId": npu, "nicNames": names} for npu, names in mapping.items()]
        machine.write(VENDOR_FILE, json.dumps({"npuNics": entries}))
    faults, note = check_adapters(machine.host(), {} if from_vendor else mapping, NPUS)
    assert [npu for npu, each in faults.items() if not each.fatal] == degraded
    assert ([npu for npu, each in faults.items() if each.fatal], note) == (unhealthy, None)


def test_only_up_is_up(machine: Machine):
    machine.adapters("unknown", "eth1")
    machine.adapters("dormant", "eth2")
    machine.adapters("up", "eth4")
    assert list(check_adapters(machine.host(), PCIE, NPUS)[0]) == [0, 1, 2]


def test_the_vendors_file_goes_by_physical_id_and_yields_to_the_configuration(machine: Machine):
    machine.write(VENDOR_FILE, '{"npuNics": [{"npuId": 6, "nicNames": ["gone"]}]}')
    machine.adapters("up", "eth1")
    npus = {0: Sample("6/0", 0, 0, physical=6)}
    assert check_adapters(machine.host(), {}, npus)[0][0].fatal
    assert check_adapters(machine.host(), {0: ["eth1"]}, npus) == ({}, None)


@pytest.mark.parametrize(
    "entry",
    ["{", "7", '{"npuId": 0}', '{"npuId": 0, "nicNames": "eth0"}', '{"npuId": 0, "nicNames": ["../x"]}'],
)
def test_a_garbled_vendors_file_is_reported_and_condemns_nothing(machine: Machine, entry: str):
    machine.write(VENDOR_FILE, f'{{"npuNics": [{entry}]}}')
    faults, note = check_adapters(machine.host(), {}, NPUS)
    assert faults == {}
    assert VENDOR_FILE in note
