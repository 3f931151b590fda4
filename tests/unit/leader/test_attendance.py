"""An attached job and its client, at the default timings."""

from tests.unit.leader.rig import Rig


def test_no_item_starts_after_thirty_seconds_of_silence_until_the_client_returns():
    rig = Rig({"a": 1})
    job = rig.submit(count=10, attached=True)
    rig.advance(25)
    rig.finish("a")
    assert rig.running("a") == [(job, 1)]
    rig.advance(5)
    rig.ask("status", job=job)
    rig.finish("a")
    assert not rig.running("a")
    rig.ask("attend", jobs=[job])
    assert (rig.running("a"), rig.status(job).reason) == ([(job, 2)], None)


def test_a_client_that_reports_as_often_as_it_is_told_is_never_taken_for_absent():
    rig = Rig({"a": 1})
    job = rig.submit(count=100, attached=True)
    for item in range(30):
        rig.advance(rig.ask("attend", jobs=[job])["again_in"])
        assert rig.finish("a").items.first == item


def test_the_day_until_it_is_cancelled_goes_on_under_a_new_leader():
    rig = Rig({})
    job, other = rig.submit(attached=True), rig.submit()
    rig.advance(30)
    for hours in (12, 11.9):
        rig.now += hours * 3600
        rig.advance(1)
        rig.elect()
    assert rig.status(job).state == "waiting"
    rig.advance(600)
    assert (rig.status(job).state, rig.status(other).state) == ("cancelled", "waiting")
    assert rig.ask("attend", jobs=[job, other, 99])["ended"] == [job]
