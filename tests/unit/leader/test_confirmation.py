"""Which answers wait for proof that the leader still leads."""

from meshd.leader.events import Asked, Inspect, Receipt, Reply
from meshd_protocol.api import ResultsRequest
from tests.unit.leader.rig import Rig


def first_effects(rig, request):
    return [type(effect) for effect in rig.leader.handle(Asked(10**6, request), rig.now)]


def test_the_results_of_an_open_job_wait_for_the_journal():
    rig = Rig({"a": 1})
    job = rig.submit(count=2)
    rig.finish("a")
    assert first_effects(rig, ResultsRequest(job=job)) == [Inspect]


def test_a_receipt_and_the_results_of_a_job_that_has_ended_do_not():
    rig = Rig({"a": 1})
    job = rig.submit()
    assert first_effects(rig, Receipt(job=job)) == [Reply]
    rig.finish("a")
    assert first_effects(rig, ResultsRequest(job=job)) == [Reply]
