import pytest

from meshd.scheduling.picks import pick, shortfall
from meshd_protocol.fleet import MemberView
from meshd_protocol.job import parse_job
from meshd_protocol.limits import MIB
from meshd_protocol.messages import Refusal

CUDA = {"backend": "cuda", "share": 0.9, "memory": 1000 * MIB, "compute_capability": "8.9"}
HEALTHY = {
    "cpus": 8,
    "memory": 1000 * MIB,
    "memory_available": 800 * MIB,
    "programs": ["p"],
    "devices": [CUDA],
}
FIVE = [{}, {"cordoned": True}, {"busy": "cpu psi 0.40"}, {"programs": ["q"]}, {"up": False, "programs": []}]
TIMED = [{"item_seconds": {"p": seconds}} for seconds in (400e-6, 200e-6, 100e-6)]


def picks(fleet, refusals=None, **fields):
    job = parse_job({"program": "p", "count": 100, "needs": {"backends": ["cuda"]}} | fields)
    members = [MemberView(**{"name": str(at)} | HEALTHY | member) for at, member in enumerate(fleet)]
    return pick(job, members, refusals)


def eligible(chosen):
    return [each.member for each in chosen if each.eligible]


def test_each_rejected_member_has_its_own_reason():
    first, *rest = picks(FIVE)
    assert first.line == "pick system 0 eligible 1.440 = perf 0.90* + load 0.30 + mem 0.24"
    assert [each.line for each in rest] == [
        "pick system 1 rejected: cordoned",
        "pick system 2 rejected: busy (owner policy: cpu psi 0.40): leases go to the idle members",
        "pick system 3 rejected: p does not run there",
        "pick system 4 rejected: down",
    ]


def test_a_busy_member_gets_floor_sized_leases_when_none_is_idle():
    chosen = picks([{"cordoned": True}, *FIVE[1:]])
    assert eligible(chosen) == ["2"]
    assert chosen[0].floor_sized
    assert chosen[0].line.endswith("busy: floor-sized leases")


def test_another_backend_and_an_earlier_failure_reject():
    chosen = picks([{}, {"devices": [{"backend": "metal"}]}, {"failed": {"p": "trap"}}])
    assert [each.reason for each in chosen] == [None, "backends cuda: it runs mps", "p failed there: trap"]


@pytest.mark.parametrize(
    ("fleet", "fields", "order"),
    [
        ([{}] * 3, {"members": ["1"]}, "1"),
        (TIMED, {}, "210"),
        ([*TIMED[:2], TIMED[2] | {"devices": [CUDA | {"share": 0.1}]}], {}, "102"),
        ([{"memory_available": None}] * 3 + [{"programs": ["q"]}], {"needs": {}}, "012"),
        ([*TIMED[:2], {}], {}, "120"),
        ([{"others_cpu": 0.9}, {"others_cpu": 0.1}], {}, "10"),
        ([{"cpu_pressure": 0.2}, {}], {}, "10"),
        ([{"memory_pressure": 0.05}, {}], {}, "10"),
        ([{}, {"warm": ["p"]}, {"labels": {"ssd": "yes"}}], {"prefer": {"ssd": "yes"}}, "210"),
        ([{"name": "n10"}, {"name": "n2"}], {}, ["n2", "n10"]),
        ([{"failed": {"q": "trap"}}], {}, "0"),
    ],
    ids=[
        "listed members",
        "faster first",
        "share outweighs speed",
        "no load reports",
        "unmeasured is tried",
        "load",
        "cpu pressure",
        "memory pressure",
        "preferred, then warm",
        "natural order",
        "another program's failure",
    ],
)
def test_eligible_members_come_by_falling_score(fleet, fields, order):
    assert eligible(picks(fleet, **fields)) == list(order)


def test_the_first_failure_is_the_reason():
    needs = {"backends": ["cuda"], "arch": "amd64", "labels": {"room": "a"}, "cpus": 8, "memory": "1000M"}
    needs |= {"compute_capability": "8.0", "gpus": 2}
    flaws = [
        ({"up": False}, "down"),
        ({"name": "other"}, "not in the job's members"),
        ({"programs": []}, "p does not run there"),
        ({"cordoned": True}, "cordoned"),
        ({"unavailable": "paused by its owner"}, "paused by its owner"),
        ({"devices": []}, "backends cuda: it runs cpu"),
        ({"arch": "arm64"}, "arch x86_64: it is aarch64"),
        ({"labels": {"room": "b"}}, "labels room=a: it has room=b"),
        ({"labels": {"room": "a", "hot": "yes"}}, "avoid hot=yes: it has room=a, hot=yes"),
        ({"cpus": 4}, "cpus 8: it has 4"),
        ({"memory": 500 * MIB}, "memory 1000 MiB: it has 500 MiB"),
        ({"devices": [CUDA | {"compute_capability": "7.5"}]}, "compute capability 8.0: it has 7.5"),
        ({"devices": [CUDA, CUDA | {"healthy": False}]}, "devices 2: for now it has 1 (cuda:0: unhealthy)"),
        ({"unknown_fields": ["avoid"], "version": "0.0.1"}, "version that knows avoid: it has 0.0.1"),
        ({"failed": {"p": "trap"}}, "p failed there: trap"),
        ({"labels": {"room": "a"}, "devices": [CUDA, CUDA]}, None),
    ]
    member = {}
    for flaw, reason in reversed(flaws):
        member |= flaw
        assert picks([member], needs=needs, members=["0"], avoid={"hot": "yes"})[0].reason == reason


def test_a_missing_path_rejects_that_member_by_name_of_the_path():
    refusal = Refusal(job=1, token="t", kind="path", why="/data is missing")
    assert [each.reason for each in picks([{}, {}], {"0": refusal})] == [None, "path /data is missing"]


@pytest.mark.parametrize(
    "fields",
    [{"program": None, "command": ["true"]}, {"program": None, "function": "a:b"}, {"env": {"PATH": "/opt"}}],
)
def test_ad_hoc_work_goes_only_where_it_is_allowed(fields):
    allowed, refused = picks([{"allow_adhoc": False}, {"allow_adhoc": True}], **fields)
    assert allowed.member == "1"
    assert "allow_adhoc" in refused.reason


def test_a_shortfall_groups_like_reasons_and_puts_down_members_last():
    chosen = picks([{"up": False}, {}, {}], needs={"cpus": 64})
    assert shortfall(chosen) == "no member can run it (1 and 1 more: cpus 64: it has 8; 0: down)"
