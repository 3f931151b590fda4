import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshd_protocol.ranges import Indexes, Ranges
from tests.unit.protocol.seeded import seeded

parts = st.tuples(st.integers(0, 60), st.integers(0, 20), st.integers(1, 5))


@seeded
@given(st.lists(parts, min_size=1, max_size=5), st.frozensets(st.integers(0, 40)))
def test_positions_name_the_distinct_indexes_in_rising_order(ranges, positions):
    indexes = Indexes.parse(",".join(f"{first}-{first + reach}:{step}" for first, reach, step in ranges))
    expected = sorted({n for first, reach, step in ranges for n in range(first, first + reach + 1, step)})
    assert indexes.total == len(expected)
    assert list(indexes.of(Ranges.of(positions))) == [n for at, n in enumerate(expected) if at in positions]


def test_a_huge_stepped_range_is_not_expanded():
    indexes = Indexes.parse("7, 10-1000000000000:10")
    assert indexes.total == 10**11 + 1
    assert list(indexes.of(Ranges.of([0, 10**11]))) == [7, 10**12]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is not a range"),
        ("1,,2", "is not a range"),
        ("-3", "is not a range"),
        ("1-10%4", "is not a range"),
        ("10-1", "10-1 ends before it starts"),
        ("1-10:0", "step of 0"),
        ("0-999999999:2,1-999999999:3", "at most 20,000"),
        pytest.param(",".join(["1"] * 10_001), "limit of 10,000", id="too many ranges"),
    ],
)
def test_a_bad_array_says_what_is_wrong(text, cause):
    with pytest.raises(ValueError, match=cause):
        Indexes.parse(text)
