import pytest

from meshd.scheduling.filter import usable_devices
from meshd_protocol.errors import MeshdError
from meshd_protocol.fleet import Device, MemberView
from meshd_protocol.models import validate
from meshd_protocol.resources import Needs, capability

INVALID = [None, "", "8", "8.", ".0", "8.0.1", "-1.0"]


@pytest.mark.parametrize(
    ("name", "written", "key"),
    [
        ("name:example", "name:example:musa:7", "musa:7"),
        ("mac", "mac:metal:0", "mps:0"),
        ("a", "a:cann:7", "npu:7"),
        ("a", "a:ascend:0", "npu:0"),
    ],
)
def test_an_id_is_split_from_the_right_and_its_backend_may_be_an_alias(name: str, written: str, key: str):
    devices = [Device(backend=backend, index=n) for backend in ("musa", "mps", "npu") for n in (0, 7)]
    needs = Needs(devices=[written])
    assert [each.key for each in usable_devices(needs, MemberView(name=name, devices=devices))] == [key]


@pytest.mark.parametrize("text", ["ws1:cuda:x", "ws1:cuda:", "ws1:cuda:-1", "cuda:0", "ws1:gpu:0"])
def test_what_is_no_id_is_refused(text: str):
    with pytest.raises(MeshdError, match=r"not a device id|unknown backend"):
        validate(Needs, {"devices": [text]})


def test_capabilities_compare_as_numbers_and_an_invalid_one_is_below_all():
    assert set(map(capability, INVALID)) == {None}
    reported = [" 9.0 ", "10.0", "8.10", "8.9", *INVALID]
    devices = [Device(backend="cuda", index=n, compute_capability=text) for n, text in enumerate(reported)]

    def at_least(floor: str) -> list[int]:
        needs = Needs(compute_capability=floor)
        return [each.index for each in usable_devices(needs, MemberView(name="a", devices=devices))]

    assert (at_least("9.0"), at_least("8.10"), at_least("0.0")) == ([0, 1], [0, 1, 2], [0, 1, 2, 3])
