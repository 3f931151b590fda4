"""A job's states, and the operator's controls."""

import pytest

from meshd_protocol.errors import MeshdError
from tests.unit.leader.rig import Rig


def test_an_empty_job_is_done_at_once():
    rig = Rig({})
    assert rig.status(rig.submit(count=0)).state == "done"


def test_a_cancelled_job_is_final_only_once_its_items_have_stopped():
    rig = Rig({"a": 2})
    job, later = rig.submit(count=10**9), rig.submit()
    assert rig.ask("cancel", job=job)["state"] == "cancelling"
    rig.obey_stops()
    assert (rig.status(job).state, rig.running("a")) == ("cancelled", [(later, 0)])


def test_cancelling_a_finished_job_changes_nothing():
    rig = Rig({"a": 1})
    job = rig.submit()
    rig.finish("a")
    assert rig.ask("cancel", job=job)["state"] == "done"


@pytest.mark.parametrize("cpus", [{}, {"a": 1}], ids=["waiting", "running"])
def test_a_deadline_counts_from_admission_across_a_change_of_leader(cpus):
    rig = Rig(cpus)
    job = rig.submit(deadline=20)
    rig.advance(10)
    rig.elect()
    rig.advance(9.9)
    assert rig.status(job).state in ("waiting", "running")
    rig.advance(1.2)
    rig.obey_stops()
    assert (rig.status(job).state, rig.status(job).reason) == ("expired", "its deadline of 20 s passed")


def test_wait_answers_at_its_timeout_or_when_the_job_ends():
    rig = Rig({"a": 1})
    job = rig.submit()
    brief, patient = rig.request("wait", job=job, timeout=2), rig.request("wait", job=job)
    rig.advance(3)
    assert rig.replies[brief]["state"] == "running"
    assert patient not in rig.replies
    rig.finish("a")
    assert rig.replies[patient]["state"] == "done"


def test_a_repeated_key_is_an_alias_until_the_first_job_is_forgotten():
    rig = Rig({"a": 2})
    first, repeat = rig.submit(key="k"), rig.submit(key="k")
    assert (rig.status(repeat).id, rig.running("a")) == (first, [(first, 0)])
    rig.finish("a")
    rig.ask("forget", job=repeat)
    fresh = rig.submit(key="k")
    assert rig.running("a") == [(fresh, 0)]


def test_only_a_final_job_can_be_forgotten_and_then_its_results_are_purged():
    rig = Rig({"a": 1})
    job = rig.submit()
    with pytest.raises(MeshdError, match="cancel it first"):
        rig.ask("forget", job=job)
    lease = rig.finish("a")
    rig.ask("forget", job=job)
    assert [purge.results for purge in rig.purges] == [{lease.token}]
    with pytest.raises(MeshdError, match="it was forgotten"):
        rig.status(job)


def test_finished_jobs_are_kept_up_to_an_age_and_a_number():
    rig = Rig({}, retention=10, finished_jobs=2)
    for _ in range(3):
        rig.submit(count=0)
    rig.advance(9)
    assert [row["id"] for row in rig.ask("jobs")["jobs"]] == [2, 3]
    rig.advance(2)
    assert rig.ask("jobs")["jobs"] == []


def test_a_job_beyond_the_open_jobs_limit_is_rejected_with_the_limit():
    rig = Rig({}, open_jobs=1)
    first, second = rig.status(rig.submit()), rig.status(rig.submit())
    assert (first.state, second.state) == ("waiting", "rejected")
    assert "limit of 1 open jobs" in second.reason


def test_a_job_over_its_byte_quota_fails_and_says_so():
    rig = Rig({"a": 1}, job_bytes=100)
    job = rig.submit(count=10)
    rig.finish("a")
    assert rig.status(job).state == "failed"
    assert "quota of 100 B" in rig.status(job).reason


def test_a_cordon_outlives_the_leader_and_the_members_daemon():
    rig = Rig({"a": 1})
    rig.ask("cordon", member="a")
    rig.elect()
    rig.join("a", start=2)
    job = rig.submit()
    assert (rig.reasons(job), rig.running("a")) == ({"a": "cordoned"}, [])
    rig.ask("uncordon", member="a")
    assert rig.running("a") == [(job, 0)]


def test_a_drain_evicts_at_its_timeout_at_no_charge():
    rig = Rig({"a": 1, "b": 1})
    job = rig.submit(attempts=1)
    rig.ask("drain", member="a", timeout=5)
    rig.advance(4.9)
    assert not rig.stops
    rig.advance(0.2)
    rig.obey_stops()
    assert (rig.running("b"), rig.grants("b")[0].attempt) == ([(job, 0)], 1)


def test_a_long_list_of_jobs_comes_in_pages():
    rig = Rig({})
    jobs = [rig.submit(count=0) for _ in range(201)]
    first = rig.ask("jobs")
    second = rig.ask("jobs", after=first["jobs"][-1]["id"])
    assert (first["more"], second["more"]) == (True, False)
    assert [row["id"] for row in first["jobs"] + second["jobs"]] == jobs
