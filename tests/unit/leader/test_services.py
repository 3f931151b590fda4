"""Replicas are kept running, and a model goes where its placement says."""

from meshd.member.core import events as slot
from meshd_protocol.limits import GIB
from meshd_protocol.messages import Refusal, Sized
from meshd_protocol.placement import ModelSpec
from tests.unit.leader.rig import Rig

FIGURES = {"layers": 9, "layer_bytes": GIB, "kv_bytes_per_layer": 0, "output_bytes": GIB}
LLAMA = {"engine": "llama.cpp", "device_overhead": 0, "ram": GIB} | FIGURES


def counts(rig):
    return [len(rig.running(name)) for name in rig.members]


def urls(rig, job):
    return [each["url"] for each in rig.ask("endpoints", job=job)["endpoints"] if each["ready"]]


def with_cards(*sizes, **offer):
    rig = Rig({})
    for name, size in zip("abc", sizes, strict=False):
        rig.join(name, 4, engines=["llama.cpp"], **offer)
        rig.probe(name, [{"backend": "cuda", "memory": size * GIB}])
    return rig


def test_replicas_spread_over_members_unless_they_are_packed():
    rig = Rig({"a": 8, "b": 8, "c": 8})
    rig.submit(replicas=4)
    assert counts(rig) == [2, 1, 1]
    rig.submit(replicas=3, strategy="binpack")
    assert counts(rig) == [5, 1, 1]
    assert len({grant.lease.claim.port for grant in rig.grants("a")}) == 5


def test_a_replica_is_an_endpoint_from_when_it_is_ready_and_under_the_next_leader():
    rig = Rig({})
    rig.join("a", address="fd00::5")
    job = rig.submit(replicas=1)
    lease = rig.grants("a")[0].lease
    assert urls(rig, job) == []
    rig.send("a", slot.Progress(lease.id, ready=True))
    assert urls(rig, job) == [f"http://[fd00::5]:{lease.claim.port}"]
    rig.elect()
    rig.advance(1)
    assert (urls(rig, job), list(rig.runs)) == ([f"http://[fd00::5]:{lease.claim.port}"], [lease.id])


def test_a_crash_loop_backs_off_and_a_stable_run_clears_it():
    rig = Rig({"a": 1})
    job = rig.submit(replicas=1)

    def rest(ok=False):
        rig.finish("a", ok=ok)
        start = rig.now
        while not rig.runs:
            assert "replica 0 ended" in rig.status(job).reason
            rig.advance(0.5)
        return rig.now - start

    assert [rest() for _ in range(9)] == [0.5, 1, 2, 4, 8, 16, 32, 60, 60]
    rig.advance(61)
    assert (rest(ok=True), rig.status(job).state, rig.grants("a")[0].attempt) == (0.5, "running", 11)


def test_max_failures_ends_a_service_that_keeps_ending():
    rig = Rig({"a": 1})
    job = rig.submit(replicas=1, max_failures=1)
    for _ in range(2):
        rig.finish("a", ok=False)
        rig.advance(1)
    assert (rig.status(job).state, rig.runs) == ("failed", {})


def test_a_replica_outlives_any_number_of_lost_members():
    rig = Rig({"a": 1})
    job = rig.submit(replicas=1)
    for start in range(2, 7):
        rig.join("a", start=start)
        rig.advance(1)
        assert rig.running("a") == [(job, 0)]


def test_a_drain_moves_a_replica_without_waiting_for_it():
    rig = Rig({"a": 1, "b": 1})
    rig.submit(replicas=1)
    rig.ask("drain", member="a")
    rig.obey_stops()
    assert counts(rig) == [0, 1]


def test_a_models_claim_is_its_placement_and_the_next_one_says_what_is_short():
    rig = with_cards(8, 16)
    rig.submit(model=LLAMA | {"path": "/m.gguf"})
    (grant,) = rig.grants("b")
    assert (grant.placement.offload_layers, grant.lease.claim.devices[0].memory) == (10, 10 * GIB)
    second = rig.submit(model=LLAMA | {"path": "/m.gguf"})
    assert (counts(rig), "10 GiB" in rig.status(second).reason) == ([0, 1], True)
    rig.ask("cancel", job=grant.lease.job)
    rig.obey_stops()
    rig.advance(1)
    assert rig.running("b") == [(second, 0)]


def test_a_distributed_model_is_a_gang_that_restarts_as_one():
    rig = with_cards(8, 4, rpc=True)
    rig.submit(model=LLAMA | {"path": "/m.gguf", "distributed": True})
    assert [grant.lease.part.rank for name in "ab" for grant in rig.grants(name)] == [0, 1]
    rig.finish("b", ok=False)
    rig.obey_stops()
    assert not rig.runs
    rig.advance(1)
    assert [grant.attempt for _, grant in rig.runs.values()] == [2, 2]


def test_members_are_asked_in_turn_for_a_models_size_and_the_job_fails_when_none_has_it():
    rig = with_cards(16, 16)
    model = {"engine": "llama.cpp", "path": "/m.gguf"}

    def answer(name, job, figures=None):
        about = {"job": job, "token": f"t{job}"}
        refusal = None if figures else Refusal(**about, kind="path", why="/m.gguf: it is not there")
        sized = figures and ModelSpec(**model | figures)
        rig.send(None, Sized(member=rig.members[name].me, **about, model=sized, refusal=refusal))

    job = rig.submit(model=model)
    answer("a", job)
    answer("b", job, LLAMA)
    assert (len(rig.size_requests), rig.running("b")) == (2, [(job, 0)])
    nowhere = rig.submit(model=model)
    answer("a", nowhere)
    answer("b", nowhere)
    assert (rig.status(nowhere).state, "it is not there" in rig.status(nowhere).reason) == ("failed", True)


def test_a_model_is_not_sized_until_the_job_that_it_comes_after_is_done():
    rig = with_cards(16)
    rig.submit(model={"engine": "llama.cpp", "path": "/m.gguf"}, after=[rig.submit()])
    assert not rig.size_requests
    rig.finish("a")
    assert len(rig.size_requests) == 1


def test_a_model_waits_for_a_port():
    rig = with_cards(64, ports=(20000, 20000))
    assert rig.status(rig.submit(model=LLAMA, replicas=2)).running == 1


def test_a_retry_does_not_wait_for_a_member_that_a_replica_fills():
    rig = Rig({"a": 1, "b": 1})
    rig.submit(replicas=1, members=["b"])
    job = rig.submit()
    rig.finish("a", ok=False)
    assert rig.running("a") == [(job, 0)]


def test_a_member_without_the_file_is_still_a_subordinate_but_one_has_to_have_it():
    rig = with_cards(8, 4, rpc=True)
    job = rig.submit(model=LLAMA | {"path": "/m.gguf", "distributed": True})
    rig.refuse("a", "path", "/m.gguf: it is not there")
    rig.obey_stops()
    rig.advance(1)
    assert [grant.lease.part.rank for name in "ba" for grant in rig.grants(name)] == [0, 1]
    rig.refuse("b", "path", "/m.gguf: it is not there")
    rig.obey_stops()
    assert rig.status(job).reason == "no member can run it (a and 1 more: /m.gguf: it is not there)"
    assert rig.status(job).state == "failed"


def test_a_model_goes_to_a_busy_member_only_when_it_fits_no_idle_one():
    rig = with_cards(12, 64)
    rig.sense("b", busy="typing")
    rig.submit(model=LLAMA | {"path": "/m.gguf"}, replicas=2)
    assert [name for name, _ in rig.runs.values()] == ["a", "b"]


def test_a_grant_that_arrives_after_its_member_was_lost_and_came_back_leaves_no_second_replica():
    rig = Rig({"a": 1})
    rig.silent.add("a")
    job = rig.submit(replicas=1)
    (late,) = [each.message for each in rig.outputs if getattr(getattr(each, "message", 0), "grants", 0)]
    rig.join("b")
    rig.advance(6)
    assert [each[0] for each in rig.running("b")] == [job]

    rig.silent.clear()
    while not rig.leader.state.members["a"].record.up:
        rig.advance(0.1)
    rig.send("a", late)
    assert rig.running("a")
    rig.advance(3)
    rig.obey_stops()
    assert len(rig.running("a") + rig.running("b")) == 1
