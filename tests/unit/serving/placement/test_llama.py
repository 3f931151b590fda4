"""llama.cpp's ladder. `llama(n)` needs n + 2 GiB on one device, and a GiB more for each further one."""

import pytest

from meshd_protocol.limits import GIB
from tests.unit.serving.placement.fleets import Json, gpu, llama, member, place, where, why_not


def test_one_device_is_enough_down_to_the_byte() -> None:
    (best,) = place(llama(10), member("a", 12))
    assert (best.vram, best.ram, best.offload_layers, best.tensor_split) == ({0: 12 * GIB}, GIB, 11, [])
    assert where(llama(10), member("a", gpu(12, claimed=1))) == []


@pytest.mark.parametrize(
    "taken",
    [
        {"claimed": 13 * GIB},
        {"others_memory": 13 * GIB},
        {"reserved": 13 * GIB},
        {"memory_used": 13 * GIB},
        {"claimed": 5 * GIB, "others_memory": 4 * GIB, "driver_memory": 4 * GIB},
        {"claimed_millis": 1000},
        {"healthy": False},
        {"unavailable": "paused"},
        {"backend": "tpu"},
    ],
)
def test_a_device_gives_only_what_nobody_else_has(taken: Json) -> None:
    assert where(llama(10), member("a", gpu(24, **taken), 24)) == ["a[1]"]


def test_memory_that_a_claim_already_uses_is_counted_once() -> None:
    assert where(llama(10), member("a", gpu(24, claimed=12 * GIB, memory_used=12 * GIB))) == ["a[0]"]


@pytest.mark.parametrize(
    "lacking",
    [
        {"memory_available": GIB - 1},
        {"memory_claimed": 256 * GIB},
        {"cpus": 4, "cpus_claimed": 3.5},
        {"engines": ["vllm"]},
        {"engines": [], "rpc": True},
    ],
)
def test_a_member_needs_ram_a_cpu_and_the_engine(lacking: Json) -> None:
    assert where(llama(10), member("a", 24, **lacking), member("b", 24)) == ["b[0]"]


def test_what_is_unknown_rejects_nothing() -> None:
    assert where(llama(10), member("a", {"backend": "cuda"}, memory=None)) == ["a[0]"]
    assert where(llama(10), member("a", {"backend": "cuda", "claimed": 1})) == []


def test_several_devices_are_the_fewest_in_the_fleet_and_split_by_their_free_bytes() -> None:
    (best,) = place(llama(30), member("a", 16, 16, 16), member("b", 4, 12, gpu(40, claimed=16 * GIB)))
    assert (best.member, best.gpu_indexes, best.tensor_split) == ("b", [1, 2], [12 * GIB, 24 * GIB])
    assert (best.layers, best.output_index, best.total_gpus) == ({1: 10, 2: 21}, 2, 3)
    assert best.vram == {1: 11 * GIB, 2: 22 * GIB}


def test_the_split_bends_to_what_whole_layers_allow() -> None:
    (best,) = place(llama(30), member("a", 3, 30))
    assert best.vram == {0: 3 * GIB, 1: 30 * GIB}


def test_the_output_goes_to_another_device_when_only_that_one_has_room() -> None:
    (best,) = place(llama(10, output_bytes=GIB // 2), member("a", 6.5, 6))
    assert (best.layers, best.output_index) == ({0: 6, 1: 5}, 0)


def test_binpack_takes_the_fullest_devices_that_will_do() -> None:
    mixed = member("a", 24, 16, 24, 16)
    assert where(llama(26), mixed, strategy="binpack") == ["a[1,3]"]
    assert where(llama(26), mixed, strategy="spread") == ["a[0,2]"]


def test_backends_never_mix() -> None:
    mixed = member("a", 16, gpu(16, backend="rocm"))
    assert where(llama(20, distributed=True), mixed) == []
    assert where(llama(20, distributed=True), mixed, member("b", gpu(8, backend="rocm"))) == ["a[1]+b[0]"]


def test_a_device_is_charged_for_the_blocks_that_it_holds() -> None:
    model = llama(4, block_bytes=[GIB, GIB, 3 * GIB, 3 * GIB])
    assert place(model, member("a", 10))[0].vram == {0: 10 * GIB}
    assert place(model, member("a", 8, 8))[0].vram == {0: 3 * GIB, 1: 8 * GIB}
    assert place(model, member("a", 6, 5))[0].vram == {0: 6 * GIB, 1: 5 * GIB}
    spread = place(model | {"distributed": True}, member("a", 5.5), member("b", 6))[0]
    assert {part.member: part.vram for part in spread.parts} == {"a": {0: 5 * GIB}, "b": {0: 6 * GIB}}


def test_a_partial_offload_counts_the_last_blocks_and_not_the_heaviest() -> None:
    model = llama(12, block_bytes=[4 * GIB] * 2 + [GIB] * 10, cpu_offload=True)
    (best,) = place(model, member("a", 10))
    assert (best.offload_layers, best.vram, best.ram) == (9, {0: 10 * GIB}, 11 * GIB)
    assert place(model, member("a", 4, 6))[0].layers == {0: 3, 1: 5}


def test_subordinates_are_as_few_as_will_do_with_no_cap_on_their_number() -> None:
    small = [member(f"s{n}", 3) for n in range(40)]
    (best,) = place(llama(60, distributed=True), *small, member("main", 12, 12))
    assert (best.member, best.offload_layers, len(best.subordinates)) == ("main", 61, 20)
    assert sum(sum(part.layers.values()) for part in best.parts) == 61
    assert all(part.offload_layers >= 1 and part.ram == 0 for part in best.subordinates)


def test_only_a_member_that_opts_in_is_a_subordinate() -> None:
    model = llama(30, distributed=True)
    assert where(model, member("a", 24), member("b", 16, rpc=False)) == ["b[0]+a[0]"]
    assert where(model, member("a", 24, engines=[], rpc=True), member("b", 16)) == ["b[0]+a[0]"]
    assert '"llama.cpp-rpc"' in why_not(model, member("a", 24, rpc=False), member("b", 16, rpc=False))


def test_each_rung_is_taken_only_when_those_above_it_fail() -> None:
    model, fleet = llama(20, distributed=True, cpu_offload=True), [member("cpu")]
    for added, answer in [
        (member("small", 8), "small[0]"),
        (member("peer", 16), "peer[0]+small[0]"),
        (member("pair", 12, 12), "pair[0,1]"),
        (member("big", 22), "big[0]"),
    ]:
        assert where(model, *fleet) != [answer]
        fleet.append(added)
        assert where(model, *fleet) == [answer]


def test_partial_offload_takes_most_layers_then_fewest_devices_and_keeps_the_rest_in_ram() -> None:
    (best,) = place(llama(30, cpu_offload=True), member("a", 6, 6), member("b", 11, 1.5), member("c", 10))
    assert (best.member, best.vram, best.offload_layers) == ("b", {0: 11 * GIB}, 10)
    assert (best.ram, best.output_index) == (22 * GIB, None)
    assert where(llama(30, cpu_offload=True), member("a", 11, ram=21.9)) == []


def test_cpu_only_claims_the_whole_model_in_ram() -> None:
    (best,) = place(llama(10, cpu_offload=True), member("a", ram=12), member("b", ram=11.9))
    assert (best.member, best.backend, best.vram, best.ram, best.offload_layers) == (
        "a",
        "cpu",
        {},
        12 * GIB,
        0,
    )
    assert where(llama(10), member("a", 24), needs={"backends": ["cpu"]}) == ["a[]"]
    assert where(llama(10, cpu_offload=True), member("a"), needs={"backends": ["cuda"]}) == []


def test_unified_memory_is_claimed_as_ram_too() -> None:
    chip = gpu(20, backend="mps", unified=True)
    (best,) = place(llama(10, unified_overhead=0), member("mac", chip, ram=12))
    assert (best.unified, best.vram, best.ram) == (True, {0: 11 * GIB}, 12 * GIB)
    assert where(llama(10), member("mac", chip, ram=12)) == []
    assert where(llama(10), member("mac", chip | {"claimed": 4 * GIB}, ram=16)) == []


def test_needs_narrow_the_devices() -> None:
    mixed = member(
        "a", gpu(24, compute_capability="7.5"), gpu(16, compute_capability="8.9"), gpu(20, backend="rocm")
    )
    assert where(llama(10), mixed, needs={"compute_capability": "8.0"}) == ["a[1]"]
    assert where(llama(10), mixed, needs={"backends": ["rocm"]}) == ["a[2]"]
    assert where(llama(10), mixed, needs={"vram": "22GiB"}) == ["a[0]"]
    assert where(llama(10), mixed, needs={"gpus": 2}) == ["a[0,1]"]
    assert place(llama(10), mixed, needs={"memory": "8GiB"})[0].ram == 8 * GIB


def test_chosen_devices_are_used_exactly() -> None:
    fleet = member("a", 24, 24, 24), member("b", 24, gpu(24, backend="rocm"))

    def chosen(*devices: str) -> Json:
        return {"needs": {"devices": list(devices)}}

    assert where(llama(10), *fleet, **chosen("a:cuda:2", "a:cuda:0")) == ["a[0,2]"]
    assert where(llama(10), *fleet, **chosen("b:cuda:0", "a:cuda:1", "a:cuda:2")) == ["a[1,2]+b[0]"]
    assert place(llama(30, cpu_offload=True), *fleet, **chosen("a:cuda:1"))[0].layers == {1: 23}
    assert "a:cuda:7 of needs.devices" in why_not(llama(10), *fleet, **chosen("a:cuda:0", "a:cuda:7"))
    assert "mixes the backends" in why_not(llama(10), *fleet, **chosen("a:cuda:0", "b:rocm:1"))


def test_the_shortfall_names_the_need_the_best_member_and_what_would_help() -> None:
    assert why_not(llama(30), member("a", 8, 12), member("b", 16)) == (
        "needs 32 GiB of VRAM for its 31 layers, and 1 GiB more for each further device; "
        "the most on one member is 20 GiB usable (a, 2 devices); "
        "it would fit with model.distributed; it would fit with model.cpu_offload"
    )
    assert "needs 32 GiB of RAM" in why_not(llama(30, cpu_offload=True), member("a", ram=8))
    assert "needs 1 GiB of RAM" in why_not(llama(10), member("a", 24, ram=0.5))
    assert "offers the engine llama.cpp" in why_not(llama(10), member("a", 24, engines=[]))
    assert "2 CPUs free" in why_not(llama(10), member("a", 24, cpus=1), needs={"cpus": 2})


def test_a_member_that_has_fetched_the_model_goes_first_unless_replicas_are_to_be_spread() -> None:
    model = llama(10, path="hf:org/repo/m.gguf")
    fleet = (
        member("a", 12),
        member("b", 48, models=["hf:org/repo/m.gguf"]),
        member("c", 12, models=["hf:x/y"]),
    )
    for strategy in ("spread", "binpack"):
        assert where(model, *fleet, strategy=strategy)[0] == "b[0]"
    assert place(model, *fleet, own={"b": [["cuda:0"]]})[0].member == "a"
