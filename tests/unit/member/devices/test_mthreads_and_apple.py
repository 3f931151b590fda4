import json

import pytest

from meshd.member.devices.probes.apple import AppleProbe
from meshd.member.devices.probes.base import ProbeError
from meshd.member.devices.probes.mthreads import MooreThreadsProbe
from meshd.member.devices.probes.reading import Process
from tests.hardware import tables
from tests.hardware.machine import GIB, MIB, Machine

PROFILER = "system_profiler SPDisplaysDataType -json"


def report(model: str) -> str:
    return json.dumps({"SPDisplaysDataType": [{"sppci_model": model, "sppci_cores": "19"}]})


def test_each_moore_threads_card_has_its_own_figures_and_processes(machine: Machine):
    machine.says("mthreads-gmi", tables.MTHREADS)
    reading = MooreThreadsProbe(machine.host()).read()
    idle, busy = reading.samples
    assert (idle.index, idle.name, idle.utilization, idle.processes) == (0, "MTT S4000", 0, [])
    assert (busy.memory, busy.memory_used, busy.utilization) == (48 * GIB, 20484 * MIB, 0.62)
    assert (busy.processes, reading.note) == ([Process(4321, 20 * GIB)], None)


@pytest.mark.parametrize(("ram", "limit", "usable"), [(24, 0, 16), (64, 0, 48), (64, 56, 56), (16, 99, 16)])
def test_a_mac_offers_the_share_of_its_memory_that_the_gpu_may_use(
    machine: Machine, ram: int, limit: int, usable: int
):
    machine.says(PROFILER, report("Apple M2 Pro"))
    machine.says("sysctl -n hw.memsize", f"{ram * GIB}\n")
    machine.says("sysctl -n iogpu.wired_limit_mb", f"{limit * 1024}\n")
    (gpu,) = AppleProbe(machine.host()).read().samples
    assert (gpu.name, gpu.unified, gpu.memory) == ("Apple M2 Pro (19 cores)", True, usable * GIB)
    assert (gpu.memory_used, gpu.utilization) == (None, None)


def test_an_intel_mac_offers_nothing(machine: Machine):
    machine.says(PROFILER, report("Intel Iris Plus Graphics"))
    assert AppleProbe(machine.host()).read().samples == []


@pytest.mark.parametrize("output", ["", report("Apple M1")[:-3], '{"SPDisplaysDataType": [3]}', "{}"])
def test_a_garbled_report_is_a_reason(machine: Machine, output: str):
    machine.says(PROFILER, output)
    with pytest.raises(ProbeError, match="no list of GPUs"):
        AppleProbe(machine.host()).read()
