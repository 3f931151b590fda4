import random
import tempfile

import pytest

from meshd.runner.channel import CHUNK_BYTES, KEPT_BYTES, SHARED_BYTES, STDERR, STDOUT, open_shared


@pytest.fixture
def ends():
    """The runner's and the daemon's."""
    with tempfile.TemporaryFile() as shared:
        shared.truncate(SHARED_BYTES)
        return open_shared(shared.fileno())[1], open_shared(shared.fileno())[1]


def test_a_reader_gets_the_latest_bytes_at_their_true_offsets(ends):
    (writer, reader), chance, printed = ends, random.Random(0), bytearray()
    while len(printed) < 3 * KEPT_BYTES:
        writer.write(STDOUT, chunk := chance.randbytes(chance.choice((1, 4097, CHUNK_BYTES))))
        printed += chunk
        start, most = chance.randrange(len(printed) + 2), chance.choice((0, 10, 2 * KEPT_BYTES))
        at, data = reader.read(STDOUT, start, most)
        assert at == max(start, len(printed) - KEPT_BYTES)
        assert data == printed[at : at + most]


def test_streams_are_apart_and_the_next_item_starts_from_nothing(ends):
    writer, reader = ends
    writer.write(STDOUT, b"the first item")
    writer.clear()
    writer.write(STDERR, b"second")
    assert [reader.read(stream, 0, 100) for stream in (STDOUT, STDERR)] == [(0, b""), (0, b"second")]
