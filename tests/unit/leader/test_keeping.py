"""What the leader keeps, and what it costs to keep it."""

from meshd.leader import events
from meshd.leader.log import ledger
from meshd.member.core import events as slot
from meshd_protocol.errors import MeshdError
from meshd_protocol.messages import Availability, Load
from tests.unit.leader.rig import Rig


def ended(rig, **fields):
    job = rig.submit(**fields)
    rig.finish("a")
    return job


def kept(rig):
    return list(rig.leader.state.ledger.finished)


def test_jobs_that_were_read_push_out_only_each_other():
    rig = Rig({"a": 1}, finished_jobs=2, retention=100)
    unread = ended(rig)
    read = [ended(rig) for _ in range(5)]
    for job in read:
        rig.send(None, events.Delivered(job))
    rig.advance(2)
    rig.snapshot()
    rig.elect()

    assert kept(rig) == [unread, *read[-2:]]
    rig.advance(100)
    assert kept(rig) == []


def test_a_snapshot_that_fails_leaves_no_debris_and_is_tried_again():
    rig = Rig({"a": 1})
    jobs = [ended(rig)]
    rig.snapshot()
    good = set(rig.blobs)
    jobs.append(ended(rig))

    rig.store.snapshot_room = 1
    rig.snapshot()
    rig.advance(10)
    assert set(rig.blobs) == good

    rig.store.snapshot_room = 2
    rig.advance(3)
    assert len(rig.blobs) == 2
    assert good.isdisjoint(rig.blobs)
    rig.elect()
    assert kept(rig) == jobs


def test_results_stay_until_a_slow_store_has_saved_their_usage():
    rig = Rig({"a": 1})
    job, rig.slow = ended(rig), events.SaveSnapshot
    rig.ask("forget", job=job)
    rig.advance(60)
    assert not rig.purges

    rig.catch_up()
    assert rig.purges[0].results == {"t1"}


def test_results_go_at_once_when_the_store_has_no_room_for_a_snapshot():
    rig = Rig({"a": 1})
    job, rig.store.snapshot_room = ended(rig), 0
    rig.ask("forget", job=job)

    assert (len(rig.purges), rig.blobs) == (1, {})


def test_a_snapshot_writes_no_more_as_ended_jobs_pile_up():
    rig, written = Rig({"a": 1}), []
    for _ in range(6):
        for _ in range(256):
            rig.submit(count=0)
        rig.snapshot()
        save = [each for each in rig.operations if isinstance(each, events.SaveSnapshot)][-1]
        written.append(sum(map(len, save.blobs.values())))

    assert written[-1] < 1.1 * written[0]
    rig.elect()
    assert len(kept(rig)) == 6 * 256


def test_a_wait_on_an_alias_that_is_dropped_is_answered_for_its_job(monkeypatch):
    monkeypatch.setattr(ledger, "_MAX_ALIASES", 1)
    rig = Rig({"a": 1})
    job, alias = rig.submit(key="k", count=2), rig.submit(key="k")
    ticket = rig.request("wait", job=alias, timeout=30)
    rig.submit(key="k")

    rig.finish("a")
    rig.finish("a")

    assert (rig.replies[ticket]["id"], rig.replies[ticket]["state"]) == (job, "done")


def test_a_fault_in_answering_one_request_is_that_requests_error(monkeypatch):
    rig = Rig({"a": 1})
    job = ended(rig)
    monkeypatch.setattr("meshd.leader.handlers.requests.plan_page", lambda *_: 1 / 0)

    answer = rig.replies[rig.request("results", job=job)]

    assert isinstance(answer, MeshdError)
    assert (answer.code, rig.status(job).state) == ("internal", "done")


def test_an_eviction_whose_heartbeat_is_lost_is_still_counted_and_only_once():
    rig = Rig({"a": 1})
    job = rig.submit()
    rig.silent.add("a")
    rig.pause("a")
    rig.obey_stops(started=1)
    rig.advance(1)

    rig.silent.clear()
    rig.advance(3)
    rig.send("a", slot.Sensed(Availability(), Load(), []))
    rig.advance(1)

    assert (rig.grants("a")[0].start, rig.grants("a")[0].attempt) == (2, 1)
    assert len(rig.ask("status", job=job, index=0).item.traces) == 1
