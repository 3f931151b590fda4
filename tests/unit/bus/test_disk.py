"""How a store is sized by its disk."""

import pytest

from meshd.bus.disk import grant_for_disk, stream_sizes
from meshd_protocol.limits import GIB, MIB


@pytest.mark.parametrize("free", [250 * MIB, GIB, 30 * GIB, 4000 * GIB])
def test_the_streams_fit_the_grant_use_the_disk_and_leave_its_owner_room(free):
    sizes = stream_sizes(grant := grant_for_disk(free=free, stored=0, reserved=0))
    assert sum(sizes.values()) <= grant
    assert free / 2 <= sizes["results"] + sizes["objects"] <= free * 3 / 4


def test_a_disk_that_others_have_filled_still_grants_what_the_streams_have():
    assert grant_for_disk(free=10 * MIB, stored=200 * MIB, reserved=20 * GIB) > 20 * GIB


def test_filling_the_store_does_not_change_its_grant():
    empty = grant_for_disk(free=100 * GIB, stored=0, reserved=0)
    assert grant_for_disk(free=30 * GIB, stored=70 * GIB, reserved=empty // 2) == empty
