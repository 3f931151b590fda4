"""A bus can lose submissions that it has acknowledged, and give their ids to the next ones."""

import pytest

from meshd.leader import events
from meshd_protocol import codec
from tests.unit.leader.rig import Rig


def submit(rig, name, message_id):
    document = codec.pack({"program": "p", "name": name})
    return rig.replies[rig.ask_for(events.Submit(document), message_id)]["job"]


def lose_submissions_after(rig, seq):
    rig.store.submissions.keep(lambda at, _: at <= seq)
    rig.store.submissions.last = seq


@pytest.mark.parametrize("ids", [("w", "x", "y", "z"), (None,) * 4], ids=["message ids", "none"])
def test_a_submitter_is_never_given_the_id_of_another_job(ids):
    rig = Rig({"a": 1})
    for name, message_id in zip(("one", "two", "three"), ids, strict=False):
        submit(rig, name, message_id)
    lose_submissions_after(rig, 1)

    assert submit(rig, "new", ids[3]) == 4

    rig.elect()
    assert [rig.status(job).name for job in (1, 2, 3, 4)] == ["one", "two", "three", "new"]
