"""Functions that are called on batches of items."""

from collections import Counter

import pytest

from tests.fleet.programs import function


def test_every_batch_is_full_but_the_last_and_setup_runs_once_in_a_runner(team):
    records = team.run(**function("batched:describe"), count=5010, batch=50, setup="model")
    values = [each["value"] for each in records]
    assert Counter(size for size, _, _ in values) == {50: 5000, 10: 10}
    assert all(loads == ["model"] for _, _, loads in values)
    assert len({runner for _, runner, _ in values}) <= 2


def test_a_batch_is_full_even_when_its_inputs_are_in_many_chunks(team):
    upload = "large-inputs"
    for offset in range(12):
        team.api("upload", upload=upload, offset=offset, inputs=["x" * 1000])
    records = team.run(**function("batched:describe"), upload=upload, batch=12)
    assert [each["value"][0] for each in records] == [12] * 12


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("raise", "ValueError: one of these is bad"),
        ("unsendable", "cannot be sent"),
        ("crash", "killed by signal 9"),
        ("hang", "timed out"),
    ],
)
def test_one_bad_input_costs_its_batch_mates_no_attempt(team, bad, cause):
    inputs = [0, 1, 2, 3, 4, bad, 6, 7, 8, 9]
    records = team.run(
        **function("batched:obey"), inputs=inputs, batch=8, attempts=1, timeout=2, members=["fast"]
    )
    assert [each.get("value") for each in records] == [None if each == bad else each for each in inputs]
    assert cause in records[5]["error"]
    assert ("in obey" in records[5].get("stderr", "")) == (bad == "raise")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("first_only", "a list of length 1 for a batch of 4"), ("text", "a str for a batch of 4")],
)
def test_an_answer_of_the_wrong_shape_fails_its_batch_and_says_so(team, name, cause):
    records = team.run(**function(f"batched:{name}"), count=4, batch=4, members=["fast"])
    assert [cause in each["error"] for each in records] == [True] * 4


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (function("calls:square") | {"setup": 1}, "calls defines no setup(value)"),
        (function("calls:square") | {"python": "/no/such/python"}, "/no/such/python"),
        (function("scaled:scale") | {"setup": {}}, "KeyError: 'factor' (scaled.py:7 in setup)"),
        ({"program": "greet", "batch": 2}, "batch goes with a function"),
    ],
)
def test_an_option_that_cannot_be_honoured_fails_the_job_with_the_cause(team, fields, cause):
    status = team.wait(team.submit(**fields, members=["fast"]))
    assert status["state"] == "failed"
    assert cause in status["reason"]
