import pytest

from meshd_protocol.limits import GIB
from tests.unit.serving.placement.fleets import gpu, member, place, vllm, where, why_not


def test_the_need_is_a_fifth_over_the_weights_and_two_gib_unless_it_is_given() -> None:
    model = {"engine": "vllm", "weight_bytes": 10 * GIB, "utilization": 0.5}
    assert where(model, member("a", 28), member("b", 27.9)) == ["a[0]"]
    assert where(model, member("a", 8, 8), needs={"vram": "8GiB"}) == ["a[0,1]"]


def test_a_device_is_claimed_at_its_utilization_and_needs_that_much_free() -> None:
    (best,) = place(vllm(5), member("a", gpu(20, others_memory=3 * GIB), gpu(20, claimed=2 * GIB)))
    assert (best.vram, best.ram, best.offload_layers) == ({1: 18 * GIB}, 0, None)
    assert "1 of 1 device cannot spare the 90%" in why_not(vllm(5), member("a", gpu(20, claimed=3 * GIB)))


def shape(model, *fleet, **fields) -> tuple[int, int]:
    """The best candidate's tensor-parallel count and stages."""
    best = place(model, *fleet, **fields)[0]
    return sum(len(part.gpu_indexes) for part in best.parts) // best.pipeline_parallel, best.pipeline_parallel


@pytest.mark.parametrize(
    ("figures", "cards", "expected"),
    [
        ({}, 8, (3, 1)),
        ({"heads": 32}, 8, (4, 1)),
        ({"heads": 24, "vocabulary": 32000}, 8, (4, 1)),
        ({"heads": 32, "vocabulary": 49159}, 8, (4, 1)),
        ({"heads": 32, "kv_heads": 2}, 8, (4, 1)),
        ({"heads": 40, "kv_heads": 10}, 8, (5, 1)),
        ({"heads": 40, "kv_heads": 10}, 4, (1, 3)),
        ({"heads": 32, "split_units": 2}, 4, (1, 3)),
        ({"heads": 25}, 4, (1, 3)),
    ],
)
def test_devices_are_tensor_parallel_in_a_count_that_loads_and_else_a_pipeline(figures, cards, expected):
    assert shape(vllm(25, **figures), member("a", *[10] * cards)) == expected


def test_a_pipeline_is_as_wide_as_vllm_allows_and_has_a_layer_for_each_stage() -> None:
    four, odd = member("a", *[10] * 4), vllm(35, heads=40, kv_heads=10)
    assert shape(odd, four) == (2, 2)
    assert shape(vllm(70, heads=40, kv_heads=10, distributed=True), four, member("b", *[10] * 4)) == (2, 4)
    assert "cannot split it" in why_not(odd | {"layers": 1}, four)


def test_a_stated_context_has_to_fit_beside_the_weights_and_its_copies_too() -> None:
    weights = {"engine": "vllm", "weight_bytes": 15 * GIB, "heads": 32, "kv_heads": 8}
    assert where(weights | {"cache_bytes": 4 * GIB}, member("a", 24)) == ["a[0]"]
    assert "with 16 GiB of cache" in why_not(weights | {"cache_bytes": 16 * GIB}, member("a", 24))
    latent = weights | {"cache_bytes": 16 * GIB, "kv_heads": 1}
    assert shape(latent, member("a", 24, 24)) == (1, 2)


def test_a_reserve_for_the_desktop_includes_what_the_desktop_holds() -> None:
    desk = gpu(23.99, reserved=2 * GIB, others_memory=GIB, driver_memory=GIB // 2)
    assert where(vllm(20), member("a", desk)) == ["a[0]"]
    assert where(vllm(20), member("a", desk | {"others_memory": 3 * GIB})) == []


def test_the_freest_devices_come_first() -> None:
    assert where(vllm(15), member("a", gpu(10, claimed=GIB // 2), 10, 10)) == ["a[1,2]"]


def test_members_join_whole_with_equal_devices_and_the_largest_is_the_main() -> None:
    model = vllm(80, heads=32, distributed=True)
    busy = member("busy", 40, gpu(40, claimed=20 * GIB))
    others = member("one", 60), member("amd", gpu(40, backend="rocm"), gpu(40, backend="rocm")), busy
    assert where(model, member("small", 16, 16), member("large", 40, 40), *others) == [
        "large[0,1]+small[0,1]"
    ]
    assert "no set of members" in why_not(model, member("large", 40, 40), *others)
    assert "fit with model.distributed" in why_not(vllm(80), member("a", 40, 40), member("b", 40, 40))


def test_members_with_the_same_model_of_device_are_preferred() -> None:
    fleet = [member(name, gpu(gib, name=f"{gib}G")) for name, gib in (("a", 48), ("b", 40), ("c", 40))]
    assert where(vllm(60, distributed=True), *fleet) == ["b[0]+c[0]"]


def test_chosen_devices_are_used_exactly_or_not_at_all() -> None:
    fleet = member("a", 24, 24, 24), member("b", 24)
    assert where(vllm(10, heads=32), *fleet, needs={"devices": ["a:cuda:1", "a:cuda:2"]}) == ["a[1,2]"]
    assert where(vllm(30), *fleet, needs={"devices": ["a:cuda:1", "b:cuda:0"]}) == ["a[1]+b[0]"]
    three = {"devices": ["a:cuda:0", "a:cuda:1", "a:cuda:2"]}
    assert shape(vllm(10, heads=32), *fleet, needs=three) == (1, 3)
    assert where(vllm(10), *fleet, needs={"devices": ["a:cuda:0", "a:cuda:1", "b:cuda:0"]}) == []


def test_unified_memory_has_to_be_free_as_ram() -> None:
    chip = {"backend": "cuda", "unified": True}
    assert place(vllm(10), member("spark", chip, ram=100))[0].ram == 90 * GIB
    assert "unified" in why_not(vllm(10), member("spark", chip, ram=100, memory_available=50 * GIB))
