"""`after` and `after_any`."""

import pytest

from tests.unit.leader.rig import Rig


@pytest.mark.parametrize("new_leader", [False, True])
@pytest.mark.parametrize(
    ("field", "ok", "state"),
    [("after", True, "running"), ("after", False, "cancelled"), ("after_any", False, "running")],
)
def test_a_job_waits_for_every_job_that_it_names(field, ok, state, new_leader):
    rig = Rig({"a": 4})
    earlier = [rig.submit(attempts=1), rig.submit(attempts=1)]
    job = rig.submit(**{field: earlier})
    rig.finish("a")
    if new_leader:
        rig.ask("forget", job=earlier[0])
        rig.elect()
        rig.advance(1)
    assert (rig.status(job).state, rig.status(job).reason) == ("waiting", "it comes after job 2")
    rig.finish("a", ok=ok)
    assert rig.status(job).state == state


def test_a_failure_cancels_a_long_pipeline_to_its_end_and_each_stage_says_why():
    rig = Rig({"a": 1})
    job = rig.submit(attempts=1)
    for _ in range(1200):
        job = rig.submit(after=[job], count=0)
    rig.finish("a", ok=False)
    assert rig.status(2).reason == "it comes after job 1, which ended done-with-failures"
    assert rig.status(job).reason == f"it comes after job {job - 1}, which ended cancelled"


def test_a_job_that_has_already_ended_counts_and_so_does_its_alias():
    rig = Rig({"a": 1})
    rig.submit(key="k", attempts=1)
    alias = rig.submit(key="k")
    early = rig.submit(after=[alias])
    rig.finish("a", ok=False)
    assert [rig.status(job).state for job in (early, rig.submit(after=[alias]))] == ["cancelled"] * 2


def test_a_job_cannot_name_itself_a_later_job_or_one_whose_outcome_is_forgotten():
    rig = Rig({"a": 1})
    assert rig.status(rig.submit(after=[1])).reason == "after: there is no job 1"
    rig.ask("forget", job=1)
    assert rig.status(rig.submit(after=[1])).state == "rejected"
    assert rig.status(rig.submit(after_any=[1])).state == "running"
