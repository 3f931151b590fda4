from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshd_protocol import codec, limits
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.job import JobDocument, parse_job
from meshd_protocol.resources import Needs
from tests.unit.protocol.seeded import seeded


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"atempts": 2}, "unknown field 'atempts'; did you mean 'attempts'?"),
        ({"needs": {"cpu": 2}}, "needs: unknown field 'cpu'; did you mean 'cpus'?"),
        ({"program": None}, "a job needs exactly one of program, command, function and model"),
        ({"command": ["true"]}, "a job needs exactly one of program, command, function and model"),
        ({"program": None, "command": "ls -l"}, "command: should be a list of arguments"),
        ({"program": None, "command": []}, "command: "),
        ({"program": None, "command": ["a"], "args": ["b"]}, "args goes with program"),
        ({"program": None, "function": "work.square"}, "function: 'work.square' is not of the form"),
        ({"python": "/usr/bin/python3"}, "python goes with function"),
        ({"count": 2, "inputs": [1]}, "count and inputs cannot be combined"),
        ({"count": -1}, "count: should be greater than or equal to 0"),
        ({"count": True}, "count: should be a valid integer"),
        ({"array": "9-1"}, "array: the range 9-1 ends before it starts"),
        ({"args": ["a\0b"]}, "args.0: cannot hold a NUL character"),
        ({"env": {"A=B": "c"}}, "env.A=B"),
        ({"cwd": "data"}, "cwd: 'data' is not an absolute path"),
        ({"timeout": "soon"}, "timeout: 'soon' is not a duration"),
        ({"timeout": 0}, "timeout: should be greater than 0"),
        ({"deadline": float("nan")}, "deadline: should be"),
        ({"attempts": 0}, "attempts: should be greater than or equal to 1"),
        ({"members": []}, "members: "),
        ({"needs": {"memory": "lots"}}, "needs.memory: 'lots' is not a size"),
        ({"needs": {"gpus": 1.5}}, "needs: gpus is a whole number"),
        ({"needs": {"backends": ["cuba"]}}, "needs.backends.0: unknown backend 'cuba'"),
        ({"needs": {"devices": ["cuda:0"]}}, "needs.devices.0: 'cuda:0' is not a device id"),
        ({"needs": 4}, "needs: should be an object of named fields"),
    ],
)
def test_a_mistake_is_refused_in_one_line_that_names_it(fields, message):
    with pytest.raises(MeshdError) as refusal:
        parse_job({"program": "p"} | fields)
    assert refusal.value.code == ErrorCode.INVALID
    assert refusal.value.message.startswith(message)
    assert "\n" not in refusal.value.message


@pytest.mark.parametrize(
    ("within", "beyond", "limit"),
    [
        ({"count": limits.ITEMS}, {"count": limits.ITEMS + 1}, "1,000,000,000,000"),
        ({"array": f"1-{limits.ITEMS}"}, {"array": f"0-{limits.ITEMS}"}, "1,000,000,000,000"),
        ({"inputs": ["x" * limits.SPEC_BYTES]}, {"setup": "x" * limits.SPEC_BYTES}, "256 KiB"),
    ],
    ids=["count", "array", "size without inputs"],
)
def test_a_job_beyond_a_limit_is_told_the_limit(within, beyond, limit):
    parse_job({"program": "p"} | within)
    with pytest.raises(MeshdError, match=f"limit of {limit}") as refusal:
        parse_job({"program": "p"} | beyond)
    assert refusal.value.code == ErrorCode.LIMIT


odd_values = st.sampled_from([None, True, -1, 0, 2**70, 1e308, "", "1", "\ud800", "\udce9", b"x", [], {}])
odd_fields = odd_values | st.lists(odd_values) | st.dictionaries(st.sampled_from(["a", 1]), odd_values)


@seeded
@given(st.sampled_from(list(JobDocument.model_fields)), st.sampled_from(list(Needs.model_fields)), odd_fields)
def test_whatever_is_accepted_can_be_read_by_a_member(field, need, value):
    for fields in ({field: value}, {"needs": {need: value}}):
        document = None
        with suppress(MeshdError):
            document = parse_job({"program": "p"} | fields)
        if document:
            assert codec.decode(JobDocument, document.packed()).model_dump() == document.model_dump()


@pytest.mark.parametrize(
    ("fields", "total"),
    [
        ({}, 1),
        ({"count": 0}, 0),
        ({"inputs": []}, 0),
        ({"inputs": [None, None]}, 2),
        ({"array": "1-9:2,9"}, 5),
    ],
)
def test_the_number_of_items_comes_from_whichever_field_is_given(fields, total):
    assert parse_job({"program": "p"} | fields).total == total


def test_defaults_are_not_sent_so_an_older_member_can_read_the_job():
    document = parse_job({"program": "p", "grace": 10, "timeout": "1m", "needs": {"memory": "1M"}})
    assert codec.unpack(document.packed()) == {"program": "p", "timeout": 60, "needs": {"memory": 2**20}}


def test_one_command_in_two_directories_is_two_programs():
    keys = [parse_job({"command": ["./run.sh"], "cwd": cwd}).program_key for cwd in ("/a", "/b", "/a")]
    assert keys[0] == keys[2] != keys[1]


@pytest.mark.parametrize(("backends", "devices"), [([], 0), (["cuda"], 1), (["cuda", "cpu"], 0)])
def test_naming_only_accelerators_implies_one_device(backends, devices):
    assert Needs(backends=backends).device_count == devices
