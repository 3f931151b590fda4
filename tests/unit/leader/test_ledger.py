"""What the ledger keeps of runs and of finished jobs, and what it lets go."""

from hypothesis import given
from hypothesis import strategies as st

from meshd.leader.log.indexes import LoggedBatch, RunHistory, Trace, TraceKind, exits_to_trim
from meshd.leader.runtime.inspection import with_interruptions
from meshd_protocol.answers import ItemRun
from meshd_protocol.limits import MIB
from meshd_protocol.ranges import Ranges
from tests.unit.leader.rig import Rig
from tests.unit.protocol.seeded import seeded

ITEMS = st.sets(st.integers(0, 30)).map(Ranges.of)


@seeded
@given(st.lists(ITEMS, max_size=8), ITEMS)
def test_a_history_finds_exactly_the_runs_of_an_item(runs, kept):
    history = RunHistory()
    for seq, items in enumerate(runs):
        history.add(items, Trace(seq, TraceKind.EVICTED, 1, f"m{seq % 3}"))
    for item in range(32):
        expected = [(seq, f"m{seq % 3}") for seq, items in enumerate(runs) if item in items]
        assert [(each.seq, each.member) for each in history.of(item)] == expected
        assert history.within(kept).of(item) == (history.of(item) if item in kept else [])


def test_failures_and_losses_are_still_known_after_the_job_has_ended_and_the_leader_has_changed():
    rig = Rig({"a": 1})
    job = rig.submit(array="7")
    rig.finish("a", ok=False)
    rig.join("b")
    rig.silent.add("a")
    rig.advance(5)
    rig.finish("b")
    rig.elect()

    item = rig.ask("status", job=job, index=7).item

    assert item.state == "succeeded"
    assert item.traces == [Trace(1), Trace(1, TraceKind.LOST, 2, "a"), Trace(2)]


def test_an_eviction_and_the_output_that_it_left_are_one_run_in_either_order():
    evicted = Trace(1, TraceKind.EVICTED, 1, "a"), None
    stopped = Trace(1), ItemRun(attempt=1, member="a", ending="stopped", directory="/d")

    runs = with_interruptions([stopped, evicted, evicted, stopped, stopped])

    assert [(run.ending, run.directory) for run in runs] == [("evicted", "/d")] * 2 + [("stopped", "/d")]


def test_rejected_jobs_push_out_only_each_other():
    rig = Rig({"a": 1}, finished_jobs=2)
    kept = rig.submit()
    rig.finish("a")
    rejected = [rig.submit(junk=1) for _ in range(10)]

    assert [each["id"] for each in rig.ask("jobs")["jobs"]] == [kept, *rejected[-2:]]


def test_pages_of_jobs_give_each_once_and_the_current_ones_begin_with_those_that_run():
    rig = Rig({"a": 1})
    ended = rig.submit()
    rig.finish("a")
    waiting = [rig.submit(members=["absent"]) for _ in range(210)]
    running = rig.submit()

    first = rig.ask("jobs")
    second = rig.ask("jobs", after=first["jobs"][-1]["id"])

    assert [each["id"] for each in first["jobs"] + second["jobs"]] == [ended, *waiting, running]
    assert (first["more"], second["more"], first["open"], first["finished"]) == (True, False, 211, 1)
    assert [each["id"] for each in rig.ask("jobs", current=2)["jobs"]] == [running, waiting[0]]


def test_a_services_old_exits_go_by_count_or_by_size_but_never_the_last_or_any_past_the_snapshot():
    small, large = ([LoggedBatch(seq, size, None) for seq in range(1, 201)] for size in (1, 40 * MIB))
    assert exits_to_trim(small, replicas=1, through_seq=200) == small[:97]
    assert exits_to_trim(small, replicas=1, through_seq=10) == small[:10]
    assert exits_to_trim(large, replicas=1, through_seq=200) == large[:199]
