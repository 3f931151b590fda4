import json
import math
from contextlib import suppress
from pathlib import PurePosixPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshd_protocol import codec, limits
from meshd_protocol.codec import Format
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.messages import Epoch, Heartbeat, Holding, Incarnation
from meshd_protocol.ranges import Ranges
from tests.unit.protocol.seeded import seeded

keys = st.text("ab\0é😀", max_size=3)
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | keys


def nested(leaves, names):
    return st.recursive(
        leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner), max_leaves=8
    )


values = nested(scalars | st.binary() | st.integers(-(2**200), 2**200), keys | st.integers() | st.binary())
HEARTBEAT = Heartbeat(
    member=Incarnation(name="a", id="a", start=1),
    beat=1,
    inventory="digest",
    leases=[
        Holding(
            epoch=Epoch(number=1, token="e"), number=1, job=1, token="t", slot="s", items=Ranges.of([1, 2, 9])
        )
    ],
)


@seeded
@given(values)
def test_any_value_survives_msgpack_and_can_be_shown_as_json(value):
    assert codec.unpack(codec.pack(value)) == value
    json.loads(codec.to_json(value))


@seeded
@given(st.dictionaries(keys, nested(scalars, keys)), st.sampled_from(Format))
def test_a_request_is_read_in_the_format_that_it_was_written_in(document, form):
    data = codec.dump(document, form)
    assert (codec.format_of(data), codec.load(data)) == (form, document)


@seeded
@given(st.sampled_from([b"", b"{", b"\x81", b"\x82\xa1v"]), st.binary())
def test_arbitrary_bytes_raise_nothing_but_a_meshd_error(start, rest):
    with suppress(MeshdError):
        codec.to_json(codec.load(start + rest))


@seeded
@given(st.integers(0, len(codec.encode(HEARTBEAT)) - 1), st.binary(max_size=3))
def test_a_damaged_message_raises_nothing_but_a_meshd_error(at, noise):
    data = codec.encode(HEARTBEAT)
    with suppress(MeshdError):
        codec.decode(Heartbeat, data[:at] + noise + data[at + 1 :])


def test_a_message_from_a_newer_daemon_is_read_without_its_new_fields():
    fields = codec.unpack(codec.encode(HEARTBEAT))
    assert fields["v"] == 1
    assert codec.decode(Heartbeat, codec.pack(fields | {"novelty": 1})) == HEARTBEAT


@pytest.mark.parametrize(
    ("sent", "received"),
    [("caf\udce9", "caf\udce9"), (PurePosixPath("/a"), "/a"), ({7}, [7]), ({(1, 2): (3,)}, {(1, 2): [3]})],
    ids=["name that is not UTF-8", "path", "set", "tuples"],
)
def test_everyday_python_values_can_be_sent(sent, received):
    assert codec.unpack(codec.pack(sent)) == received


def test_a_value_that_cannot_be_sent_is_refused_by_its_type():
    with pytest.raises(MeshdError, match="a complex cannot be sent"):
        codec.pack([1j])


def test_json_is_strict_whatever_the_value():
    assert codec.to_json({1: b"\xff", b"k": [math.nan, math.inf]}) == '{"1": "/w==", "aw==": [null, null]}'


@pytest.mark.parametrize("depth", [limits.NESTING + 1, 100_000])
@pytest.mark.parametrize(("opening", "closing"), [(b'{"a":', b"}"), (b"\x81\xa1a", b"")])
def test_nesting_is_read_up_to_the_limit_and_refused_beyond(opening, closing, depth):
    assert codec.load(opening * limits.NESTING + b"1" + closing * limits.NESTING)
    with pytest.raises(MeshdError, match="deeper than the limit of 64") as refusal:
        codec.load(opening * depth + b"1" + closing * depth)
    assert refusal.value.code == ErrorCode.LIMIT


def test_a_byte_that_msgpack_lacks_is_refused_with_a_cause():
    with pytest.raises(MeshdError, match=r"not valid msgpack: \w"):
        codec.unpack(b"\xc1")
