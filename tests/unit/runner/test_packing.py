import sys

import pytest

from meshd.member.exec.batches import PackedValues
from meshd.runner import packing
from meshd.runner.channel import HEADER_BYTES, unframe
from meshd.runner.packing import messages
from meshd_protocol.limits import MIB


def sent(values, details=None, *, divisible=True):
    report = {"first": 10, "values": values, "details": details or {}, "done": True}
    report |= {"seconds": 1, "cpu_seconds": 0.5}
    frames = list(messages(report, divisible=divisible))
    return max(map(len, frames)), [unframe(each[HEADER_BYTES:]) for each in frames]


@pytest.fixture(params=["pickled", "packed"])
def _either_way(request, monkeypatch):
    """A runner packs values only where its program has not imported msgpack."""
    if request.param == "packed":
        monkeypatch.delitem(sys.modules, "msgpack")
    packing._packer.cache_clear()
    yield
    packing._packer.cache_clear()


@pytest.mark.usefixtures("_either_way")
def test_values_that_turn_large_come_in_bounded_messages_that_add_up_to_the_report():
    values = [*range(40_000), *[bytes(MIB)] * 30, *range(5000)]
    largest, parts = sent(values, {40_020: {"error": "no"}})

    assert largest <= 8 * MIB
    assert [part["done"] for part in parts] == [False] * (len(parts) - 1) + [True]
    assert sum(part["seconds"] for part in parts) == pytest.approx(1)
    assert sum(part["cpu_seconds"] for part in parts) == pytest.approx(0.5)
    received, details = [], {}
    for part in parts:
        assert part["first"] == 10 + len(received)
        details |= {len(received) + at: each for at, each in part["details"].items()}
        received += (
            PackedValues(part["blocks"], part["count"]).unpacked() if part["blocks"] else part["values"]
        )
    assert (received, details) == (values, {40_020: {"error": "no"}})


def test_a_call_whose_files_are_collected_is_reported_whole():
    _, (only,) = sent([bytes(5 * MIB)] * 2, divisible=False)
    assert (only["count"], only["details"]) == (2, {})
