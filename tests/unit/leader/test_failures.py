"""Who pays for a failure: the item, the member, or nobody."""

import pytest

from meshd.leader.state.eligibility import MARK_SECONDS
from meshd_protocol.ranges import Ranges
from tests.unit.leader.rig import Rig


def run_out(rig, works):
    """Ends every lease, the members in turn. `works(member, item)` says whether it succeeds."""
    while rig.runs:
        name, grant = next(iter(rig.runs.values()))
        rig.finish(name, ok=works(name, grant.lease.items.first))


def test_a_retry_goes_first_and_to_a_member_that_has_not_failed_it():
    rig = Rig({"a": 1, "b": 1})
    job = rig.submit(count=10)
    rig.finish("a", ok=False)
    rig.finish("b")
    assert (rig.running("a"), rig.running("b")) == ([(job, 2)], [(job, 0)])
    assert rig.grants("b")[0].attempt == 2


@pytest.mark.parametrize("attempts", [1, 3])
def test_an_item_fails_for_good_when_its_attempts_are_spent(attempts):
    rig = Rig({"a": 1})
    job = rig.submit(attempts=attempts)
    run_out(rig, lambda *_: False)
    assert [batch.attempt for batch in rig.results] == list(range(1, attempts + 1))
    assert (rig.status(job).state, rig.status(job).failed) == ("done-with-failures", 1)


def test_a_member_that_fails_what_succeeds_elsewhere_is_marked_for_five_minutes():
    rig = Rig({"bad": 1, "good": 1})
    job = rig.submit(count=20, attempts=2)
    run_out(rig, lambda member, _: member == "good")
    assert (rig.status(job).state, rig.status(job).by_member) == ("done", {"good": 20})
    again, other = rig.submit(count=2), rig.submit(program="q")
    assert rig.reasons(again)["bad"] == "p failed there: exit code 1"
    assert rig.finish("bad").job == other
    rig.advance(MARK_SECONDS - 1)
    assert not rig.running("bad")
    rig.advance(2)
    assert rig.running("bad") == [(again, 1)]


def test_a_marked_members_attempts_are_given_back():
    rig = Rig({"bad": 1, "good": 1})
    rig.submit(count=20)
    for _ in range(6):
        rig.finish("bad", ok=False)
    for _ in range(7):
        rig.finish("good")
    assert [batch.attempt for batch in rig.results[6:]] == [1, 2, 2, 2, 1, 1, 1]


def test_items_that_fail_everywhere_mark_nobody():
    rig = Rig({"a": 1, "b": 1})
    job = rig.submit(count=20)
    run_out(rig, lambda _, item: item >= 10)
    assert (rig.status(job).succeeded, rig.status(job).failed) == (10, 10)
    assert rig.reasons(rig.submit()) == {"a": None, "b": None}


def test_a_job_whose_every_item_fails_still_ends():
    rig = Rig({"a": 2, "b": 1})
    job = rig.submit(count=200, max_failures=200)
    run_out(rig, lambda *_: False)
    assert (rig.status(job).failed, len(rig.results)) == (200, 600)


def test_a_missing_path_rejects_the_member_for_that_job_alone_at_no_charge():
    rig = Rig({"a": 1, "b": 1})
    job = rig.submit(attempts=1)
    rig.refuse("a", "path", "/data is missing")
    assert rig.reasons(job)["a"] == "path /data is missing"
    assert rig.grants("b")[0].attempt == 1
    later = rig.submit()
    assert rig.running("a") == [(later, 0)]


def test_a_job_that_starts_nowhere_fails_at_once_and_the_mended_program_runs():
    rig = Rig({"a": 1, "b": 1})
    job = rig.submit(count=10)
    for name in "ab":
        rig.refuse(name, "start", "blender: command not found")
    assert rig.status(job).state == "failed"
    assert "blender: command not found" in rig.status(job).reason
    mended = rig.submit()
    assert rig.running("a") == [(mended, 0)]


def test_max_failures_stops_the_job_at_the_first_failure_beyond_it():
    rig = Rig({"a": 1})
    job = rig.submit(count=100, attempts=1, max_failures=2)
    run_out(rig, lambda *_: False)
    status = rig.status(job)
    assert (status.state, status.reason) == ("failed", "3 items failed, more than max_failures (2)")


def test_a_silent_members_items_move_after_lost_after_at_no_charge():
    rig = Rig({"a": 1, "b": 1})
    job = rig.submit(attempts=1)
    rig.silent.add("a")
    rig.advance(3.9)
    assert not rig.running("b")
    rig.advance(0.7)
    assert (rig.running("b"), rig.grants("b")[0].attempt) == ([(job, 0)], 1)


def test_a_leader_that_cannot_hear_itself_loses_nobody():
    rig = Rig({"a": 1, "b": 1})
    job = rig.submit()
    rig.leader_deaf = True
    rig.advance(60.2)
    # It hears its own beacon again before it hears the holder.
    rig.leader_deaf, rig.silent = False, {"a"}
    rig.advance(3)
    assert (rig.running("a"), rig.running("b")) == ([(job, 0)], [])


def test_a_restart_voids_the_members_leases_at_once():
    rig = Rig({"a": 1})
    job = rig.submit()
    rig.join("a", start=2)
    assert rig.running("a") == [(job, 0)]


def test_an_item_that_takes_down_three_members_fails_alone():
    rig = Rig(dict.fromkeys("abcd", 1))
    job = rig.submit()
    for name in "abc":
        assert rig.running(name) == [(job, 0)]
        rig.silent.add(name)
        rig.advance(5)
    assert (rig.status(job).state, rig.running("d")) == ("done-with-failures", [])
    (source,) = rig.ask("results", job=job).sources
    assert source.items == Ranges.of([0])
    assert b"running on 3 members as each was lost (a, b, c)" in source.place.body


def test_when_a_lost_member_returns_the_older_run_is_kept():
    rig = Rig({"a": 1, "b": 1})
    rig.submit()
    rig.silent.add("a")
    rig.advance(5)
    rig.silent.clear()
    rig.advance(2)
    assert rig.stops == {rig.grants("b")[0].lease.id}


def test_a_no_overlap_item_moves_only_after_its_holder_has_stopped_it():
    rig = Rig({"a": 1, "b": 1})
    job = rig.submit(no_overlap=True)
    rig.advance(60)
    assert not rig.stops
    rig.silent.add("a")
    rig.advance(15)
    assert (rig.stops, rig.running("b")) == ({rig.grants("a")[0].lease.id}, [])
    rig.advance(3)
    assert rig.running("b") == [(job, 0)]


def test_a_new_leader_adopts_running_leases_and_repeats_nothing():
    rig = Rig({"a": 1, "b": 1})
    job = rig.submit(count=6)
    rig.finish("b")
    rig.silent.add("a")
    rig.elect()
    rig.finish("b")
    assert not rig.running("b"), "nothing is leased before every member has reported"
    rig.silent.clear()
    rig.advance(1)
    run_out(rig, lambda *_: True)
    assert sorted(item for batch in rig.results for item in batch.items) == list(range(6))
    assert rig.status(job).state == "done"


def test_a_member_that_refused_one_job_is_asked_again_after_five_minutes():
    rig = Rig({"a": 1, "b": 1})
    job = rig.submit(count=10, setup="typo")
    rig.refuse("a", "start", "no such model")
    rig.advance(MARK_SECONDS - 1)
    assert not rig.running("a")
    rig.advance(2)
    assert rig.running("a") == [(job, 0)]
