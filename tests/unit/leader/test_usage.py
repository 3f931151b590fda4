"""The usage book and a job's timeline stay exact in their sums, and bounded."""

from hypothesis import given
from hypothesis import strategies as st

from meshd.leader.log.timeline import RunTimeline
from meshd.leader.log.usage import KEPT_DAYS, MeteredRun, UsageBook
from meshd_protocol.history import DAY_SECONDS, JobUse, claim_advice
from meshd_protocol.limits import GIB

FIRST = 20_000


def run(day, seconds, member="m", **more):
    return MeteredRun("ann", member, day * DAY_SECONDS, seconds, 1000, 500, 1, **more)


def test_a_long_run_is_shared_among_its_days():
    (book := UsageBook()).add(run(FIRST + 2.25, 1.75 * DAY_SECONDS, taken_back=True))
    rows = [(day - FIRST, each.runs, each.cpu / 1000 / DAY_SECONDS) for day, _, each in book.totals("day", 0)]
    assert rows == [(0, 0, 0.5), (1, 0, 1), (2, 1, 0.25)]
    assert all(each.evicted_gpu == each.gpu == each.cpu // 2 for *_, each in book.totals("user", 0))


def test_a_large_fleet_keeps_a_year_in_bounded_space():
    book = UsageBook()
    for day in range(FIRST, FIRST + 450):
        for member in range(70):
            book.add(run(day + 0.5, 10, f"member{member}"))
        book = UsageBook(book.stored()) if day % 50 == 0 else book
    days = [day for day, *_ in book.totals("day", 0)]
    assert (days[-1], 366 <= len(days) <= KEPT_DAYS + 1) == (FIRST + 449, True)
    members = list(book.totals("member", FIRST + 449 - 365))
    assert len(members) < 70 * 25
    assert sum(each.cpu for *_, each in members) == (FIRST + 450 - members[0][0]) * 70 * 10_000


def test_one_wrong_clock_deletes_nothing():
    book = UsageBook()
    for day in (FIRST, FIRST + 30_000, FIRST + 1):
        book.add(run(day + 0.5, 10))
    assert len(list(book.totals("user", 0))) == 3


@given(st.integers(1, 60), st.integers(1, 1500))
def test_a_timeline_keeps_every_run_in_few_rows_and_a_rare_failure_exactly(members, runs):
    timeline = RunTimeline()
    for start in (0, 1000):
        timeline.add("m0", "failed", start + 1, 1, 1, 7)
    for number in range(runs):
        timeline.add(f"m{number % members}", "succeeded", 2 * number + 1, 1, 3, number)
    rows = list(timeline)
    assert len(rows) <= 400
    assert sum(row[4] for row in rows) == 3 * runs + 2
    assert [row[2:4] for row in rows if row[1] == "failed"] == [(0, 1), (1000, 1001)]


def advice(has_devices=False, **fields):
    use = {"cpus": 1, "runs": 10, "seconds": 100, "cpu_seconds": 95, "peak_memory": GIB // 8} | fields
    return (claim_advice(JobUse(**use), has_devices=has_devices) or "").partition(" would")[0]


def test_advice_comes_only_where_a_claim_is_far_off():
    assert (
        advice()
        == advice(cpu_seconds=1)
        == advice(cpus=8, seconds=0.5)
        == advice(cpus=8, has_devices=True)
        == ""
    )
    assert advice(cpus=8) == "--cpus 1"
    assert advice(cpu_seconds=390, peak_memory=2 * GIB) == "--cpus 4 --memory 12GiB"
    assert advice(memory=GIB, peak_memory=GIB - 1) == "--memory 1536MiB"
    assert advice(memory=16 * GIB) == "--memory 192MiB"
