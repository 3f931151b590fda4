"""Which answers wait for proof that the leader still leads."""

from meshd.leader.events import Submit
from meshd.leader.log.writer import Inspect
from tests.unit.leader.rig import Rig


def test_the_results_of_an_open_job_wait_for_the_journal():
    rig = Rig({"a": 1})
    job = rig.submit(count=2)
    rig.finish("a")
    rig.slow = Inspect
    ticket = rig.request("results", job=job)
    assert ticket not in rig.replies
    rig.catch_up()
    assert ticket in rig.replies


def test_a_receipt_and_the_results_of_a_job_that_has_ended_do_not():
    rig = Rig({"a": 1})
    rig.slow = Inspect
    job = rig.replies[rig.ask_for(Submit(b'{"program": "p"}'))]["job"]
    rig.finish("a")
    assert rig.request("results", job=job) in rig.replies
