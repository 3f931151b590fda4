"""GPUStack's answers, over its own descriptions of workers and its own estimates for Llama 3."""

import json
from pathlib import Path

import pytest

from meshd_protocol.fleet import MemberView
from tests.unit.serving.placement.fleets import Json, member, place, vllm, where, why_not

WORKERS = {
    "A": "linux_nvidia_1_4090_24gx1",
    "B": "linux_nvidia_2_4080_16gx2",
    "C": "linux_nvidia_4_4080_16gx4",
    "D": "linux_nvidia_19_4090_24gx2",
    "M": "macos_metal_1_m1pro_21g",
}


@pytest.fixture(scope="module")
def data(public_data: Path) -> Path:
    return public_data / "gpustack"


def worker(name: str, file: Path) -> MemberView:
    status = json.loads(file.read_text())["status"]
    devices = [
        {
            "backend": each["type"],
            "index": each["index"],
            "name": each["name"],
            "memory": each["memory"]["total"],
            "unified": each["memory"].get("is_unified_memory", False),
        }
        for each in status.get("gpu_devices") or []
    ]
    return member(name, *devices, memory=status["memory"]["total"])


def fleet(data: Path, names: str) -> list[MemberView]:
    return [worker(name, data / "workers" / f"{WORKERS[name]}.json") for name in names]


def llama3(data: Path, size: str, **options: bool) -> Json:
    """Its estimates have a row for each count of offloaded layers. The figures are their differences."""
    rows = json.loads((data / "estimates" / f"llama3_{size}_partial_offload.json").read_text())["estimate"][
        "items"
    ]
    vram, ram = [row["vrams"][0]["nonuma"] for row in rows], [row["ram"]["nonuma"] for row in rows]
    block, cache = vram[2] - vram[1], ram[1] - ram[2]
    return {
        "engine": "llama.cpp",
        "layers": len(rows) - 2,
        "layer_bytes": block - cache,
        "kv_bytes_per_layer": cache,
        "output_bytes": vram[-1] - vram[-2],
        "device_overhead": vram[1] - block,
        "ram": ram[-1],
    } | options


def test_8b_is_packed_onto_the_smallest_device_that_holds_it(data: Path) -> None:
    found = place(llama3(data, "8b"), *fleet(data, "MAB"), strategy="binpack")
    best = found[0]
    assert (best.member, best.vram, best.ram, best.offload_layers) == ("B", {0: 6315049984}, 337237976, 33)
    assert best.score == pytest.approx(24.68, abs=0.01)
    assert [each.score for each in found if each.member == "A"] == [pytest.approx(16.35, abs=0.01)]


def test_70b_takes_the_fewest_devices_of_one_member(data: Path) -> None:
    assert where(llama3(data, "70b"), *fleet(data, "ABCD"), strategy="binpack") == ["D[0,1]"]


def test_70b_distributed_has_the_largest_member_as_its_main(data: Path) -> None:
    (best,) = place(llama3(data, "70b", distributed=True), *fleet(data, "AB"), strategy="binpack")
    (subordinate,) = best.subordinates
    assert (best.member, best.gpu_indexes, best.offload_layers) == ("B", [0, 1], 81)
    assert (subordinate.member, subordinate.offload_layers) == ("A", pytest.approx(33, abs=2))


def test_70b_with_cpu_offload_goes_where_most_layers_fit(data: Path) -> None:
    (best,) = place(llama3(data, "70b", cpu_offload=True), *fleet(data, "AB"), strategy="binpack")
    assert (best.member, best.gpu_indexes, best.offload_layers) == ("B", [0, 1], 60)


def test_vllm_says_how_much_is_usable(data: Path) -> None:
    why = why_not(vllm(75.23), *fleet(data, "C"))
    assert "needs 75.23 GiB" in why
    assert "57.57 GiB usable" in why


def test_heads_that_do_not_divide_are_a_pipeline_where_gpustack_has_no_answer(data: Path) -> None:
    (best,) = place(vllm(26.99, heads=25), *fleet(data, "C"))
    assert (len(best.gpu_indexes), best.pipeline_parallel) == (2, 2)


def test_70b_fits_within_every_worker_that_it_is_placed_on(data: Path) -> None:
    workers = [worker(file.stem, file) for file in sorted((data / "workers").glob("*.json"))]
    placed = [(each, place(llama3(data, "70b", cpu_offload=True), each)) for each in workers]
    assert sum(bool(found) for _, found in placed) > len(workers) * 3 // 4
    for view, found in placed:
        sizes = {(device.backend, device.index): device.memory for device in view.devices}
        for each in found:
            assert each.ram <= view.memory
            assert all(vram <= sizes[each.backend, index] for index, vram in each.vram.items())
