from meshd.member.devices.probes.amd import AmdProbe
from meshd.member.devices.probes.child import VisibilityMask
from meshd.member.devices.probes.reading import Process
from tests.hardware.machine import GIB, KFD, Machine

SECOND = "sys/class/drm/renderD129/device"


def test_a_card_gives_its_figures_its_processes_and_its_errors(machine: Machine):
    machine.amd(2)
    machine.write(f"{SECOND}/mem_info_vram_used", f"{3 * GIB}\n")
    machine.write(f"{SECOND}/gpu_busy_percent", "55\n")
    machine.write(f"{SECOND}/ras/umc_err_count", "ue: 1\nce: 40\n")
    machine.write("sys/class/drm/renderD128/device/ras/umc_err_count", "ue: 0\nce: 40\n")
    machine.write(f"{KFD}/proc/77/vram_1000", "0\n")
    machine.write(f"{KFD}/proc/77/vram_1001", f"{GIB}\n")
    first, second = AmdProbe(machine.host()).read().samples
    assert (first.index, first.name, first.uuid) == (0, "gfx90a", "GPU-00000000000000ab")
    assert (first.processes, first.fault) == ([], None)
    assert (second.memory, second.memory_used, second.utilization) == (16 * GIB, 3 * GIB, 0.55)
    assert (second.processes, second.fault) == ([Process(77, GIB)], "uncorrected ECC errors: 1")


def test_nodes_are_counted_in_numeric_order(machine: Machine):
    machine.amd(11)
    assert [each.identity for each in AmdProbe(machine.host()).read().samples][-3:] == [
        "renderD136",
        "renderD137",
        "renderD138",
    ]


def test_figures_that_are_garbled_or_cut_short_are_unknown(machine: Machine):
    machine.amd(2)
    machine.write(f"{KFD}/topology/nodes/2/mem_banks/0/properties", "heap_type 1\nsize_in_bytes 1717")
    machine.write(f"{SECOND}/gpu_busy_percent", "255\n")
    machine.write("sys/class/drm/renderD128/device/mem_info_vram_used", "1_0\n")
    first, second = AmdProbe(machine.host()).read().samples
    assert (first.memory, first.memory_used) == (16 * GIB, None)
    assert (second.memory, second.utilization) == (None, None)
    assert first.warning == "its memory cannot be read from sysfs"
    assert second.warning == "its memory and utilisation cannot be read from sysfs"


def test_a_card_that_says_nothing_of_its_use_is_not_taken_for_idle(machine: Machine):
    machine.write(f"{KFD}/topology/nodes/1/properties", f"simd_count 8\nlocal_mem_size {GIB}\n")
    (sample,) = AmdProbe(machine.host()).read().samples
    assert (sample.memory_used, sample.utilization, sample.processes, sample.warning) == (None,) * 4


def test_no_card_is_numbered_after_a_node_that_may_or_may_not_be_one(machine: Machine):
    machine.amd(2)
    machine.write(f"{KFD}/topology/nodes/0/properties", "cpu_cores_count 8\nsimd_c")
    reading = AmdProbe(machine.host()).read()
    assert (reading.samples, reading.partial) == ([], True)
    assert "nodes/0/properties" in reading.note


def test_partitions_share_their_cards_faults_but_not_its_load(machine: Machine):
    machine.amd(2)
    machine.write(f"{KFD}/topology/nodes/2/properties", "simd_count 8\ndrm_render_minor 129\nunique_id 171\n")
    machine.write(f"{SECOND}/gpu_busy_percent", "90\n")
    machine.write(f"{SECOND}/ras/umc_err_count", "ue: 2\nce: 0\n")
    samples = AmdProbe(machine.host()).read().samples
    assert len({each.uuid for each in samples}) == 2
    assert [(each.utilization, each.fault) for each in samples] == [(None, "uncorrected ECC errors: 2")] * 2


def test_a_processors_own_graphics_is_told_from_a_card(machine: Machine):
    machine.amd(4)
    machine.write(f"{KFD}/topology/nodes/1/mem_banks/0/properties", f"size_in_bytes {GIB // 2}\n")
    # Newer kernels give the bank half of the machine's RAM.
    machine.write(f"{SECOND}/mem_info_vram_total", f"{GIB // 2}\n")
    machine.write(f"{KFD}/topology/nodes/3/properties", "simd_count 2\ngfx_target_version 100306\n")
    samples = AmdProbe(machine.host()).read().samples
    assert [each.built_in for each in samples] == [True, True, True, False]
    assert [each.built_in for each in VisibilityMask("1").apply(samples)] == [False]
