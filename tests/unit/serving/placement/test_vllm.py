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


def test_devices_are_added_until_their_count_divides_the_heads_and_the_vocabulary() -> None:
    eight = member("a", *[10] * 8)
    assert where(vllm(25), eight) == ["a[0,1,2]"]
    assert where(vllm(25, heads=32), eight) == ["a[0,1,2,3]"]
    assert where(vllm(25, heads=24, vocabulary=32000), eight) == ["a[0,1,2,3]"]
    assert "not divisible" in why_not(vllm(25, heads=32, vocabulary=50257), eight)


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
    assert "not divisible" in why_not(vllm(10, heads=32), *fleet, needs=three)
    assert where(vllm(10), *fleet, needs={"devices": ["a:cuda:0", "a:cuda:1", "b:cuda:0"]}) == []


def test_unified_memory_has_to_be_free_as_ram() -> None:
    chip = {"backend": "cuda", "unified": True}
    assert place(vllm(10), member("spark", chip, ram=100))[0].ram == 90 * GIB
    assert "unified" in why_not(vllm(10), member("spark", chip, ram=100, memory_available=50 * GIB))
