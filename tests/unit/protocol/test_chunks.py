from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshd_protocol import codec, limits
from meshd_protocol.chunks import bounds_of, chunk_name, cut
from meshd_protocol.errors import MeshdError
from tests.unit.protocol.seeded import seeded

runs = st.tuples(st.sampled_from([0, 1, 100]), st.integers(1, 200)) | st.tuples(
    st.sampled_from([200_000, 500_000]), st.integers(1, 2)
)


@seeded
@given(st.lists(runs, min_size=1, max_size=4))
def test_chunks_fit_a_message_and_hold_every_input_in_order(sizes):
    inputs = [bytes([at]) * size for at, (size, times) in enumerate(sizes) for _ in range(times)]
    chunks = list(cut(iter(inputs)))
    for chunk in chunks:
        assert len(chunk.data) <= limits.INPUT_BYTES
        assert codec.unpack(chunk.data) == inputs[chunk.start : chunk.stop]
    bounds = bounds_of(chunk_name(chunk.start, chunk.stop) for chunk in reversed(chunks))
    assert bounds == [*(chunk.start for chunk in chunks), len(inputs)]


def test_an_endless_generator_is_read_a_chunk_at_a_time():
    numbers = count()
    chunk = next(cut(numbers))
    assert next(numbers) == chunk.stop


def test_an_oversized_input_is_refused_by_its_index():
    with pytest.raises(MeshdError, match=r"input 12 is 600 KiB, over the limit of 512 KiB"):
        list(cut(["a", "b", bytes(600 * limits.KIB)], start=10))


@pytest.mark.parametrize(
    ("names", "cause"),
    [([], "no inputs"), (["1-2"], "begins at 1"), (["0-2", "3-4"], "begins at 3"), (["0-2", "1-4"], "at 1")],
)
def test_an_upload_with_a_gap_or_an_overlap_is_refused(names, cause):
    with pytest.raises(MeshdError, match=cause):
        bounds_of(names)
