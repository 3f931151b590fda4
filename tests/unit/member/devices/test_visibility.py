import pytest

from meshd.config.member import DeviceSettings
from meshd.member.devices.visibility import release_seconds, variables
from meshd_protocol.errors import MeshdError
from meshd_protocol.fleet import Device
from meshd_protocol.models import validate


def devices(backend: str, count: int = 8) -> list[Device]:
    return [Device(backend=backend, index=n, uuid=f"GPU-{n}x") for n in range(count)]


def changes(present: list[Device], *indexes: int, **settings: object) -> dict[str, str | None]:
    """What differs from the variables that hide everything."""
    hidden = variables([], [])
    shown = variables([present[n] for n in indexes], present, **settings)
    return {name: value for name, value in shown.items() if hidden.get(name) != value}


def test_no_claim_hides_every_backend_even_when_no_probe_found_it():
    masks = ("CUDA", "ROCR", "HIP", "ASCEND_RT", "MUSA")
    expected = {f"{mask}_VISIBLE_DEVICES": "" for mask in masks} | {
        "TPU_VISIBLE_CHIPS": "",
        "TPU_VISIBLE_DEVICES": "",
    }
    assert variables([], []) == expected
    assert changes(devices("tpu")) == {"JAX_PLATFORMS": "cpu"}


def test_cuda_gets_uuids_or_on_request_indexes_in_nvmls_order():
    assert changes(devices("cuda"), 1, 3)["CUDA_VISIBLE_DEVICES"] == "GPU-1x,GPU-3x"
    by_index = changes(devices("cuda"), 1, 3, cuda_indexes=True)
    assert (by_index["CUDA_VISIBLE_DEVICES"], by_index["CUDA_DEVICE_ORDER"]) == ("1,3", "PCI_BUS_ID")
    cut = [Device(backend="cuda", uuid="MIG-x")]
    assert changes(cut, 0, cuda_indexes=True)["CUDA_VISIBLE_DEVICES"] == "MIG-x"


def test_hip_numbers_what_rocr_leaves():
    expected = {"ROCR_VISIBLE_DEVICES": "1,3", "HIP_VISIBLE_DEVICES": "0,1", "CUDA_VISIBLE_DEVICES": None}
    assert changes(devices("rocm"), 1, 3) == expected
    assert changes([Device(backend="rocm", index=1, ordinal=0)], 0)["ROCR_VISIBLE_DEVICES"] == "0"


def test_npus_are_listed_in_ascending_order_and_a_mac_has_no_mask():
    assert changes(devices("npu", 12), 10, 2) == {"ASCEND_RT_VISIBLE_DEVICES": "2,10"}
    assert changes(devices("musa"), 7) == {"MUSA_VISIBLE_DEVICES": "7"}
    assert changes(devices("mps", 1), 0) == {}


@pytest.mark.parametrize(
    ("chips", "claimed", "expected"),
    [
        (4, [2], ("2", "1,1,1", "1,1,1")),
        (4, [3, 2], ("2,3", "1,2,1", "1,1,1")),
        (8, [4, 5, 6, 7], ("4,5,6,7", None, None)),
        (4, [0, 1, 2, 3], (None, None, None)),
        (1, [0], (None, None, None)),
    ],
)
def test_a_subset_of_a_tpu_host_gets_bounds_and_a_whole_host_nothing(
    chips: int, claimed: list, expected: tuple
):
    shown = changes(devices("tpu", chips), *claimed)
    assert (
        tuple(map(shown.get, ("TPU_VISIBLE_CHIPS", "TPU_CHIPS_PER_HOST_BOUNDS", "TPU_HOST_BOUNDS")))
        == expected
    )
    assert shown["TPU_VISIBLE_DEVICES"] == shown["TPU_VISIBLE_CHIPS"]
    assert "JAX_PLATFORMS" not in shown


def test_only_a_tpu_stays_busy_after_a_kill():
    assert (release_seconds(devices("tpu")), release_seconds(devices("cuda"))) == (2, 0)


@pytest.mark.parametrize(
    ("table", "why"),
    [
        ({"backends": ["cpu"]}, "cpu is no accelerator"),
        ({"reserve": {"cuda:x": 1}}, "neither a backend nor a device"),
        ({"reserve": {"nvidia": 1}}, "unknown backend 'nvidia'"),
        ({"reserve": "lots"}, "not a size"),
        ({"adapters": {"first": ["eth0"]}}, "adapters.first"),
        ({"adapters": {"0": ["../eth0"]}}, "not the name of a network adapter"),
        ({"tpu_metadata_url": "file:///etc"}, "http://"),
        ({"stable_afer": 1}, "did you mean 'stable_after'"),
    ],
)
def test_a_bad_setting_is_refused_by_name(table: dict, why: str):
    with pytest.raises(MeshdError, match=why):
        validate(DeviceSettings, table)


def test_an_amd_claim_sees_no_nvidia_card_whether_or_not_those_are_offered():
    amd = devices("rocm", 1)
    assert variables(amd, amd + devices("cuda"))["CUDA_VISIBLE_DEVICES"] == ""
    assert variables(amd, amd, nvidia=True)["CUDA_VISIBLE_DEVICES"] == ""
    assert variables(devices("cuda", 1), amd)["ROCR_VISIBLE_DEVICES"] == ""


def test_a_uuid_without_its_prefix_is_not_given_to_cuda():
    assert changes([Device(backend="cuda", uuid="36baf986-26a8-5222")], 0)["CUDA_VISIBLE_DEVICES"] == "0"
