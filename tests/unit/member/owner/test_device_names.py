import pytest

from meshd.member.owner.control import resolve_device
from meshd_protocol.errors import MeshdError

KEYS = ["cuda:0", "cuda:1", "cuda:10", "npu:1"]


@pytest.mark.parametrize(
    ("name", "key"),
    [("0", "cuda:0"), ("CUDA:1", "cuda:1"), ("ascend:1", "npu:1"), ("lab:ws1:cuda:10", "cuda:10")],
)
def test_a_device_is_named_by_as_much_of_its_id_as_tells_it_apart(name, key):
    assert resolve_device(name, "lab:ws1", KEYS) == key


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("1", "several devices numbered 1; name one of cuda:1, npu:1"),
        ("2", "no device '2'; it has cuda:0, cuda:1, cuda:10, npu:1"),
        ("gpu:0", "no device 'gpu:0'"),
        ("ws2:cuda:0", "not on this machine, which is ws1"),
        ("cuda", "not a device such as 0, cuda:0 or ws1:cuda:0"),
        ("", "not a device"),
        ("-1", "not a device"),
    ],
)
def test_any_other_name_is_refused_with_the_reason(name, error):
    with pytest.raises(MeshdError, match=error):
        resolve_device(name, "ws1", KEYS)
