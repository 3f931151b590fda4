"""Answers that are too large for one message."""

import json

import pytest

from meshd.leader.runtime.api import fitted
from meshd.leader.runtime.results import json_parts
from meshd_protocol import codec, limits


@pytest.mark.parametrize(
    "value",
    ['é"\n\U0001f600\udc80' * 30_000, bytes(range(256)) * 500, [*range(100_000)], "", [], {"k": b"v"}],
    ids=type,
)
def test_a_record_that_is_encoded_in_slices_is_the_same_json(value):
    record = {"index": 0, "value": value}
    assert "".join(json_parts(record)) == codec.to_json(record)


def test_a_page_of_long_rows_is_shortened_and_says_that_there_is_more():
    rows = [{"id": n, "reason": "x" * 10_000} for n in range(200)]
    data = fitted({"jobs": rows, "more": False}, codec.Format.JSON)
    assert (len(data) <= limits.MESSAGE_BYTES, json.loads(data)) == (True, {"jobs": rows[:100], "more": True})
    runs = json.loads(fitted({"runs": rows, "earlier_runs": 1}, codec.Format.JSON))
    assert runs == {"runs": rows[100:], "earlier_runs": 101}
