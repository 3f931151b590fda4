import pytest

from meshd.scheduling.lease_size import Pace, lease_size, measured

PLENTY = 10**9


@pytest.mark.parametrize(
    ("pace", "queued", "size"),
    [
        pytest.param(None, PLENTY, 1, id="unmeasured starts at the floor"),
        pytest.param(Pace(0.001, 0, proven=1), PLENTY, 8, id="grows from what is proven"),
        pytest.param(Pace(0.001, 0, proven=100), PLENTY, 250, id="aims at 250 ms"),
        pytest.param(Pace(0.002, 0, proven=100), PLENTY, 125, id="half the speed, half the items"),
        pytest.param(Pace(60, 0, proven=100), PLENTY, 1, id="long items go one at a time"),
        pytest.param(Pace(0.001, 0, proven=100), 60, 10, id="the tail shrinks"),
        pytest.param(Pace(0.01, 0, proven=100), 2, 1, id="never below the floor"),
        pytest.param(Pace(1e-5, 0, proven=100), 60, 200, id="the tail is not cut finer than a lease costs"),
        pytest.param(Pace(0.001, 2**19, proven=100), PLENTY, 4, id="large results shrink it"),
    ],
)
def test_the_measured_pace_sets_the_size(pace, queued, size):
    assert lease_size(pace, queued=queued, members=3, slots=3) == size


def test_the_tail_is_shared_among_the_slots_of_one_large_member():
    assert lease_size(Pace(0.01, 0, proven=100), queued=128, members=1, slots=32) == 2


def test_a_full_lease_is_believed_when_faster_and_averaged_when_slower():
    pace = Pace(1.0, 0, proven=4)
    assert measured(pace, items=8, seconds=4, size=80) == Pace(0.5, 10, proven=8)
    assert measured(pace, items=1, seconds=3, size=0) == Pace(2.0, 0, proven=4)


def test_an_item_too_quick_to_time_still_gives_a_size():
    assert lease_size(measured(None, items=1, seconds=0, size=0), queued=PLENTY, members=1, slots=1) == 8
