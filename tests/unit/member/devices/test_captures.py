"""Output of real tools and drivers, from public repositories. It is not part of the project."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from meshd.member.devices.probes import mthreads
from meshd.member.devices.probes.amd import AmdProbe
from meshd.member.devices.probes.ascend import AscendProbe
from meshd.member.devices.probes.nvidia import NvidiaProbe
from meshd.member.devices.probes.reading import Process, Sample
from meshd.member.devices.survey import OthersUse, UsageTracker
from meshd.member.devices.watch import check_adapters
from tests.hardware import tables
from tests.hardware.machine import KFD, MIB, Machine, card
from tests.unit.member.devices.test_damaged_output import ascend, check, cuts

INFERENCE = "atlas-800-inference-server_model-3000_version-"
TRAINING = "atlas-800-training-server_model-9010_version-6.0.RC1"


@pytest.mark.parametrize(
    ("capture", "name", "megabytes", "used", "physical"),
    [
        ("910b3", "910B3", 65536, [3161], [4]),
        (f"{INFERENCE}1.0.0-1.0.10", "310", 8192, [2703] * 4, [0, 1, 2, 3]),
        (f"{INFERENCE}1.0.11-1.0.15", "310", 8192, [2703, 2867, 2867, 2867], [3, 4, 5, 6]),
        (TRAINING, "910A", 32768, [0] * 8, list(range(8))),
    ],
)
def test_npu_smi(public_data: Path, capture: str, name: str, megabytes: int, used: list, physical: list):
    info = (public_data / f"ascend/npu-smi_{capture}.txt").read_text()
    mapping = public_data / f"ascend/npu-smi_{capture}_mapping.txt"
    ids = mapping.read_text() if mapping.exists() else tables.npu_mapping(physical)
    reading = ascend(info, ids)
    assert (reading.note, reading.partial) == (None, False)
    assert [(each.index, each.physical) for each in reading.samples] == list(enumerate(physical))
    assert [each.memory_used for each in reading.samples] == [each * MIB for each in used]
    for sample in reading.samples:
        assert (sample.name, sample.memory, sample.utilization) == (name, megabytes * MIB, 0)
        assert (sample.fault, sample.warning) == (None, None)
        assert UsageTracker().others(sample, (), 0, held=False).share(sample.memory) == 1
    for damaged in list(cuts(info))[::7]:
        check(lambda text: ascend(text, ids), reading, damaged)


def test_the_figures_of_a_910b2_server(public_data: Path, machine: Machine):
    npus = json.loads((public_data / "ascend/runtime_detect_output_ascend_910b2.json").read_text())
    machine.ascend(cards := [npu["appendix"]["card_id"] for npu in npus])
    info = tables.npu_info(cards)
    for npu in npus:
        info = info.replace("2900 / 32768", f"{npu['memory_used']} / {npu['memory']}", 1)
        port = npu["appendix"]
        machine.says(f"hccn_tool -i {port['physical_id']} -ip -g", f"ipaddr:{port['roce_ip']}\n")
    machine.says("npu-smi info", info)
    samples = AscendProbe(machine.host()).read().samples
    assert [(each.index, each.memory, each.memory_used, each.address) for each in samples] == [
        (npu["index"], 65536 * MIB, npu["memory_used"] * MIB, npu["appendix"]["roce_ip"]) for npu in npus
    ]
    assert {UsageTracker().others(each, (), 0, held=False) for each in samples} == {OthersUse(0, 0)}


def test_the_vendors_mapping_of_adapters(public_data: Path, machine: Machine):
    name = "npu-nic-mapping.json"
    machine.write(f"user/mindx-dl/npu/{name}", (public_data / "ascend" / name).read_text())
    machine.adapters("up", "ens0f1", "ens0f3", "ens1f1", "ens1f2", "ens1f3")
    faults, _ = check_adapters(machine.host(), {}, {n: Sample(str(n), n, n, physical=n) for n in range(8)})
    assert {npu: each.fatal for npu, each in faults.items()} == {0: True, 1: False, 4: False, 5: False}


def test_mthreads_gmi(public_data: Path):
    text = (public_data / "mthreads/mthreads-gmi_s80.txt").read_text()
    (gpu,) = (reading := mthreads.parse(text)).samples
    assert (gpu.name, gpu.memory, gpu.memory_used, gpu.utilization) == (
        "MTT S80",
        16384 * MIB,
        1339 * MIB,
        0.98,
    )
    assert gpu.processes == [Process(120, 2 * MIB), Process(2022, 1333 * MIB)]
    for damaged in cuts(text):
        check(mthreads.parse, reading, damaged)


def test_two_vega_cards(public_data: Path, machine: Machine):
    shutil.copytree(public_data / "amd/kfd-vega", machine.root / KFD / "topology")
    shutil.copytree(public_data / "amd/sysfs-drm/card0", machine.root / "sys/class/drm/renderD128")
    first, second = AmdProbe(machine.host()).read().samples
    assert (first.memory, first.memory_used, first.utilization) == (17163091968, 1490378752, 0.04)
    assert (second.index, second.memory, second.memory_used, second.utilization) == (
        1,
        17163091968,
        None,
        None,
    )
    shutil.rmtree(machine.root / KFD / "topology/nodes/1/mem_banks")
    assert AmdProbe(machine.host()).read().samples[0].memory == 8573157376


def test_two_mi300_cards_in_eight_partitions_each(public_data: Path, machine: Machine):
    shutil.copytree(public_data / "amd/kfd-mi300-cpx", machine.root / KFD / "topology")
    samples = AmdProbe(machine.host()).read().samples
    assert [(each.index, each.identity) for each in samples] == [(n, f"renderD{128 + n}") for n in range(16)]
    assert (len({each.uuid for each in samples}), len({each.parent for each in samples})) == (16, 2)
    # The capture has no memory banks, and its local_mem_size of 0 is no size.
    assert {(each.name, each.memory) for each in samples} == {("gfx942", None)}


def as_nvml(gpu: ElementTree.Element, uuid: str) -> dict:
    def number(element: ElementTree.Element, path: str) -> int | None:
        word = element.findtext(path, "N/A").split()[0]
        return int(word) if word.isdigit() else None

    processes = [
        {
            "pid": number(each, "pid"),
            "kind": each.findtext("type"),
            "memory": number(each, "used_memory") * MIB,
        }
        for each in gpu.iter("process_info")
    ]
    slices = [
        as_nvml(each, f"MIG-{each.findtext('index')}") for each in gpu.iter("mig_device") if each is not gpu
    ]
    return {
        "uuid": uuid,
        "name": gpu.findtext("product_name"),
        "memory": number(gpu, "fb_memory_usage/total") * MIB,
        "used": number(gpu, "fb_memory_usage/used") * MIB,
        "busy": number(gpu, "utilization/gpu_util"),
        "ecc": number(gpu, "ecc_errors/volatile/dram_uncorrectable"),
        "processes": processes,
        "slices": slices or None,
    }


@pytest.mark.parametrize(
    ("capture", "name", "figures", "others"),
    [
        ("a100-sxm4-v12", "NVIDIA A100-SXM4-80GB", [(19968, 12, None)] * 4, 0),
        ("a10g", "NVIDIA A10G", [(23028, 22, 0)], 22),
        ("rtx-3060-v12", "NVIDIA GeForce RTX 3060", [(12288, 116, 0)], 0),
        ("tesla-t4", "Tesla T4", [(15360, 1032, 0)], 22),
    ],
)
def test_nvidia_smis_values_behind_nvml(
    public_data: Path, machine: Machine, capture: str, name: str, figures: list, others: int
):
    gpu = ElementTree.parse(public_data / f"nvidia/nvidia-smi_{capture}.xml").find("gpu")
    machine.nvidia(as_nvml(gpu, gpu.findtext("uuid")))
    samples = NvidiaProbe(machine.host(), machine.nvml()).read().samples
    assert [(each.memory // MIB, each.memory_used // MIB, each.utilization) for each in samples] == figures
    assert {(each.name, each.fault, each.parent or each.uuid) for each in samples} == {
        (name, None, gpu.findtext("uuid"))
    }
    python_on_the_t4 = 5762
    assert UsageTracker().others(samples[0], {python_on_the_t4}, 0, held=True).memory == others * MIB
    assert UsageTracker().others(samples[0], (), 0, held=False).memory // MIB == figures[0][1]


@pytest.mark.parametrize(
    ("capture", "figures"), [("rtx4090_48g", [(49140, "8.9")] * 2), ("rtx5090d", [(32607, "12.0")])]
)
def test_other_cards_values_behind_nvml(public_data: Path, machine: Machine, capture: str, figures: list):
    gpus = json.loads((public_data / f"nvidia/runtime_detect_output_nvidia_{capture}.json").read_text())
    machine.nvidia(
        *(
            card(
                "",
                uuid=each["uuid"],
                memory=each["memory"] * MIB,
                capability=each["compute_capability"].split("."),
            )
            for each in gpus
        )
    )
    samples = NvidiaProbe(machine.host(), machine.nvml()).read().samples
    assert [(each.memory // MIB, each.compute_capability) for each in samples] == figures
    assert [(each.index, each.uuid) for each in samples] == [(each["index"], each["uuid"]) for each in gpus]
