from meshd_protocol.ranges import Indexes, Ranges
from meshd_protocol.results import Body, ResultBatch, records, with_text


def test_records_take_their_own_row_of_a_batch_and_the_users_index():
    items, failed = Ranges.of([0, 2, 3]), Ranges.of([3])
    batch = ResultBatch(
        job=1, token="t", lease="l", member="a", attempt=2, items=items, failed=failed, seconds=1
    )
    body = Body.unpacked(Body(["x", "y", "z"], ["X", "Y", None], {2: {"error": "no"}}).packed())
    assert list(records(batch, body, Ranges.of([2, 3]), Indexes.parse("10-40:10"))) == [
        {"index": 30, "ok": True, "member": "a", "attempt": 2, "input": "y", "value": "Y"},
        {"index": 40, "ok": False, "member": "a", "attempt": 2, "input": "z", "error": "no"},
    ]


def test_an_output_that_is_not_utf8_is_given_as_base64():
    assert with_text({"stdout": b"\xff", "stderr": "é".encode()}) == {"stdout_base64": "/w==", "stderr": "é"}
