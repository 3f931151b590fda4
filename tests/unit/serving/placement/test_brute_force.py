"""Placement on small random fleets, against a search that tries every assignment of layers to devices."""

import itertools
import random
from collections.abc import Iterator
from typing import NamedTuple

import pytest

from meshd_protocol.fleet import Device, MemberView
from meshd_protocol.limits import GIB
from meshd_protocol.placement import Candidate
from tests.unit.serving.placement.fleets import Json, member, place, why_not

ROUNDS = 400


class Standing(NamedTuple):
    """Lower is better."""

    rung: int
    layers_in_ram: int = 0
    devices: int = 0


def random_fleet(chance: random.Random, unit: int) -> list[MemberView]:
    def device(unified: bool) -> Json:
        taken = {
            name: chance.choice((0, 0, 0, 1, 2)) * unit for name in ("claimed", "others_memory", "reserved")
        }
        backend = chance.choice(("cuda", "cuda", "cuda", "rocm"))
        return {"backend": backend, "memory": chance.randint(2, 24) * unit, "unified": unified} | taken

    def devices() -> list[Json]:
        return (
            [device(True)] if chance.random() < 0.2 else [device(False) for _ in range(chance.randint(0, 3))]
        )

    return [
        member(name, *devices(), memory=chance.randint(2, 60) * unit, rpc=chance.choice((True, True, False)))
        for name in "abc"[: chance.randint(1, 3)]
    ]


def free(device: Device) -> int:
    return device.memory - device.claimed - max(device.others_memory, device.reserved)


def free_ram(view: MemberView) -> int:
    return max(0, view.memory - sum(device.claimed for device in view.devices if device.unified))


def assert_within(found: Candidate, fleet: list[MemberView]) -> None:
    assert len({part.backend for part in found.parts}) == 1
    assert len({part.member for part in found.parts}) == len(found.parts)
    for part in found.parts:
        (view,) = (each for each in fleet if each.name == part.member)
        assert part.ram <= free_ram(view)
        for index, vram in part.vram.items():
            assert view.devices[index].backend == part.backend
            assert vram <= free(view.devices[index])
            assert part.ram >= vram * view.devices[index].unified


def splits(blocks: int, devices: int) -> Iterator[list[int]]:
    for chosen in itertools.combinations_with_replacement(range(devices), blocks):
        yield [chosen.count(at) for at in range(devices)]


def llama_standings(model: Json, fleet: list[MemberView]) -> Iterator[Standing]:
    blocks, block, output = model["layers"], model["layer_bytes"], model["output_bytes"]
    if model["cpu_offload"] and any(
        model["ram"] + blocks * block + output <= free_ram(each) for each in fleet
    ):
        yield Standing(5)
    for backend in ("cuda", "rocm"):
        slots = [(view, each) for view in fleet for each in view.devices if each.backend == backend]
        whole = [(counts, holder) for counts in splits(blocks, len(slots)) for holder in range(len(slots))]
        partial = [(counts, None) for n in range(1, blocks + 1) for counts in splits(n, len(slots))]
        for counts, holder in whole + partial * model["cpu_offload"]:
            used = [
                (*slots[at], model["device_overhead"] + count * block + output * (at == holder))
                for at, count in enumerate(counts)
                if count or at == holder
            ]
            if all(vram <= free(device) for _, device, vram in used):
                yield from standing_of(model, used, blocks - sum(counts) + (holder is None))


def standing_of(model: Json, used: list[tuple[MemberView, Device, int]], left: int) -> Iterator[Standing]:
    views = {view.name: view for view, _, _ in used}
    unified = {view.name: vram for view, device, vram in used if device.unified}
    ram = model["ram"] + (left and (left - 1) * model["layer_bytes"] + model["output_bytes"])
    for main in views:
        if all(
            unified.get(name, 0) + ram * (name == main) <= free_ram(view) and (name == main or view.rpc)
            for name, view in views.items()
        ):
            if len(views) == 1:
                yield Standing(4, left, len(used)) if left else Standing(min(2, len(used)), 0, len(used))
            elif model["distributed"] and not left:
                yield Standing(3)


def our_standing(model: Json, found: Candidate) -> Standing:
    left, devices = model["layers"] + 1 - found.offload_layers, len(found.gpu_indexes)
    if found.subordinates or not devices:
        return Standing(3 if devices else 5)
    return Standing(4, left, devices) if left else Standing(min(2, devices), 0, devices)


def check_llama(seed: int) -> int | None:
    chance = random.Random(seed)
    fleet = random_fleet(chance, 1)
    model = {
        "engine": "llama.cpp",
        "layers": chance.randint(1, 5),
        "layer_bytes": chance.randint(2, 9),
        "output_bytes": chance.randint(0, 10),
        "device_overhead": chance.randint(0, 3),
        "ram": chance.randint(0, 6),
        "distributed": chance.random() < 0.7,
        "cpu_offload": chance.random() < 0.5,
    }
    best = min(llama_standings(model, fleet), default=None)
    found = place(model, *fleet, strategy=chance.choice(("spread", "binpack")))
    assert {our_standing(model, each) for each in found} == ({best} if best else set()), f"seed {seed}"
    for each in found:
        assert_within(each, fleet)
        for part in each.parts:
            for index, layers in part.layers.items():
                holds = index == part.output_index
                weights = (layers - holds) * model["layer_bytes"] + holds * model["output_bytes"]
                assert (layers >= 1, part.vram[index]) == (True, weights + model["device_overhead"])
        assert sum(sum(part.layers.values()) for part in each.parts) == each.offload_layers
    assert found or why_not(model, *fleet)
    return best and best.rung


def vllm_rungs(model: Json, need: int, fleet: list[MemberView]) -> Iterator[int]:
    def claim(view: MemberView, devices: tuple[Device, ...]) -> int:
        shares = [int(each.memory * model["utilization"]) for each in devices]
        able = all(free(each) / each.memory >= model["utilization"] for each in devices)
        in_ram = sum(shares) * devices[0].unified <= free_ram(view)
        return sum(shares) * (able and in_ram)

    for backend, count in itertools.product(("cuda", "rocm"), (1, 2, 3)):
        pools = [(view, tuple(each for each in view.devices if each.backend == backend)) for view in fleet]
        for view, devices in pools:
            if any(claim(view, some) >= need for some in itertools.combinations(devices, count)):
                yield min(2, count)
        if model["distributed"] and sum(claim(*pool) for pool in pools if len(pool[1]) == count) >= need:
            yield 3


def check_vllm(seed: int) -> int | None:
    chance = random.Random(seed)
    fleet, need = random_fleet(chance, GIB), chance.randint(4, 30) * GIB
    model = {
        "engine": "vllm",
        "weight_bytes": 1,
        "heads": chance.choice((6, 8, 9, 25)),
        "utilization": chance.choice((0.6, 0.8, 0.9)),
        "distributed": chance.random() < 0.8,
    }
    best = min(vllm_rungs(model, need, fleet), default=None)
    found = place(model, *fleet, needs={"vram": need})
    rungs = {3 if each.subordinates else min(2, len(each.gpu_indexes)) for each in found}
    assert rungs == ({best} if best else set()), f"seed {seed}"
    for each in found:
        assert_within(each, fleet)
        assert sum(sum(part.vram.values()) for part in each.parts) >= need
        devices = sum(len(part.gpu_indexes) for part in each.parts)
        assert devices % each.pipeline_parallel == model["heads"] % (devices // each.pipeline_parallel) == 0
    assert found or why_not(model, *fleet, needs={"vram": need})
    return best


@pytest.mark.parametrize(("check", "rungs"), [(check_llama, 5), (check_vllm, 3)])
def test_nothing_is_exceeded_and_the_best_rung_that_exists_is_found(check, rungs: int) -> None:
    assert set(map(check, range(ROUNDS))) == {None, *range(1, rungs + 1)}


def test_uneven_blocks_fit_on_one_member_whenever_some_split_in_order_does() -> None:
    placed = 0
    for seed in range(ROUNDS):
        chance = random.Random(seed)
        sizes = [chance.randint(1, 9) for _ in range(chance.randint(3, 7))]
        cards = sorted((chance.randint(9, 20) for _ in range(chance.randint(2, 3))), reverse=True)
        model = {"engine": "llama.cpp", "layers": len(sizes), "layer_bytes": 1, "block_bytes": sizes}
        fleet = member("a", *({"backend": "cuda", "memory": each} for each in cards))
        found = place(model | {"device_overhead": 0}, fleet)
        runs = (
            itertools.pairwise([0, *itertools.accumulate(each)]) for each in splits(len(sizes), len(cards))
        )
        fits = any(
            all(sum(sizes[a:b]) <= room for (a, b), room in zip(run, cards, strict=True)) for run in runs
        )
        assert found or not fits, f"seed {seed}"
        for best in found:
            placed, at = placed + 1, 0
            for index in sorted(best.gpu_indexes, key=lambda index: index == best.output_index):
                start, at = at, at + best.layers[index] - (index == best.output_index)
                assert sum(sizes[start:at]) == best.vram[index] <= cards[index], f"seed {seed}"
            assert at == len(sizes)
    assert placed > ROUNDS / 2
