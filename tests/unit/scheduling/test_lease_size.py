import pytest

from meshd.scheduling.lease_size import (
    Pace,
    equivalent_slots,
    lease_size,
    overrun_seconds,
    updated_pace,
    within_chunks,
    worth_queueing,
)
from meshd_protocol.ranges import Ranges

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
        pytest.param(Pace(1e-5, 0, proven=100), 60, 800, id="the tail is not cut finer than a lease costs"),
        pytest.param(Pace(0.001, 180_000, proven=100), PLENTY, 8, id="large results shrink it"),
    ],
)
def test_the_measured_pace_sets_the_size(pace, queued, size):
    assert lease_size(pace, queued=queued, members=3, slots=3) == size


def test_the_tail_is_shared_among_the_slots_of_one_large_member():
    assert lease_size(Pace(0.02, 0, proven=100), queued=128, members=1, slots=32) == 2


def test_a_slow_member_takes_a_smaller_share_of_the_tail():
    paces = {"slow": Pace(0.08, 0, proven=100), "fast": Pace(0.01, 0, proven=100)}
    slots = {"slow": 1, "fast": 1}
    sizes = [
        lease_size(pace, queued=36, members=2, slots=equivalent_slots(pace, slots, paces))
        for pace in paces.values()
    ]
    assert sizes == [2, 9]


@pytest.mark.parametrize(("items", "seconds"), [(1, 0.08), (10, 0.2), (1000, 0.5)])
def test_a_short_lease_is_handed_back_sooner(items, seconds):
    assert overrun_seconds(Pace(0.01, 0, proven=100), items) == pytest.approx(seconds)


def test_a_full_lease_is_believed_when_faster_and_averaged_when_slower():
    pace = Pace(1.0, 0, proven=4)
    assert updated_pace(pace, items=8, seconds=4, size=80) == Pace(0.5, 10, proven=8)
    assert updated_pace(pace, items=1, seconds=3, size=0) == Pace(2.0, 0, proven=4)


def test_an_item_too_quick_to_time_still_gives_a_size():
    assert lease_size(updated_pace(None, items=1, seconds=0, size=0), queued=PLENTY, members=1, slots=1) == 64


@pytest.mark.parametrize(
    ("pace", "queued", "size"),
    [(None, PLENTY, 64), (Pace(0.001, 0, proven=64), PLENTY, 192), (Pace(0.1, 0, proven=64), 70, 64)],
)
def test_a_lease_holds_whole_batches(pace, queued, size):
    assert lease_size(pace, queued=queued, members=3, slots=3, batch=64) == size


def test_no_lease_is_queued_behind_a_long_batch_of_short_items():
    pace = Pace(0.01, 0, proven=100)
    assert worth_queueing(pace)
    assert not worth_queueing(pace, batch=100)


@pytest.mark.parametrize(
    ("batch", "stop", "last_bound"),
    [
        pytest.param(1, 40, 40, id="four chunks"),
        pytest.param(16, 37, 40, id="cut to whole batches"),
        pytest.param(100, 105, 110, id="more chunks to fill one batch"),
        pytest.param(5000, 2560, 2560, id="but not without end"),
    ],
)
def test_a_lease_needs_only_a_few_chunks_of_inputs(batch, stop, last_bound):
    items, bounds = within_chunks(Ranges.span(5, 9000), list(range(0, 10_001, 10)), batch)
    assert (items, bounds) == (Ranges.span(5, stop), list(range(0, last_bound + 1, 10)))
