import pytest

from meshd.member.core.events import Run
from meshd.member.exec.batches import INLINE_BYTES, BatchPacker, ItemResults, PackedValues
from meshd.runner.packing import BLOCK_VALUES
from meshd_protocol import codec, limits
from meshd_protocol.job import parse_job
from meshd_protocol.messages import Epoch, Grant, Holding
from meshd_protocol.ranges import Ranges
from meshd_protocol.results import Body, records


def packed(values, details=None, **fields):
    """The batches and records of a lease of the items from 10 on, whose inputs are their offsets."""
    job, items = parse_job({"program": "p"} | fields), Ranges.span(10, 10 + len(values))
    lease = Holding(epoch=Epoch(number=1, token="e"), number=1, job=1, token="t", slot="s", items=items)
    packer = BatchPacker(
        Run(Grant(lease=lease, attempt=1, start=1), job, None), "a", list(range(len(values))), True
    )
    batches = list(packer.batches(ItemResults(0, values, details or {}, 1)))
    return batches, [
        each for b in batches for each in records(b, Body.unpacked(b.body), b.items, job.indexes)
    ]


def test_a_large_report_is_split_to_fit_messages_and_each_record_keeps_its_own_data():
    values = [bytes([at]) * 100_000 for at in range(30)]
    batches, rows = packed(values, {25: {"error": "no"}})
    assert all(len(codec.encode(batch)) < limits.MESSAGE_BYTES for batch in batches)
    assert [(row["index"], row["input"], row.get("value", row.get("error"))) for row in rows] == [
        (10 + at, at, "no" if at == 25 else value) for at, value in enumerate(values)
    ]


def test_a_value_that_cannot_be_stored_fails_only_its_own_item():
    _, rows = packed([1, 1j, 3])
    assert [row["ok"] for row in rows] == [True, False, True]
    assert "a complex cannot be sent" in rows[1]["error"]


@pytest.mark.parametrize(
    ("keep", "value", "stderr"), [("all", 5, b"why"), ("failures", None, b"why"), ("none", None, None)]
)
def test_results_chooses_the_outputs_kept_and_every_completion_is_recorded(keep, value, stderr):
    _, (good, bad) = packed([5, None], {1: {"error": "no", "stderr": b"why"}}, results=keep)
    assert (good["ok"], good.get("value")) == (True, value)
    assert (bad["ok"], bad["error"], bad.get("stderr")) == (False, "no", stderr)


def test_a_long_report_whose_large_values_escape_the_sample_still_fits_messages():
    values = [bytes(200_000) if at % 500 == 1 else at for at in range(5000)]
    batches, rows = packed(values)
    assert all(len(codec.encode(batch)) < limits.MESSAGE_BYTES for batch in batches)
    assert [(row["input"], row["value"]) for row in rows] == list(enumerate(values))


def as_a_runner_packs(values):
    spans = range(0, len(values), BLOCK_VALUES)
    return PackedValues(
        [b"".join(map(codec.pack, values[at : at + BLOCK_VALUES])) for at in spans], len(values)
    )


@pytest.mark.parametrize(
    "values",
    [
        list(range(BLOCK_VALUES)),
        [f"{at:0100}" for at in range(5 * BLOCK_VALUES + 1)],
        # One block is too large for a message, and so is one of its values.
        [bytes(600_000) if at in (3000, 3001) else at for at in range(3 * BLOCK_VALUES)],
    ],
)
def test_values_that_the_runner_has_packed_give_the_same_records(values):
    failure = {2047: {"error": "no"}}
    batches, rows = packed(as_a_runner_packs(values), failure)
    assert all(len(batch.body) <= INLINE_BYTES or len(batch.items) == 1 for batch in batches)
    assert rows == packed(values, failure)[1]
