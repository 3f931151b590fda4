import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshd_protocol import codec
from meshd_protocol.codec import Rereader
from meshd_protocol.errors import MeshdError
from meshd_protocol.messages import Heartbeat
from tests.unit.protocol.seeded import seeded

EPOCH = {"number": 1, "token": "e"}
LEASE = {"epoch": EPOCH, "number": 1, "job": 1, "token": "t", "slot": "s", "items": [0, 5]}
LEAST = {"member": {"name": "a", "id": "a", "start": 1}, "beat": 1, "inventory": "d"}
CHOICES = {
    "beat": [1, 2, -1],
    "epoch": [EPOCH, None],
    "leases": [[], [LEASE], [LEASE | {"items": [2, 5]}], [LEASE | {"items": [5, 2]}]],
    "load": [{"others_cpu": 0.5}, {}],
    "from_a_newer_member": [1],
}
fields = st.fixed_dictionaries({}, optional={name: st.sampled_from(each) for name, each in CHOICES.items()})


def outcome(decode, data):
    try:
        return decode(data)
    except MeshdError as error:
        return error.message


@seeded
@given(st.lists(fields, max_size=6))
def test_each_message_is_read_as_if_it_were_the_first(messages):
    reader = Rereader(Heartbeat)
    for data in (codec.pack(LEAST | each) for each in messages):
        assert outcome(reader.decode, data) == outcome(lambda each: codec.decode(Heartbeat, each), data)


@pytest.mark.parametrize(
    "data", [b"", b"\x90", b"\xc1", b"\x81\x90\x01", codec.pack(LEAST)[:-1], b"\xdf" * 9]
)
def test_what_is_no_message_is_refused(data):
    with pytest.raises(MeshdError, match="msgpack"):
        Rereader(Heartbeat).decode(data)
