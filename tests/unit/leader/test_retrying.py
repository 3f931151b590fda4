"""A retry: what it runs, what it keeps, and what its options may change."""

import pytest

from meshd.leader.handlers import retries
from meshd_protocol import codec
from meshd_protocol.errors import MeshdError
from tests.unit.leader.rig import Rig

A, B = "a" * 64, "b" * 64


def document_for(rig, job, **options):
    ledger = rig.leader.state.ledger
    retries.check_retriable(ledger.job(job))
    return retries.retry_document(ledger, ledger.job(job), options)


def admit(rig, document, earlier):
    return rig.submit(retry_of=earlier, **codec.unpack(document.packed()))


def retry(rig, job, **options):
    return rig.ask("retry", job=job, options=options)["job"]


def ran(rig, outcomes, **fields):
    job = rig.submit(count=len(outcomes), attempts=1, **fields)
    for ok in outcomes:
        rig.finish("a", ok=ok)
    return job


def cancelled(rig, **fields):
    job = rig.submit(members=["absent"], **fields)
    rig.ask("cancel", job=job)
    return job


def places(rig, job):
    return {item: source.place for source in rig.ask("results", job=job).sources for item in source.items}


def test_a_chain_of_retries_runs_only_what_failed_and_gives_every_success():
    rig = Rig({"a": 1})
    first = ran(rig, [True, False, False])
    second = retry(rig, first)
    assert list(rig.finish("a", ok=False).items) == [1]
    assert list(rig.finish("a").items) == [2]
    third = retry(rig, second)
    assert [(each.attempt, each.lineage) for each in rig.grants("a")] == [(1, [f"t{second}", f"t{first}"])]
    rig.finish("a")

    status = rig.status(third)
    assert (status.state, status.succeeded, status.inherited, status.retry_of) == ("done", 3, 2, second)
    assert status.by_member == {"a": 3}
    assert places(rig, third) == {0: 1, 1: 6, 2: 5}
    assert (rig.status(first).failed, places(rig, first)) == (2, {0: 1, 1: 2, 2: 3})


@pytest.mark.parametrize("order", [1, -1])
def test_shared_results_go_only_with_the_last_job_that_needs_them(order):
    rig = Rig({"a": 1})
    first = ran(rig, [True, False])
    second = retry(rig, first)
    rig.finish("a")
    going, staying = [first, second][::order]
    before = places(rig, staying)

    rig.ask("forget", job=going)
    rig.elect()

    assert f"t{first}" not in {token for each in rig.purges for token in each.results | each.objects}
    assert places(rig, staying) == before
    rig.ask("forget", job=staying)
    assert {token for each in rig.purges for token in each.results} == {f"t{first}", f"t{second}"}


def test_a_snapshot_keeps_a_retrys_claim_on_a_forgotten_job():
    rig = Rig({"a": 1})
    first = ran(rig, [True, False])
    second = retry(rig, first)
    rig.ask("forget", job=first)

    rig.snapshot()
    rig.elect()
    restored = rig.leader.state.ledger

    assert (restored.job(first), restored.owned(f"t{first}")) == (None, True)
    assert list(restored.job(second).segments.find(restored.job(second).settled)) == [(0, 1, 1)]


def test_a_retry_is_rejected_if_its_job_was_forgotten_on_the_way_or_has_other_items():
    rig = Rig({"a": 1})
    job, other = ran(rig, [False]), ran(rig, [False, False])
    document, reference = document_for(rig, job), f"{job}.t{job}"
    assert "not a retry" in rig.status(admit(rig, document, f"{other}.t{other}")).reason
    rig.ask("forget", job=job)
    assert "was forgotten" in rig.status(admit(rig, document, reference)).reason


MODEL = {"engine": "llama.cpp", "path": "/m.gguf"}
SENT = [{"path": "run.sh", "sha256": A}, {"path": "data", "sha256": A}]


@pytest.mark.parametrize(
    ("old", "options", "new"),
    [
        ({"needs": {"cpus": 2}}, {"needs": {"memory": "1MiB"}}, {"needs": {"cpus": 2, "memory": 2**20}}),
        ({"env": {"A": "1", "B": "1"}}, {"env": {"A": None, "C": "2"}}, {"env": {"B": "1", "C": "2"}}),
        ({"timeout": 5, "idempotency_key": "k"}, {"timeout": None}, {}),
        ({"args": ["-x"]}, {"command": ["-y"]}, {"args": ["-y"]}),
        ({"args": ["-x"]}, {"function": "m:f"}, {"program": None, "function": "m:f"}),
        (
            {"program": None, "model": MODEL | {"layers": 2, "layer_bytes": 9, "context": 64}},
            {"model": {"context": 32}},
            {"program": None, "model": MODEL | {"context": 32}},
        ),
        ({"count": 3}, {"count": 3}, {"count": 3}),
        (
            {"send": SENT},
            {"send": [{"path": "run.sh", "sha256": B}]},
            {"send": [SENT[1], {"path": "run.sh", "sha256": B}]},
        ),
    ],
)
def test_options_change_the_old_document(old, options, new):
    rig = Rig({})
    rig.store.objects = {A: 1, B: 1}
    document = document_for(rig, cancelled(rig, **old), **options)
    expected = {key: value for key, value in ({"program": "p", "members": ["absent"]} | new).items() if value}
    assert codec.unpack(document.packed()) == expected


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"count": 4}, "count would change the items"),
        ({"count": None}, "count would change the items"),
        ({"inputs": [1, 2, 3]}, "inputs would change the items"),
        ({"replicas": 3}, "replicas would change the items"),
        ({"atempts": 2}, "did you mean 'attempts'"),
        ({"needs": 5}, "needs: should be an object"),
        ({"send": ["a path"]}, "is a path"),
    ],
)
def test_bad_options_are_refused_by_name(options, said):
    rig = Rig({})
    with pytest.raises(MeshdError, match=said):
        document_for(rig, cancelled(rig, count=3), **options)


def test_an_open_job_cannot_be_retried():
    rig = Rig({"a": 1})
    with pytest.raises(MeshdError, match="has not ended") as raised:
        document_for(rig, rig.submit())
    assert raised.value.code == "not_final"


def test_a_chain_has_a_limit():
    rig = Rig({})
    job = cancelled(rig)
    for _ in range(retries.LONGEST_CHAIN):
        rig.ask("cancel", job=(job := retry(rig, job)))
    with pytest.raises(MeshdError, match="limit of 100"):
        retry(rig, job)


def test_a_later_stage_is_retried_behind_the_retry_of_the_stage_before():
    rig = Rig({"a": 1})
    first = rig.submit(attempts=1)
    second = rig.submit(program="q", after=[first])
    rig.finish("a", ok=False)
    with pytest.raises(MeshdError, match=f"retry job {first} first"):
        retry(rig, second)
    assert document_for(rig, second, after_any=[first]).after == []

    again = retry(rig, first)
    assert document_for(rig, second).after == [again]
    rig.finish("a")
    assert document_for(rig, second).after == []
