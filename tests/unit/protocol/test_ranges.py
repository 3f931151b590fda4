import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshd_protocol.ranges import Ranges
from tests.unit.protocol.seeded import seeded

sets = st.frozensets(st.integers(0, 40))


@seeded
@given(sets, sets, st.sampled_from([operator.or_, operator.and_, operator.sub]))
def test_operators_agree_with_sets_and_keep_one_form(left, right, combine):
    result = combine(Ranges.of(left), Ranges.of(right))
    assert list(result) == sorted(combine(left, right))
    assert result == Ranges.checked(result.bounds) == Ranges.of(combine(left, right))


@seeded
@given(sets)
def test_length_truth_and_membership_agree_with_sets(numbers):
    ranges = Ranges.of(numbers)
    assert (len(ranges), bool(ranges)) == (len(numbers), bool(numbers))
    assert {number for number in range(-1, 43) if number in ranges} == numbers


@seeded
@given(st.lists(sets, max_size=5))
def test_a_union_of_many_agrees_with_sets(many):
    assert Ranges.union(map(Ranges.of, many)) == Ranges.of(set().union(*many))


@seeded
@given(sets, st.integers(0, 30), st.integers(0, 30))
def test_a_slice_counts_members_as_a_list_does(numbers, start, stop):
    assert Ranges.of(numbers).slice(start, stop) == Ranges.of(sorted(numbers)[start:stop])


@seeded
@given(sets, sets)
def test_offsets_find_a_subset_in_the_columns_of_the_whole(part, rest):
    column = sorted(part | rest)
    offsets = Ranges.of(part).offsets_in(Ranges.of(column))
    assert [number for start, stop in offsets for number in column[start:stop]] == sorted(part)


def test_a_trillion_items_less_one_are_two_spans():
    ranges = Ranges.span(0, 10**12) - Ranges.of([5])
    assert (len(ranges), ranges.bounds) == (10**12 - 1, (0, 5, 6, 10**12))


@pytest.mark.parametrize(
    "bounds", [[1], [2, 1], [1, 1], [-1, 2], [0, 2, 2, 3], [0, 2**63], [0, 1.0], [False, True], "01", None]
)
def test_malformed_bounds_from_the_wire_are_refused(bounds):
    with pytest.raises(ValueError, match="rising"):
        Ranges.checked(bounds)
