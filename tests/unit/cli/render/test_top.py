import pytest

from meshd.cli.render.progress import format_count, format_duration, format_rate
from meshd.cli.render.top import TopSample, frame
from meshd.cli.terminal import width_of
from meshd.client.rates import RateEstimator
from meshd_protocol.answers import FleetEvent, JobPage, JobStatus
from meshd_protocol.fleet import Device, MemberView

UNRULY = "\x1b[2J[bold]\n実験" * 9


def job(number=1, **fields):
    counts = {"total": 1000, "succeeded": 400, "failed": 0, "running": 2, "queued": 598, "by_member": {}}
    return JobStatus(id=number, state="running", submitted_at=0, **counts | fields)


@pytest.fixture(scope="module")
def large():
    members = [MemberView(name=f"ws{n}", cpus=8, cpus_claimed=n % 3, up=n % 100 != 0) for n in range(998)]
    sick = Device(backend="cuda", healthy=False, problem="Xid 79")
    members += [MemberView(name=UNRULY, busy=UNRULY, cpus_claimed=8), MemberView(name="zed", devices=[sick])]
    jobs = [job(n, name=UNRULY, user=UNRULY) for n in range(1, 201)]
    events = [FleetEvent(age=1, level="warning", event="member lost", fields={"member": UNRULY})] * 100
    return TopSample(1e9, members, JobPage(jobs=jobs, more=True, open=10_000, finished=5), {1: 2.0}, events)


@pytest.mark.parametrize(("width", "height"), [(1, 1), (20, 7), (40, 12), (80, 24), (200, 60)])
def test_a_frame_fits_any_screen_and_passes_on_no_control_character(large, width, height):
    lines = [line.text for line in frame(large, width, height)]
    assert 0 < len(lines) <= height
    assert all(line.isprintable() and width_of(line) <= width for line in lines)


def test_a_large_fleet_shows_its_faults_first_and_counts_what_is_left_out(large):
    lines = [line.text for line in frame(large, 160, 24)]
    assert lines[0].startswith("members: 990 up, 10 down, 1 with their owners")
    assert lines[4].startswith("zed")
    assert lines[4].endswith("cuda:0 is unhealthy: Xid 79")
    assert [line for line in lines if line.startswith("and ")] == ["and 995 more", "and 9,994 more"]
    assert "member lost" in lines[-1]


def test_a_narrow_screen_keeps_a_jobs_count_and_time_left(large):
    row = next(line.text.split() for line in frame(large, 40, 24) if "400/1000" in line.text)
    assert row[:4] == ["1", "running", "400/1000", "5m00s"]


def test_with_no_screen_every_member_is_listed(large):
    assert sum(line.text.startswith("ws") for line in frame(large)) == 998


def test_the_first_rate_is_the_mean_without_what_a_retry_inherited():
    assert RateEstimator().rate(job(seconds=10, inherited=300)) == 10


def test_the_rate_follows_a_change_of_speed():
    pace = RateEstimator()
    rates = [pace.rate(job(seconds=t, succeeded=100 * min(t, 60) + max(t - 60, 0))) for t in range(1, 100)]
    assert (rates[50], rates[-1]) == (100, 1)


def test_slow_items_have_a_rate_that_leaves_out_the_wait_for_a_turn():
    pace = RateEstimator()
    assert pace.rate(job(seconds=5000, succeeded=0, running=0)) is None
    pace.rate(job(seconds=5600, succeeded=1))
    assert format_rate(pace.rate(job(seconds=6200, succeeded=2))) == "6.0/h"


def test_a_large_count_is_short_and_never_rounded_up():
    counts = (9999, 12_345, 999_999, 10**6, 10**12)
    assert list(map(format_count, counts)) == ["9999", "12.3k", "999k", "1M", "1000G"]


@pytest.mark.parametrize(
    ("seconds", "text"), [(0, "0s"), (0.25, "250ms"), (59.7, "1m00s"), (3725, "1h02m"), (90_000, "1d01h")]
)
def test_a_duration_shows_its_two_largest_units(seconds, text):
    assert format_duration(seconds) == text
