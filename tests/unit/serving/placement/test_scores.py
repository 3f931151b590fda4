from typing import Any

import pytest

from meshd_protocol.fleet import MemberView
from tests.unit.serving.placement.fleets import Json, gpu, llama, member, place, where


def scores(model: Json, *members: MemberView, **fields: Any) -> list[float]:
    return [each.score for each in place(model, *members, **fields)]


def test_binpack_scores_the_fullest_device_and_the_ram() -> None:
    assert scores(llama(10), member("a", 48, 24, ram=10), strategy="binpack") == pytest.approx([110 / 3, 20])
    assert scores(llama(30), member("a", 3, 31, ram=10), strategy="binpack") == pytest.approx([70])
    assert scores(llama(10, cpu_offload=True), member("a", ram=48), strategy="binpack") == [25]


def test_binpack_weighs_the_main_five_times_a_subordinate() -> None:
    found = scores(llama(30, distributed=True), member("a", 22, ram=10), member("b", 11), strategy="binpack")
    assert found == pytest.approx([(5 * 70 + 200 / 3) / 6])


def test_spread_prefers_a_member_without_this_job_then_one_with_few_others() -> None:
    fleet = [
        member("ours", gpu(24, replicas=1), 24, replicas=1),
        member("theirs", gpu(24, replicas=5), replicas=5),
        member("empty", 24),
    ]
    own = {"ours": [["cuda:0"]]}
    assert where(llama(10), *fleet, own=own) == ["empty[0]", "theirs[0]", "ours[1]", "ours[0]"]
    assert scores(llama(10), *fleet, own=own) == pytest.approx([100, 79.75, 70.25, 62.75])


def test_spread_evens_out_once_every_member_has_a_replica() -> None:
    fleet = member("two", gpu(24, replicas=2), replicas=2), member("one", gpu(24, replicas=1), replicas=1)
    own = {"two": [["cuda:0"], ["cuda:0"]], "one": [["cuda:0"]]}
    assert scores(llama(10), *fleet, own=own) == pytest.approx([84, 60.25])


def test_equal_scores_go_round_the_members_in_their_order_freest_device_first() -> None:
    assert where(llama(10), member("b", 16, 24), member("a", 24, 24)) == ["b[1]", "a[0]", "b[0]", "a[1]"]


def test_preferred_labels_break_ties() -> None:
    fleet = member("a", 24), member("b", 24, labels={"room": "lab"})
    assert where(llama(10), *fleet, prefer={"room": "lab"}) == ["b[0]", "a[0]"]
