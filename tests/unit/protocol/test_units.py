import pytest

from meshd_protocol.units import format_size, parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        (".5", 0.5),
        ("90s", 90),
        ("1h30m", 5400),
        ("1h 30m", 5400),
        ("250ms", 0.25),
        ("2d", 172800),
    ],
)
def test_a_duration_is_seconds_or_a_sum_of_units(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", " ", "-1", "1h30", "soon", "nan", "inf", "1w", "1:30"])
def test_a_bad_duration_is_refused_with_an_example(text):
    with pytest.raises(ValueError, match="like 90s or 1h30m"):
        parse_duration(text)


@pytest.mark.parametrize(
    ("text", "size"),
    [("12", 12), ("12B", 12), ("512MiB", 2**29), ("4GB", 4 * 10**9), ("4G", 2**32), ("1.5 k", 1536)],
)
def test_a_size_is_binary_unless_it_says_gb(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "G", "-1G", "4GG", "1e9", "4 gigs"])
def test_a_bad_size_is_refused_with_an_example(text):
    with pytest.raises(ValueError, match="like 512MiB or 4GB"):
        parse_size(text)


@pytest.mark.parametrize(("size", "text"), [(1023, "1023 B"), (1536, "1.5 KiB"), (2**41, "2 TiB")])
def test_a_size_is_shown_in_its_largest_unit(size, text):
    assert format_size(size) == text
